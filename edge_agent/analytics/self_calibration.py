"""Gather one camera's walks over time, and keep an estimate of its floor current."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from edge_agent.analytics.floor_estimate import MIN_TRACKS, MIN_WALKS, FloorEstimate, WalkModel
from edge_agent.analytics.settings import CalibrationSettings
from edge_agent.analytics.walks import Walk, WalkCollector
from edge_agent.engines.prediction import Prediction

MAX_WALKS = 600
FIT_INTERVAL_S = 60.0
_BATCH_WALKS, _MAX_BATCH_WALKS = 20, 100
"""Nothing is tracked while a full batch waits. With `MAX_WALKS` stored, the smaller is full."""
_MOVED_HEIGHT_ERROR = 0.08
"""The view has changed if three quarters of the new walks are this far from the stored camera."""


@dataclass(frozen=True, eq=False)
class CalibrationProgress:
    message: str = "not enough evidence: waiting for people to walk through the view"
    walk_count: int = 0
    estimate: FloorEstimate | None = None
    """It may be too imprecise to offer, and still refute a calibration."""

    @property
    def offer(self) -> FloorEstimate | None:
        return self.estimate if self.estimate and self.estimate.is_precise else None

    def describe_disagreement(self, calibration: CalibrationSettings | None) -> str | None:
        """Return why `calibration` is probably wrong, with the remedy, or None."""
        ratio = (
            _compare_floors(self.estimate, calibration) if self.estimate and calibration else None
        )
        if ratio is None:
            return None
        size, density = ("large", "low") if ratio > 1 else ("small", "high")
        return (
            "judging by the people seen, the calibration makes the floor "
            f"{max(ratio, 1 / ratio):.1f} times too {size}, so people per m² read too {density}; "
            "check its points and lengths, or set self_calibration = false if it is right"
        )


@lru_cache(128)
def _compare_floors(estimate: FloorEstimate, calibration: CalibrationSettings) -> float | None:
    """Cached, since every status asks."""
    return estimate.compute_disagreement(calibration.fit_floor())


def _start_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="self-calibration", daemon=True).start()


class SelfCalibration:
    """Call `add_frame` and `discard_walks` from one thread. Any thread may read `progress`.

    Stored `walks` are used once a batch of new ones has confirmed that the view is the same.
    `save_walks` is called by the function that `run_in_background` receives.
    """

    def __init__(
        self,
        walks: Sequence[Walk] = (),
        save_walks: Callable[[list[Walk]], None] = lambda _: None,
        run_in_background: Callable[[Callable[[], None]], None] = _start_thread,
    ) -> None:
        self.progress = CalibrationProgress()
        self._walks, self._save_walks, self._run = list(walks), save_walks, run_in_background
        self._collector, self._batch = WalkCollector(), list[Walk]()
        self._frame_wh: tuple[int, int] | None = None
        self._fit_time_s = -math.inf
        self._is_fitting = False
        self._lock = threading.Lock()

    def discard_walks(self) -> None:
        """Start again, since the view has changed."""
        with self._lock:
            self._walks, self._batch, self.progress = [], [], CalibrationProgress()
        self._collector, self._fit_time_s = WalkCollector(), -math.inf

    def add_frame(self, prediction: Prediction, time_s: float, now_s: float) -> None:
        """`time_s` is on the source's clock, and `now_s` on a monotonic one."""
        frame_wh = prediction.frame_wh
        if self._frame_wh not in (None, frame_wh):
            self.discard_walks()
        self._frame_wh = frame_wh
        if self._is_fitting:
            return
        if len(self._batch) < (_BATCH_WALKS if len(self._walks) >= MAX_WALKS else _MAX_BATCH_WALKS):
            boxes_xyxy = prediction.detections.boxes_xyxy
            self._batch += self._collector.add_boxes(boxes_xyxy, frame_wh, time_s)
        if len(self._batch) >= _BATCH_WALKS and now_s - self._fit_time_s >= FIT_INTERVAL_S:
            walks, batch, self._batch, self._is_fitting = self._walks, self._batch, [], True
            if len(walks) + len(batch) >= MIN_WALKS:
                self._fit_time_s = now_s
            self._run(lambda: self._update_estimate(walks, batch, frame_wh))

    def _update_estimate(
        self, previous_walks: list[Walk], batch: list[Walk], frame_wh: tuple[int, int]
    ) -> None:
        try:
            walks = [*previous_walks, *batch][-MAX_WALKS:]
            if _has_view_changed(previous_walks, batch, frame_wh):
                walks = batch
            progress = evaluate_walks(walks, frame_wh)
            with self._lock:
                if self._walks is not previous_walks:
                    return  # They were discarded meanwhile.
                self._walks, self.progress = walks, progress
            self._save_walks(walks)
        finally:
            self._is_fitting = False


def evaluate_walks(walks: Sequence[Walk], frame_wh: tuple[int, int]) -> CalibrationProgress:
    """Return the estimate that `walks` support, or what is missing."""
    track_count, estimate = len({walk.track for walk in walks}), None
    if len(walks) < MIN_WALKS or track_count < MIN_TRACKS:
        message = (
            f"not enough evidence: {len(walks)} walks by {track_count} people, "
            f"of at least {MIN_WALKS} by {MIN_TRACKS}"
        )
    elif not (estimate := WalkModel(walks, frame_wh).estimate_floor()):
        message = "not enough evidence: the people's heights do not fit one flat floor"
    elif not estimate.is_precise:
        message = "not enough evidence: more people must walk near and far, in several directions"
    else:
        message = f"estimated from {len(walks)} walks by about {track_count} people"
    return CalibrationProgress(message, len(walks), estimate)


def _has_view_changed(walks: list[Walk], batch: list[Walk], frame_wh: tuple[int, int]) -> bool:
    if len(walks) < MIN_WALKS:
        return False
    parameters = WalkModel(walks, frame_wh).fit_camera()[0]
    return WalkModel(batch, frame_wh).compute_height_error(parameters, 0.25) > _MOVED_HEIGHT_ERROR
