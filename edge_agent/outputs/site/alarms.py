"""One device's status and incidents as rows of the overview's alarm list. No I/O."""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass

from edge_agent.analytics.settings import LEVELS
from edge_agent.outputs.status import Json

SEVERITIES = ("critical", "warning", "fault", "busy", "unknown", "forecast", "unarmed", "notice")
"""Highest first."""
_ALARM_PATH_PARTS = ("notifications", "incidents", "mqtt", "storage")
"""A problem in one of these can keep an alarm from a person."""


@dataclass(frozen=True)
class DeviceAlarms:
    name: str
    label: str
    """Empty for this device, whose locations need no prefix."""
    status: Json
    incidents: list[Json]
    """The active and the unacknowledged ones."""
    acknowledged_ids: Container[str]
    clock_offset_s: float = 0.0
    is_stale: bool = False
    """True if `status` is the last one of a peer that no longer answers."""

    def list_alarms(self) -> list[Json]:
        """Return everything about the device that is not normal, unsorted."""
        alarms = list(self._list_incident_alarms())
        for kind in ("camera", "area"):
            for key, region in self.status.get(f"{kind}s", {}).items():
                alarms += self._list_alerts({kind: key}, region)
                if not self.is_stale:
                    alarms += self._list_gaps({kind: key}, region)
        for part, problem in self.status.get("health", {}).items():
            # Peers and overloaded cameras have rows of their own.
            if problem and not self.is_stale and part not in ("peers", "overload"):
                severity = "fault" if part in _ALARM_PATH_PARTS else "notice"
                alarms.append(self.build_alarm(severity, f"health/{part}", {}, problem))
        return alarms

    def build_alarm(self, severity: str, key: str, subject: Json, message: str) -> Json:
        """Return a row without an incident. `subject` may have a `camera` or an `area`."""
        camera, area = subject.get("camera"), subject.get("area")
        region = self.status.get("areas" if area else "cameras", {}).get(area or camera, {})
        location = [self.label, region.get("label", area or camera)]
        return {
            "key": f"{self.name}/{camera or ''}/{area or ''}/{key}",
            "severity": severity,
            "device": self.name,
            "camera": camera,
            "area": area,
            "location": " · ".join(filter(None, location)) or self.name,
            "message": message,
            "active": True,
            "stale": self.is_stale,
            "start_s": None,
            "value": None,
            "measure": None,
            "incident_ids": [],
            "acknowledgement": None,
        }

    def _build_event_alarm(self, event: Json) -> Json:
        alarm = self.build_alarm(_get_severity(event), event["id"], event, event["message"])
        if event["type"] == "forecast":
            return alarm
        incident = next((i for i in self.incidents if i["id"] == event["id"]), {})
        default_acknowledgement = {"by": None} if event["id"] in self.acknowledged_ids else None
        return alarm | {
            "incident_ids": [event["id"]],
            "acknowledgement": incident.get("acknowledgement") or default_acknowledgement,
            "start_s": incident["start_s"] + self.clock_offset_s if incident else None,
        }

    def _list_alerts(self, subject: Json, region: Json) -> Iterator[Json]:
        """Yield the highest active alert and forecast of each zone and measure."""
        highest_alerts = {
            (alert["type"], alert["zone"], alert["measure"]): alert
            for alert in sorted(region["alerts"], key=_get_rank, reverse=True)
        }
        for (_, zone, measure), alert in highest_alerts.items():
            zone_status = region.get("zones", {}).get(zone, {}) if zone else region
            values = {
                "count": zone_status.get("count"),
                "density": zone_status.get("peak_density") or zone_status.get("density"),
            }
            value = None if self.is_stale else values.get(measure)
            yield self._build_event_alarm(alert | subject) | {"measure": measure, "value": value}

    def _list_gaps(self, subject: Json, region: Json) -> Iterator[Json]:
        """Yield why a camera or an area, or one of its zones, could miss an alert."""
        if fault := region["fault"]:
            is_recorded = any(
                (i["type"], i["name"], i["end_s"]) == ("fault", fault["kind"], None)
                and subject.items() <= i.items()
                for i in self.incidents
            )
            if not is_recorded:
                severity = "unknown" if fault["kind"] == "starting" else "fault"
                yield self.build_alarm(severity, "fault", subject, fault["message"])
        if warning := region.get("calibration_warning"):
            yield self.build_alarm("notice", "calibration", subject, warning)
        zones = region.get("zones", {})
        unarmed_zones, unknown_labels = defaultdict(list), []
        for zone in (region, *zones.values()):
            label = zone["label"] if zone is not region else "The whole view"
            if zone.get("not_armed") and (zone is not region or not zones):
                unarmed_zones[zone["not_armed"]].append(label)
            if zone["count"] is None or not (zone["level"] or zone.get("not_armed")):
                unknown_labels.append(label)
        for index, (reason, labels) in enumerate(unarmed_zones.items()):
            prefix = "" if "area" in subject else f"{', '.join(labels)}: "
            yield self.build_alarm("unarmed", f"unarmed/{index}", subject, prefix + reason)
        if unknown_labels and not fault:
            message = f"{', '.join(unknown_labels)}: the level cannot be evaluated now"
            if "area" in subject:
                parts = [part for part, count in region["parts"].items() if count is None]
                message = f"The sum is unknown: no count from {', '.join(parts)}"
            yield self.build_alarm("unknown", "unknown", subject, message)

    def _list_incident_alarms(self) -> Iterator[Json]:
        """Yield the active faults, and one row for each subject's ended incidents."""
        regions = [*self.status.get("cameras", {}).values(), *self.status.get("areas", {}).values()]
        active_ids = {alert["id"] for region in regions for alert in region["alerts"]}
        ended_groups = defaultdict(list)
        for incident in self.incidents:
            if incident["id"] in active_ids:
                continue
            if incident["type"] == "fault" and incident["end_s"] is None:
                yield self._build_event_alarm(incident)
            elif incident["end_s"] is not None and not incident["acknowledgement"]:
                keys = ("peer", "area", "camera", "zone", "type", "measure")
                ended_groups[tuple(map(incident.get, keys))].append(incident)
        for subject, incidents in ended_groups.items():
            incidents.sort(key=lambda incident: (_get_rank(incident), -incident["start_s"]))
            alarm = self._build_event_alarm(incidents[0])
            ids = [incident["id"] for incident in incidents]
            key = "/".join((self.name, "ended", *map(str, subject)))
            yield alarm | {"key": key, "active": False, "incident_ids": ids}


def _get_severity(event: Json) -> str:
    if event["type"] in ("fault", "forecast"):
        return str(event["type"])
    return str(event["name"]) if event["name"] in LEVELS else "critical"


def _get_rank(event: Json) -> int:
    return SEVERITIES.index(_get_severity(event))


def sort_alarms(alarms: list[Json]) -> list[Json]:
    """Return `alarms` with the active ones first, then by severity, unacknowledged first."""
    return sorted(
        alarms,
        key=lambda alarm: (
            not alarm["active"],
            SEVERITIES.index(alarm["severity"]),
            alarm["acknowledgement"] is not None,
            alarm["location"],
            alarm["key"],
        ),
    )
