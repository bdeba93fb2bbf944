"""Levels with a hold time and hysteresis, and a warning from the trend."""

import math
import statistics
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Literal

from edge_agent.analytics.arming import list_measured_zones, list_motion_measures
from edge_agent.analytics.events import Event, Latch
from edge_agent.analytics.motion_alerts import MotionRule
from edge_agent.analytics.settings import LEVELS, AlertSettings, SceneSettings
from edge_agent.analytics.zones import Occupancy

Measure = Literal["count", "density"]

_RELEASE_FRACTION = 0.9
"""An alert ends below this fraction of its level."""
_SMOOTHING_S = 1.0
"""Without it, one low frame would restart the hold time of a crowd that is over the level."""
_MAX_FAULT_S = 10.0
"""A hold time runs on through a fault this short, so a flaky camera can still raise an alert."""
_TREND_S = 30
_MIN_CORRELATION = 0.85


class _Rule:
    """Watches one measure of one zone."""

    def __init__(self, camera: str, zone: str, measure: Measure) -> None:
        self._camera, self._zone, self._measure = camera, zone, measure
        self._unit = "people" if measure == "count" else "per m²"
        self._zone_label, self._settings = "", AlertSettings()
        self._levels: tuple[float, ...] = ()
        self._latches = [Latch() for _ in LEVELS]
        self._forecast = Latch()
        self._value, self._last_sample_s, self._is_unknown = 0.0, -math.inf, True
        self._trend: deque[tuple[float, float]] = deque(maxlen=_TREND_S)
        self._slope = 0.0

    @property
    def live(self) -> list[Event]:
        return [latch.live for latch in (*self._latches, self._forecast) if latch.live]

    def apply_settings(self, zone_label: str, settings: AlertSettings) -> Iterator[Event]:
        self._zone_label, self._settings = zone_label, settings
        self._levels = getattr(settings, self._measure)
        for index, latch in enumerate(self._latches):
            if latch.live and self._levels[index : index + 1] != (latch.live.threshold,):
                yield from latch.end_event(f"{zone_label}: the {latch.live.name} level was changed")

    def close(self, reason: str) -> Iterator[Event]:
        for latch in (self._forecast, *reversed(self._latches)):
            yield from latch.end_event(f"{self._zone_label}: {reason}")

    def update(self, occupancy: Occupancy, now_s: float) -> Iterator[Event]:
        raw = occupancy.count if self._measure == "count" else occupancy.alert_density
        if raw is None:
            # Active alerts stay active: an unknown value is no evidence that they have ended.
            self._is_unknown = True
            for latch in self._latches:
                if latch.live:
                    latch.since_s = None  # Time without an image never counts towards an end.
            return
        self._add_sample(raw, now_s)
        value, hold_s = self._value, self._settings.hold_s
        value_text = f"{value:.{0 if self._measure == 'count' else 1}f} {self._unit}"
        value_text = "1 person" if value_text == "1 people" else value_text
        for name, level, latch in zip(LEVELS, self._levels, self._latches, strict=False):
            threshold = level * (_RELEASE_FRACTION if latch.live else 1)
            if latch.should_toggle(value >= threshold, now_s, hold_s):
                if latch.live:
                    yield from latch.end_event(
                        f"{self._zone_label} fell below {name}", round(value, 2)
                    )
                else:
                    yield self._start_event(
                        latch, "alert", level, f"{self._zone_label} reached {name}: {value_text}"
                    )
        yield from self._update_forecast(now_s, value_text)

    def _add_sample(self, raw: float, now_s: float) -> None:
        if self._is_unknown and now_s - self._last_sample_s > _MAX_FAULT_S:
            self._trend.clear()
            for latch in (*self._latches, self._forecast):
                latch.since_s = None
        self._value += (raw - self._value) * -math.expm1(
            (self._last_sample_s - now_s) / _SMOOTHING_S
        )
        self._last_sample_s, self._is_unknown = now_s, False
        if not self._trend or now_s - self._trend[-1][0] >= 1:
            self._trend.append((now_s, self._value))
            times, values = zip(*self._trend, strict=True)
            is_linear = (
                len(values) >= _TREND_S // 2
                and max(values) - min(values) > 1e-6
                and statistics.correlation(times, values) >= _MIN_CORRELATION
            )
            self._slope = statistics.linear_regression(times, values).slope if is_linear else 0.0

    def _update_forecast(self, now_s: float, value_text: str) -> Iterator[Event]:
        latch, value = self._forecast, self._value
        pending_levels = [
            v for v, held in zip(self._levels, self._latches, strict=False) if not held.live
        ]
        if latch.live and [latch.live.threshold] != pending_levels[:1]:
            yield from latch.end_event(
                f"{self._zone_label} has reached {value_text}", round(value, 2)
            )
        if not pending_levels:
            return
        level = pending_levels[0]
        eta_s = (level - value) / self._slope if self._slope > 0 else math.inf
        if latch.live:
            is_imminent = value >= level or eta_s < 2 * self._settings.forecast_s
        else:
            is_imminent = level / 2 <= value < level and eta_s < self._settings.forecast_s
        if latch.should_toggle(is_imminent, now_s, self._settings.hold_s):
            if latch.live:
                yield from latch.end_event(
                    f"{self._zone_label} has stopped rising: {value_text}", round(value, 2)
                )
            else:
                text = (
                    f"{self._zone_label} is rising: {level:g} {self._unit} in about {eta_s:.0f} s"
                )
                yield self._start_event(latch, "forecast", level, text)

    def _start_event(
        self, latch: Latch, kind: Literal["alert", "forecast"], level: float, message: str
    ) -> Event:
        latch.live = Event(
            kind,
            "start",
            uuid.uuid4().hex,
            self._camera,
            LEVELS[self._levels.index(level)],
            message,
            zone=self._zone or None,
            measure=self._measure,
            value=round(self._value, 2),
            threshold=level,
        )
        return latch.live


