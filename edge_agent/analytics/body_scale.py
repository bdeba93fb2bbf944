"""How tall people appear in each row of the image, from recent person boxes."""

import math

import numpy as np

from edge_agent.analytics.floor import Doubles
from edge_agent.common.arrays import Floats

BODY_HEIGHT_M = 1.7
_MEMORY_S = 60.0
_DEFAULT_HEIGHT = 0.1
_MIN_HEIGHT = 0.02
"""Both are fractions of the frame's height."""
_ROW_VARIANCE_PRIOR = 0.05**2
"""Keeps the slope near 0 while all boxes are in one row."""


class BodyScale:
    """A linear regression of box height on the row of the feet."""

    def __init__(self, frame_height: int) -> None:
        self._frame_height = frame_height
        self._sums = np.array([1, 0.5, _DEFAULT_HEIGHT, 0.25, 0.5 * _DEFAULT_HEIGHT])
        """Of 1, row, height, row² and row times height."""

    def add_boxes(self, boxes_xyxy: Floats, step_s: float) -> None:
        top, bottom = boxes_xyxy[:, 1::2].T / self._frame_height
        is_whole = (top > 0.005) & (bottom < 0.995)
        rows, heights = bottom[is_whole], (bottom - top)[is_whole]
        if len(rows):
            self._sums *= math.exp(-step_s / _MEMORY_S)
            self._sums += len(rows), rows.sum(), heights.sum(), rows @ rows, rows @ heights

    def compute_heights(self, feet_y: Doubles) -> Doubles:
        """Return the height of a person who stands in each row. Both are in pixels."""
        row, height, row_squared, product = (self._sums[1:] / self._sums[0]).tolist()
        slope = max(product - row * height, 0) / (row_squared - row**2 + _ROW_VARIANCE_PRIOR)
        heights = height + slope * (feet_y / self._frame_height - row)
        return np.maximum(heights, _MIN_HEIGHT) * self._frame_height
