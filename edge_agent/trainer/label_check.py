"""Refuse imported labels that cannot be of the people whom the model sees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from edge_agent.capture.images import read_image
from edge_agent.datasets.labelled import LabelledImage
from edge_agent.engines.geometry import resize_density
from edge_agent.engines.model import CrowdModel

_MAX_IMAGES = 48
_GRID_WH = (64, 64)
_MATCH_RADIUS = 4
"""Cells around a label in which the model's density counts as the same person."""
_MAX_COUNT_RATIO = 2.0
_MIN_COUNT_DIFFERENCE = 2.0
_MIN_MATCHED_FRACTION = 0.25
_MAX_MISMATCH_FRACTION = 0.25


@dataclass(frozen=True)
class Comparison:
    image: LabelledImage
    model_count: float
    matched_count: float
    """The part of `model_count` that lies near a label."""

    @property
    def has_count_mismatch(self) -> bool:
        low, high = sorted((self.image.count, self.model_count))
        return high > _MAX_COUNT_RATIO * low and high - low > _MIN_COUNT_DIFFERENCE

    @property
    def has_position_mismatch(self) -> bool:
        is_comparable = self.image.count > 0 and self.model_count >= 1
        return is_comparable and self.matched_count < _MIN_MATCHED_FRACTION * self.model_count


def compare_with_model(image: LabelledImage, model: CrowdModel) -> Comparison:
    """Return the count of `model` on `image`, in total and near the labelled points."""
    pixels = read_image(image.path)
    density = resize_density(model.predict(pixels).density, _GRID_WH)
    scale = np.divide(_GRID_WH, pixels.shape[1::-1])
    if image.region is not None:
        density = density * cv2.resize(image.region.astype(np.float32), _GRID_WH)
    for left, top, right, bottom in (image.ignore_xyxy * np.tile(scale, 2)).clip(0).astype(int):
        density[top : bottom + 1, left : right + 1] = 0
    is_near = np.zeros(density.shape, np.uint8)
    for x, y in (image.heads_xy * scale).clip(-99, 999).astype(int).tolist():
        cv2.circle(is_near, (x, y), _MATCH_RADIUS, (1,), -1)
    return Comparison(image, float(density.sum()), float((density * is_near).sum()))


def describe_disagreement(images: Sequence[LabelledImage], model: CrowdModel) -> str | None:
    """Return how the labels contradict the model on evenly spaced images, or None if they don't."""
    step = math.ceil(len(images) / _MAX_IMAGES)
    comparisons = [compare_with_model(image, model) for image in images[::step]]
    mismatches = [c for c in comparisons if c.has_count_mismatch or c.has_position_mismatch]
    if len(mismatches) <= _MAX_MISMATCH_FRACTION * len(comparisons):
        return None
    example = mismatches[0]
    return (
        f"the labels disagree with the model on {len(mismatches)} of {len(comparisons)} images "
        f"({example.image.path} has {example.image.count} labelled people, and the model sees "
        f"{example.model_count:.1f}{'' if example.has_count_mismatch else ' at other positions'})"
    )
