"""Labelled examples, and head points predicted by the large model for frames without a label."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_agent.common.arrays import Floats, Image
from edge_agent.engines.bundle import SHIPPED_BUNDLES
from edge_agent.engines.head import Head
from edge_agent.engines.model import CrowdModel
from edge_agent.engines.settings import ModelSettings

STRIDE = 8
"""Pixels of the network's input for each cell of an example."""


@dataclass(frozen=True, eq=False)
class Example:
    name: str
    features: NDArray[np.floating[Any]]
    """(rows, columns, features)."""
    points: Floats
    """(N, 2): each head's x and y as fractions of the frame's width and height."""
    known: NDArray[np.bool_] | None = None
    """(rows, columns): the cells in which people were labelled, if not all."""

    @property
    def count(self) -> int:
        return len(self.points)

    def predict_count(self, head: Head) -> float:
        density = head.compute_density(self.features.astype(np.float32, copy=False))
        return float(density.sum() if self.known is None else density[self.known].sum())


MAX_POINTS = 10_000
_RADIUS = 2
"""A point takes its person's share of the map from at most this many cells around it."""


def density_to_points(density: Floats) -> Floats:
    """Return (N, 2) points as fractions of width and height, where N is the sum of `density`."""
    residual = np.pad(density, _RADIUS)
    offsets = np.arange(-_RADIUS, _RADIUS + 1)
    kernel = np.exp(-(offsets**2) / 3).astype(np.float32)
    kernel_2d = np.outer(kernel, kernel)
    scores = cv2.sepFilter2D(residual, -1, kernel, kernel)[_RADIUS:-_RADIUS, _RADIUS:-_RADIUS]
    points = []
    for _ in range(min(round(float(density.sum())), MAX_POINTS)):
        row, column = divmod(int(scores.argmax()), density.shape[1])
        patch = residual[row : row + len(kernel_2d), column : column + len(kernel_2d)]
        claimed = patch * kernel_2d + 1e-12
        shift = np.array([claimed.sum(axis=0), claimed.sum(axis=1)]) @ offsets / claimed.sum()
        points.append(np.array([column, row]) + 0.5 + shift)
        patch -= np.minimum(patch, claimed / claimed.sum())
        top, left = max(row - 2 * _RADIUS, 0), max(column - 2 * _RADIUS, 0)
        around = residual[top : row + 4 * _RADIUS + 1, left : column + 4 * _RADIUS + 1]
        fresh = cv2.sepFilter2D(around, -1, kernel, kernel)[_RADIUS:-_RADIUS, _RADIUS:-_RADIUS]
        scores[top : top + fresh.shape[0], left : left + fresh.shape[1]] = fresh
    return np.asarray((np.reshape(points, (-1, 2)) / density.shape[::-1]).clip(0, 1), np.float32)


def scale_to_points(density: Floats, count: int) -> Floats:
    """Return (count, 2) points, distributed as `density` is, for a label that is only a count."""
    positive = density + np.float32(1e-9)
    return density_to_points(positive * (count / positive.sum()))


class ModelLabeler:
    """Labels a frame with the large model. A label depends on that frame alone."""

    def __init__(self, threads: int | None) -> None:
        # On the CPU, since a second TensorRT engine would compete with the one that serves.
        settings = ModelSettings(
            bundle=SHIPPED_BUNDLES["large"], backend="onnxruntime", threads=threads, max_zoom=1
        )
        self._model = CrowdModel(settings)

    def predict_points(self, image: Image) -> Floats:
        """Return (N, 2) head positions in `image`, as fractions of its width and height."""
        return density_to_points(self._model.predict(image).density)
