"""An area: the sum of zones on any cameras and peers, with its own alerts. No I/O."""

from collections.abc import Mapping
from dataclasses import asdict, replace

from edge_agent.analytics.alerts import AlertMonitor
from edge_agent.analytics.events import Event
from edge_agent.analytics.fault_events import FaultEventTracker
from edge_agent.analytics.settings import LEVELS, SceneSettings, ZoneSettings
from edge_agent.analytics.zones import Occupancy
from edge_agent.capture.frame import Fault
from edge_agent.outputs.site.settings import AreaSettings
from edge_agent.outputs.status import Json

CamerasByDevice = Mapping[str | None, Mapping[str, Json] | None]
"""Camera statuses by peer name; the key None is this device. None if a peer has never answered."""
_ZONE = "sum"
_NOT_ARMED = "No alert level is set; set alerts.count or area_m2 for this area."


class Area:
    """Call `update` from one thread. Any thread may read `status`."""

    def __init__(self, name: str, settings: AreaSettings) -> None:
        self._settings, self._parts = settings, settings.parse_parts()
        self._label = settings.label or name
        self._faults, self._monitor = FaultEventTracker(name), AlertMonitor(name)
        # The alert rules see the sum as a camera's only zone.
        zone = ZoneSettings(
            label=self._label,
            points=((0, 0), (1, 0), (1, 1)),
            area_m2=settings.area_m2,
            alerts=settings.alerts,
        )
        self._monitor.apply_settings(SceneSettings(zones={_ZONE: zone}))
        self._active_events: dict[str, Event] = {}
        self.status = self._build_status(dict.fromkeys(self._parts), None)

    def update(self, devices: CamerasByDevice, now_s: float) -> list[Event]:
        """Sum the parts at monotonic time `now_s`, and return the resulting events."""
        counts: dict[str, float | None] = dict.fromkeys(self._parts)
        missing_parts = []
        for text, part in self._parts.items():
            if (cameras := devices.get(part.peer)) is None:
                continue
            region = cameras.get(part.camera)
            if region and part.zone:
                region = region["zones"].get(part.zone)
            if region:
                counts[text] = region["count"]
            else:
                missing_parts.append(text)
        message = f"no such camera or zone: {', '.join(missing_parts)}; correct the area's parts"
        fault = Fault("offline", message) if missing_parts else None
        total = sum(count for count in counts.values() if count is not None)
        events = self._update_alerts(total, now_s, is_complete=None not in counts.values())
        events += self._faults.update(fault, self._label, now_s)
        for event in events:
            if event.state == "start":
                self._active_events[event.id] = event
            else:
                del self._active_events[event.id]
        self.status = self._build_status(counts, fault)
        return events

    def close(self) -> list[Event]:
        """End every active alert and fault."""
        return [*self._monitor.close(), *self._faults.close(self._label)]

    def _update_alerts(self, total: float, now_s: float, *, is_complete: bool) -> list[Event]:
        area_m2 = self._settings.area_m2
        count, density = total, total / area_m2 if area_m2 else None
        if is_complete:
            return self._monitor.update({_ZONE: Occupancy(count, density)}, now_s)
        # An unknown sample restarts the hold time of every end, and of no start.
        self._monitor.update({}, now_s)
        bounds = Occupancy(
            self._filter_bound("count", count), self._filter_bound("density", density)
        )
        return [
            replace(event, message=f"{event.message} or more; part of the area is unknown")
            if event.state == "start" and event.type == "alert"
            else event
            for event in self._monitor.update({_ZONE: bounds}, now_s)
        ]

    def _filter_bound(self, measure: str, lower_bound: float | None) -> float | None:
        """Return `lower_bound` only if it reaches a level above every active one of `measure`."""
        thresholds = [
            event.threshold or 0
            for event in self._monitor.live
            if event.measure == measure and event.type == "alert"
        ]
        levels = getattr(self._settings.alerts, measure)
        is_rise = any(max(thresholds, default=0) < level <= (lower_bound or 0) for level in levels)
        return lower_bound if is_rise else None

    def _build_status(self, counts: dict[str, float | None], fault: Fault | None) -> Json:
        area_m2, settings = self._settings.area_m2, self._settings.alerts
        total = round(sum(count for count in counts.values() if count is not None), 2)
        is_complete = None not in counts.values()
        is_armed = settings.count or (settings.density and area_m2)
        alerts = [event for event in self._active_events.values() if event.type != "fault"]
        levels = [event.name for event in alerts if event.type == "alert"]
        default_level = "normal" if is_complete and is_armed else None
        return {
            "label": self._label,
            "count": total if is_complete else None,
            "min_count": total,
            "density": round(total / area_m2, 2) if is_complete and area_m2 else None,
            "level": max(levels, key=LEVELS.index, default=default_level),
            "not_armed": None if is_armed else _NOT_ARMED,
            "parts": counts,
            "fault": asdict(fault) if fault else None,
            "alerts": [serialize_area_event(event) for event in alerts],
        }


def serialize_area_event(event: Event) -> Json:
    """Return an event of `Area` as JSON, with `area` in place of `camera`."""
    return asdict(event) | {"area": event.camera, "camera": None, "zone": None}