class AlertMonitor:
    """One camera's alerts. Times come from a monotonic clock."""

    def __init__(self, camera: str) -> None:
        self._camera = camera
        self._rules: dict[tuple[str, str], _Rule | MotionRule] = {}

    @property
    def live(self) -> list[Event]:
        return [event for rule in self._rules.values() for event in rule.live]

    def apply_settings(self, scene: SceneSettings) -> list[Event]:
        """Follow new settings. Alerts whose levels are unchanged stay live."""
        measured_zones = list_measured_zones(scene)
        previous_rules, self._rules, events = self._rules, {}, list[Event]()
        for zone, settings in scene.alerts_by_zone.items():
            zone_label = scene.zones[zone].label or zone if zone else scene.label or self._camera
            rules: dict[str, _Rule | MotionRule] = {}
            if settings.count:
                rules["count"] = _Rule(self._camera, zone, "count")
            if settings.density and zone in measured_zones:
                rules["density"] = _Rule(self._camera, zone, "density")
            for measure in list_motion_measures(scene, zone):
                rules[measure] = MotionRule(self._camera, zone, measure)
            for key, new_rule in rules.items():
                rule = self._rules[zone, key] = previous_rules.pop((zone, key), new_rule)
                events += rule.apply_settings(zone_label, settings)
        return events + [
            e for rule in previous_rules.values() for e in rule.close("the alert was removed")
        ]

    def update(self, zones: Mapping[str, Occupancy], now_s: float) -> list[Event]:
        """Add one frame's occupancy by zone id, and return the resulting events.

        A zone that is missing from `zones` is unknown.
        """
        return [
            event
            for (zone, _), rule in self._rules.items()
            for event in rule.update(zones.get(zone) or Occupancy(), now_s)
        ]

    def close(self) -> list[Event]:
        return [e for rule in self._rules.values() for e in rule.close("no longer watched")]
