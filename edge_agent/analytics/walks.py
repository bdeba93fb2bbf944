"""Collect short, straight walks from person boxes, as evidence for estimating the floor."""

import math
import secrets
from typing import NamedTuple

import numpy as np

from edge_agent.analytics.tracking import Tracker
from edge_agent.common.arrays import Floats

_MIN_STEP_S, _MAX_STEP_S = 0.18, 0.7
_WALK_S = 1.55
_MAX_BOXES = 40
_MAX_WALKS_PER_TRACK = 8
_MIN_DISTANCE, _MAX_DEVIATION = 0.25, 0.08
"""In body heights: the length of a walk, and its points' RMS distance from a steady line."""
_EDGE = 0.005


class Walk(NamedTuple):
    """Positions and lengths are fractions of the frame's width and height."""

    start_x: float
    start_y: float
    end_x: float
    end_y: float
    height: float
    duration_s: float
    track: int
    """Equal for the walks of one track, whose errors are correlated."""


class WalkCollector:
    """People who stand, sit or are printed on a poster give no walks."""

    def __init__(self) -> None:
        self._tracker = Tracker()
        self._first_track = secrets.randbits(30)
        self._samples: dict[int, list[tuple[float, float, float, float]]] = {}
        self._walk_counts: dict[int, int] = {}
        self._previous_s = -math.inf

    def add_boxes(self, boxes_xyxy: Floats, frame_wh: tuple[int, int], time_s: float) -> list[Walk]:
        """Return the walks that end in this frame."""
        if 0 <= time_s - self._previous_s < _MIN_STEP_S:
            return []
        self._previous_s, boxes_xyxy = time_s, boxes_xyxy[:_MAX_BOXES]
        width, height = frame_wh
        walks, samples_by_track = [], {}
        tracks = self._tracker.update(boxes_xyxy, time_s)
        for track, (left, top, right, bottom) in zip(tracks, boxes_xyxy.tolist(), strict=True):
            if min(left / width, top / height, 1 - right / width, 1 - bottom / height) < _EDGE:
                continue
            samples = samples_by_track[track.id] = self._samples.get(track.id, [])
            if samples and time_s - samples[-1][0] > _MAX_STEP_S:
                samples.clear()
            samples.append((time_s, track.x, track.y, bottom - top))
            walk_count = self._walk_counts.get(track.id, 0)
            if time_s - samples[0][0] >= _WALK_S:
                is_needed = walk_count < _MAX_WALKS_PER_TRACK
                if is_needed and (
                    walk := _fit_walk(samples, frame_wh, self._first_track + track.id)
                ):
                    walks.append(walk)
                    self._walk_counts[track.id] = walk_count + 1
                del samples[:-1]
        live_ids = [track.id for track in self._tracker.tracks]
        samples_by_track = self._samples | samples_by_track
        self._samples = {i: samples_by_track[i] for i in live_ids if i in samples_by_track}
        self._walk_counts = {i: self._walk_counts[i] for i in live_ids if i in self._walk_counts}
        return walks


def _fit_walk(
    samples: list[tuple[float, float, float, float]], frame_wh: tuple[int, int], track: int
) -> Walk | None:
    """Fit a steady line to rows of time, feet x and y, and box height, all but time in pixels."""
    values = np.array(samples)
    means = values.mean(axis=0)
    times_s, offsets = values[:, 0] - means[0], values[:, 1:3] - means[1:3]
    velocity, duration_s = times_s @ offsets / (times_s @ times_s), times_s[-1] - times_s[0]
    deviation = np.linalg.norm(offsets - times_s[:, None] * velocity) / math.sqrt(len(values))
    step, height = velocity * duration_s, means[3]
    if math.hypot(*step) < _MIN_DISTANCE * height or deviation > _MAX_DEVIATION * height:
        return None
    start, end = (means[1:3] - step / 2) / frame_wh, (means[1:3] + step / 2) / frame_wh
    rounded = np.round([*start, *end, height / frame_wh[1], duration_s], 5).tolist()
    return Walk._make([*rounded, track])
