"""Alerts on how a crowd moves: counterflow, stoppage and crowd pressure."""

import math
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from edge_agent.analytics.events import Event, Latch, MotionMeasure
from edge_agent.analytics.settings import AlertSettings
from edge_agent.analytics.zones import Occupancy

_PRESSURE_ALERT_DENSITY = 3.0
"""People per m² from which pressure can raise an alert."""
_RELEASE_FRACTION = 0.8
_COUNT_FRACTION = 0.75
"""Of `counterflow`: the part of a walker's density that is measured as moving."""
_STOPPED_SPEED, _MOVING_SPEED = 0.15, 0.3
_MIN_MOVING_S = 2.0
_MAX_FAULT_S = 10.0


@dataclass(frozen=True)
class _Evaluation:
    is_active: bool
    value: float | None
    description: str = ""


class MotionRule:
    """Watches one motion measure of one zone."""

    def __init__(self, camera: str, zone: str, measure: MotionMeasure) -> None:
        self._camera, self._zone, self._measure = camera, zone, measure
        self._zone_label, self._settings = "", AlertSettings()
        self._latch = Latch()
        self._last_sample_s = -math.inf
        self._moving_s = 0.0
        """How long the present crowd has been seen moving."""

    @property
    def live(self) -> list[Event]:
        return [self._latch.live] if self._latch.live else []

    def apply_settings(self, zone_label: str, settings: AlertSettings) -> Iterator[Event]:
        previous, self._zone_label, self._settings = self._settings, zone_label, settings
        if previous.motion_thresholds.get(self._measure) != self._threshold or (
            self._measure == "counterflow" and previous.direction != settings.direction
        ):
            yield from self.close(f"the {self._measure} alert was changed")

    def close(self, reason: str) -> Iterator[Event]:
        self._latch.since_s = None
        yield from self._latch.end_event(f"{self._zone_label}: {reason}")

    def update(self, occupancy: Occupancy, now_s: float) -> Iterator[Event]:
        latch, elapsed_s = self._latch, now_s - self._last_sample_s
        evaluation = self._evaluate_zone(occupancy, min(elapsed_s, 1))
        # Time without a good image never counts towards an end.
        if elapsed_s > _MAX_FAULT_S or (latch.live and not evaluation):
            latch.since_s = None
        if not evaluation:
            return
        self._last_sample_s = now_s
        if not latch.should_toggle(evaluation.is_active, now_s, self._settings.hold_s):
            return
        value = None if evaluation.value is None else round(evaluation.value, 3)
        if latch.live:
            yield from latch.end_event(f"{self._zone_label}: the {self._measure} has ended", value)
            return
        latch.live = Event(
            "alert",
            "start",
            uuid.uuid4().hex,
            self._camera,
            "critical" if self._measure == "pressure" else "warning",
            f"{self._zone_label}: {evaluation.description}",
            zone=self._zone or None,
            measure=self._measure,
            value=value,
            threshold=_STOPPED_SPEED if self._measure == "stoppage" else self._threshold,
        )
        yield latch.live

    @property
    def _threshold(self) -> float:
        return self._settings.motion_thresholds[self._measure]

    def _evaluate_zone(self, occupancy: Occupancy, elapsed_s: float) -> _Evaluation | None:
        """Return None if `occupancy` is no evidence either way."""
        if not (motion := occupancy.motion):
            return None
        # The `frozen` fault starts later than a hold time ends.
        if self._latch.live and motion.is_repeating and round(occupancy.count or 0):
            return None
        fraction = _RELEASE_FRACTION if self._latch.live else 1
        threshold = self._threshold * fraction
        if self._measure == "counterflow":
            count = max(round(motion.counterflow), math.ceil(self._threshold))
            subject = "1 person is" if count == 1 else f"about {count} people are"
            return _Evaluation(
                motion.counterflow >= threshold - (1 - _COUNT_FRACTION) * min(threshold, 2),
                motion.counterflow,
                f"counterflow, {subject} walking against the set direction",
            )
        if (density := occupancy.alert_density) is None:
            return None
        if self._measure == "pressure":
            if density < _PRESSURE_ALERT_DENSITY * fraction:
                return _Evaluation(False, occupancy.pressure)
            if (pressure := occupancy.pressure) is None:
                return None
            text = f"turbulent motion at {density:.1f} per m², crowd pressure {pressure:.3f}/s²"
            return _Evaluation(pressure >= threshold, pressure, text)
        if density < self._threshold / 2:
            self._moving_s = 0.0
            return _Evaluation(False, motion.speed)
        if motion.speed is None:
            return None
        self._moving_s += elapsed_s * (motion.speed >= _MOVING_SPEED)
        is_stopped = motion.speed < _STOPPED_SPEED * (1.5 if self._latch.live else 1)
        return _Evaluation(
            is_stopped and density >= threshold and self._moving_s >= _MIN_MOVING_S,
            motion.speed,
            f"stoppage, a moving crowd has halted at {density:.1f} per m²",
        )
