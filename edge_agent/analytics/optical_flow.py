"""The velocity of the people in each block of a density map, by Lucas-Kanade optical flow.

Flow is computed only where the map has people. Dense flow (DIS) of equal cost has patches so large
that the background slows a lone pedestrian by a fifth.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_agent.analytics.floor import Doubles
from edge_agent.analytics.image_quality import make_gray_thumbnail
from edge_agent.common.arrays import Floats, Image

MIN_STEP_S = 0.14
"""A frame that follows sooner is skipped: that saves time, and small displacements are noisy."""
MAX_STEP_S = 0.7
_BLOCK_COUNT = 768
_BLOCK_PX = 8
"""In the thumbnail, and also the side of the flow's window."""
_MIN_BLOCK_PEOPLE = 0.01
_PYRAMID_LEVELS = 4
_LONG_STEP_S = 0.25
"""Longer steps lose a tenth of the points, so each is checked by tracking it back."""
_MAX_ERROR_PX = 1.0
_STOP_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 6, 0.03)


@dataclass(frozen=True, eq=False)
class FlowField:
    """One row for each block that has people."""

    blocks: NDArray[np.intp]
    """(N,): row-major indices into the grid of `compute_grid_size`."""
    people: Doubles
    """(N,)"""
    points: Doubles
    """(N, 2): the centroid of the block's heads, in the frame's pixels."""
    velocities: Doubles
    """(N, 2), in pixels a second."""
    step_s: float


def compute_grid_size(frame_wh: tuple[int, int]) -> tuple[int, int]:
    """Return the columns and rows of the nearly square blocks that tile a frame."""
    side_px = math.sqrt(frame_wh[0] * frame_wh[1] / _BLOCK_COUNT)
    return max(round(frame_wh[0] / side_px), 2), max(round(frame_wh[1] / side_px), 2)


class FlowEstimator:
    """Follows the frames of one size."""

    def __init__(self, frame_wh: tuple[int, int]) -> None:
        self.frame_wh, self._grid_wh = frame_wh, compute_grid_size(frame_wh)
        self._thumbnail_wh = self._grid_wh[0] * _BLOCK_PX, self._grid_wh[1] * _BLOCK_PX
        self._previous: Image | None = None
        self._previous_s = -math.inf
        self.is_repeating = False
        """Whether the last two frames were identical, as in a stream that has just frozen."""

    def is_due(self, time_s: float) -> bool:
        return not 0 <= time_s - self._previous_s < MIN_STEP_S

    def estimate_flow(self, image: Image, density: Floats, time_s: float) -> FlowField | None:
        """Return the flow since the previous call, or None if that is not within `MAX_STEP_S`."""
        thumbnail = make_gray_thumbnail(image, self._thumbnail_wh)
        previous, step_s = self._previous, time_s - self._previous_s
        self._previous, self._previous_s = thumbnail, time_s
        if previous is None or not 0 < step_s <= MAX_STEP_S:
            return None
        self.is_repeating = cv2.norm(thumbnail, previous, cv2.NORM_INF) == 0
        blocks, people, centroids = self._pool_density(density)
        displacements = np.zeros_like(centroids)
        if len(blocks):
            # Backwards, since the density map belongs to the newer frame.
            ends = (centroids * self._thumbnail_wh - 0.5).astype(np.float32)
            starts = _track_points(thumbnail, previous, ends)
            displacements = (ends - starts) / self._thumbnail_wh
            if step_s > _LONG_STEP_S:
                errors_px = np.hypot(*(_track_points(previous, thumbnail, starts) - ends).T)
                self._replace_outliers(displacements, blocks, people * (errors_px < _MAX_ERROR_PX))
        velocities = displacements * self.frame_wh / step_s
        return FlowField(blocks, people, centroids * self.frame_wh, velocities, step_s)

    def _replace_outliers(
        self, vectors: Doubles, blocks: NDArray[np.intp], weights: Doubles
    ) -> None:
        """Give each row of `vectors` that has no weight the mean of the blocks around it."""
        grid = np.zeros((*self._grid_wh[::-1], 3))
        grid.reshape(-1, 3)[blocks] = np.column_stack([vectors * weights[:, None], weights])
        sums = cv2.blur(grid, (3, 3)).reshape(-1, 3)[blocks[weights == 0]]
        vectors[weights == 0] = sums[:, :2] / (sums[:, 2:] + 1e-6)

    def _pool_density(self, density: Floats) -> tuple[NDArray[np.intp], Doubles, Doubles]:
        """Return the occupied blocks, their people and their normalized centroids."""
        y, x = ((np.arange(size, dtype=np.float32) + 0.5) / size for size in density.shape)
        moments = cv2.merge([density, density * x, density * y[:, None]])
        means = cv2.resize(moments, self._grid_wh, interpolation=cv2.INTER_AREA).reshape(-1, 3)
        sums = means.astype(np.float64) * (density.size / len(means))
        blocks = np.flatnonzero(sums[:, 0] > _MIN_BLOCK_PEOPLE)
        return blocks, sums[blocks, 0], sums[blocks, 1:] / sums[blocks, :1]


def _track_points(source: Image, target: Image, points: Floats) -> Floats:
    """Return where (N, 2) `points` of `source` are in `target`. A lost point stays where it is."""
    tracked, is_found, _ = cv2.calcOpticalFlowPyrLK(
        source,
        target,
        points,
        points.copy(),
        winSize=(_BLOCK_PX, _BLOCK_PX),
        maxLevel=_PYRAMID_LEVELS - 1,
        criteria=_STOP_CRITERIA,
    )
    return np.asarray(np.where(is_found, tracked, points), np.float32)
