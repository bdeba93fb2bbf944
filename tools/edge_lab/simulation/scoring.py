"""Counting error, as every simulation reports it."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from edge_agent.capture.images import read_image
from edge_agent.datasets.labelled import LabelledImage
from edge_agent.engines.head import Head
from edge_agent.engines.model import CrowdModel
from edge_agent.trainer.labeling import Example


def build_example(image: LabelledImage, model: CrowdModel) -> Example:
    """Run the trunk on an image of a labelled set."""
    pixels = read_image(image.path)
    features = model.compute_features(pixels)
    points = np.clip(image.heads_xy / pixels.shape[1::-1], 0, 1).astype(np.float32)
    known = None
    if image.region is not None:
        known = cv2.resize(image.region.astype(np.float32), features.shape[1::-1]) > 0.5
    return Example(str(image.path), features, points, known)


def score_counts(predicted: Iterable[float], expected: Iterable[float]) -> dict[str, float]:
    """Return the `mae` and `rmse` of per-frame counts."""
    errors = np.subtract(list(predicted), list(expected))
    return {"mae": float(np.abs(errors).mean()), "rmse": float(np.sqrt(np.square(errors).mean()))}


def compute_head_mae(head: Head, examples: Sequence[Example]) -> float:
    """Return the mean absolute error of `head` on `examples`, in people."""
    counts = (e.predict_count(head) for e in examples)
    return score_counts(counts, (e.count for e in examples))["mae"]
