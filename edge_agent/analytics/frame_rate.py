"""Detect a frame rate that is too low for lines or for timely alerts, and find its cause."""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from edge_agent.capture.frame import Fault

MIN_LINE_FPS = 3.0
"""Below this rate the tracker loses people between frames."""
MIN_COUNT_FPS = 1.0
"""Below this rate a level is held on a few frames, unless the operator chose the rate."""
_WINDOW_S = 6.0
_MIN_SPAN_S = 4.0
_START_FRACTION, _END_FRACTION = 0.85, 0.95
"""Of the required rate. Both are below 1, so that a camera at exactly that rate passes."""
_DEVICE_REMEDY = (
    "the device is overloaded; set max_fps on other cameras, move cameras to another device, "
    "or lower max_pixels under [model]"
)


@dataclass(frozen=True)
class FrameSupply:
    """What a source has offered, up to one frame."""

    captured_count: int = 0
    max_fps: float | None = None


@dataclass(frozen=True)
class _Sample:
    now_s: float
    source_time_s: float
    captured_count: int


class FrameRateMonitor:
    """A live source skips frames under load. A recording gives every frame, but falls behind."""

    def __init__(self, *, is_live: bool) -> None:
        self._is_live = is_live
        self._samples: deque[_Sample] = deque()
        self._fault: Fault | None = None

    def record_gap(self) -> None:
        """Exclude the time of another fault from the rate."""
        self._samples.clear()

    def detect_fault(
        self,
        now_s: float,
        source_time_s: float,
        supply: FrameSupply,
        *,
        has_lines: bool,
        has_motion_alerts: bool = False,
    ) -> Fault | None:
        """Record one counted frame, and return the `overload` fault if there is one."""
        samples = self._samples
        samples.append(_Sample(now_s, source_time_s, supply.captured_count))
        while len(samples) > 3 and samples[1].now_s < now_s - _WINDOW_S:
            samples.popleft()
        if len(samples) < 3 or (span_s := now_s - samples[0].now_s) < _MIN_SPAN_S:
            return self._fault
        counted_fps = (len(samples) - 1) / span_s
        if self._is_live:
            offered_fps = (supply.captured_count - samples[0].captured_count) / span_s
            tracked_fps = counted_fps
        else:
            steps_s = sorted(b.source_time_s - a.source_time_s for a, b in pairwise(samples))
            tracked_fps = offered_fps = 1 / max(steps_s[len(steps_s) // 2], 1e-3)
        fraction = _END_FRACTION if self._fault else _START_FRACTION
        allowed_fps = min(offered_fps, supply.max_fps or offered_fps)
        if (has_lines or has_motion_alerts) and tracked_fps < fraction * MIN_LINE_FPS:
            if self._is_live and supply.max_fps and supply.max_fps < MIN_LINE_FPS:
                cause = f"max_fps is {supply.max_fps:g}; raise it"
            elif offered_fps < fraction * MIN_LINE_FPS:
                cause = "the source sends no more; raise its frame rate"
            else:
                cause = _DEVICE_REMEDY
            subject = "lines" if has_lines else "motion alerts"
            message = f"{subject} need {MIN_LINE_FPS:g} frames a second and get {tracked_fps:.1f}: "
            message += cause
        elif counted_fps < fraction * min(MIN_COUNT_FPS, 0.75 * allowed_fps / _START_FRACTION):
            message = f"alerts are late at {counted_fps:.1f} frames a second: {_DEVICE_REMEDY}"
        else:
            message = None
        self._fault = Fault("overload", message) if message else None
        return self._fault
