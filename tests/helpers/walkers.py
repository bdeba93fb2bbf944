"""Person boxes of simulated pedestrians under a `Pinhole`."""

import numpy as np

from edge_agent.analytics.self_calibration import SelfCalibration
from edge_agent.engines.prediction import Detections, Prediction
from tests.helpers.pinhole import SIZE_WH

FPS = 5
_PERSON_FRAMES = 8 * FPS
_MIN_BOX_PX = 24
_RING = np.stack([np.cos(np.arange(8) * np.pi / 4), np.sin(np.arange(8) * np.pi / 4)], axis=1)
_BODY = [(0.16, 0.0), (0.24, 0.8), (0.09, 0.99)]
"""The radius in metres of the feet, the shoulders and the head, and their fraction of stature."""


def simulate_boxes(camera, person_count, *, seed=0, headings=None, box_errors=None):
    """Return each frame's (N, 4) boxes. A person appears each second, and a tenth are children.

    `headings` are radians from the image's right. `box_errors` is (T, 4), in box heights, with NaN
    for a miss; each person takes a run of it. The default is white noise of 3%.
    """
    rng = np.random.default_rng(seed)
    box_errors = rng.normal(0, 0.03, (2000, 4)) if box_errors is None else box_errors
    frames = [[] for _ in range(person_count * FPS + _PERSON_FRAMES)]
    reach_m = camera.height_m + camera.focal_px * 1.7 / _MIN_BOX_PX
    candidates = rng.uniform((-reach_m, 0.1), reach_m, (100_000, 2))
    candidates = candidates[(np.abs(camera.see(candidates) - 0.5) < 0.45).all(axis=1)]
    weights = np.hypot(camera.height_m, candidates[:, 1]) ** -2
    for index, middle in enumerate(rng.choice(candidates, person_count, p=weights / weights.sum())):
        heading = (
            rng.choice(headings) + rng.normal(0, 0.1) if headings else rng.uniform(0, 2 * np.pi)
        )
        steps_m = (np.arange(_PERSON_FRAMES) - _PERSON_FRAMES / 2) * rng.normal(1.3, 0.25) / FPS
        path = middle + np.outer(steps_m, (np.cos(heading), np.sin(heading)))
        stature_m = rng.normal(1.25, 0.15) if rng.random() < 0.1 else rng.normal(1.7, 0.09)
        rings = [
            camera.see((path[:, None] + radius * _RING).reshape(-1, 2), fraction * stature_m)
            for radius, fraction in _BODY
        ]
        outline = np.hstack([ring.reshape(_PERSON_FRAMES, -1, 2) for ring in rings]) * SIZE_WH
        boxes = np.hstack([outline.min(axis=1), outline.max(axis=1)])
        first = rng.integers(len(box_errors) - _PERSON_FRAMES)
        boxes += box_errors[first : first + _PERSON_FRAMES] * (boxes[:, 3:] - boxes[:, 1:2])
        boxes = np.clip(boxes, 0, SIZE_WH * 2)
        is_seen = (boxes[:, 2:] - boxes[:, :2] > (2, _MIN_BOX_PX)).all(axis=1) & (path[:, 1] > -1)
        for step in np.flatnonzero(is_seen):
            frames[index * FPS + step].append(boxes[step])
    return [np.array(boxes, np.float32).reshape(-1, 4) for boxes in frames]


def run_self_calibration(frames, calibration=None):
    """Return `calibration`, or a new one that fits synchronously, after `frames` of boxes."""
    calibration = calibration or SelfCalibration(run_in_background=lambda work: work())
    for index, boxes in enumerate(frames):
        prediction = Prediction(np.zeros((1, 1)), Detections(boxes, np.ones(len(boxes))), SIZE_WH)
        calibration.add_frame(prediction, index / FPS, index / FPS)
    return calibration


def compute_area_m2(floor, points):
    """Return the area of the floor inside an outline of normalized image `points`."""
    x, y = floor.project_feet_to_floor(*np.transpose(points))
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
