"""A site's report, and the rows that its HTML and its CSV files share."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from edge_agent.analytics.settings import LEVELS
from edge_agent.outputs.incidents.export import encode_csv
from edge_agent.outputs.report.period import Period
from edge_agent.outputs.report.summary import (
    AREA_PREFIX,
    DeviceSummary,
    IncidentSummary,
    RegionSummary,
)
from edge_agent.outputs.status import Json

LEVEL_COLUMNS = ("normal", *LEVELS, "not_armed", "unknown")
_SUMMARY_COLUMNS = (
    *("from", "to", "device", "kind", "id", "zone", "label", "missing", "uptime_percent"),
    *("mean_count", "peak_count", "peak_count_time", "peak_density", "peak_density_time"),
    *(f"minutes_{level}" for level in LEVEL_COLUMNS),
    *("alerts", "faults", "unacknowledged", "acknowledge_median_s", "acknowledge_max_s"),
)
_INCIDENT_COLUMNS = (
    *("device", "missing", "id", "start", "end", "camera", "area", "zone", "type", "name"),
    *("message", "acknowledge_s", "acknowledged_by", "note"),
)


@dataclass(frozen=True)
class DeviceReport:
    name: str
    label: str
    summary: DeviceSummary | None
    missing_reason: str | None = None
    """Why there is no `summary`."""


@dataclass(frozen=True)
class SiteReport:
    period: Period
    devices: Sequence[DeviceReport]
    """This device, then its peers."""
    notes: Sequence[str] = ()

    def format_time(self, time_s: float | None) -> str | None:
        """Return local time with its UTC offset, which tells a repeated hour's two halves apart."""
        if time_s is None:
            return None
        return self.period.to_local_time(time_s).isoformat(" ", "seconds")


def summarize_incidents(incidents: Sequence[IncidentSummary]) -> Json:
    """Return the counts, and the median and longest times to acknowledge in seconds."""
    delays_s = [delay for i in incidents if (delay := _compute_delay(i)) is not None]
    fault_count = sum(incident.type == "fault" for incident in incidents)
    return {
        "alerts": len(incidents) - fault_count,
        "faults": fault_count,
        "unacknowledged": len(incidents) - len(delays_s),
        "acknowledge_median_s": round(statistics.median(delays_s)) if delays_s else None,
        "acknowledge_max_s": max(delays_s, default=None),
    }


def build_summary_rows(report: SiteReport, device: DeviceReport) -> list[Json]:
    """Return the row of `device`, then one for each of its areas, cameras and zones."""
    period = report.period
    common = {"from": report.format_time(period.start_s), "to": report.format_time(period.end_s)}
    common["device"] = device.name
    row: Json = common | {"kind": "device", "id": device.name, "label": device.label}
    if not (summary := device.summary):
        return [row | {"missing": device.missing_reason}]
    row["uptime_percent"] = _compute_percent(summary.uptime_s, period)
    incidents_by_region = defaultdict(list)
    for incident in summary.incidents:
        incidents_by_region[incident.owner, incident.zone].append(incident)
    return [row | summarize_incidents(summary.incidents)] + [
        common
        | _build_region_row(report, region)
        | summarize_incidents(incidents_by_region[region.owner, region.zone])
        for region in summary.regions
    ]


def build_incident_rows(report: SiteReport) -> list[Json]:
    """Return a row for each incident of the site, by start time."""
    pairs = [(d.name, i) for d in report.devices if d.summary for i in d.summary.incidents]
    return [
        incident.model_dump()
        | {
            "device": name,
            "area" if incident.owner.startswith(AREA_PREFIX) else "camera": (
                incident.owner.removeprefix(AREA_PREFIX)
            ),
            "start": report.format_time(incident.start_s),
            "end": report.format_time(incident.end_s),
            "acknowledge_s": _compute_delay(incident),
        }
        for name, incident in sorted(pairs, key=lambda pair: pair[1].start_s)
    ]


def encode_summary_csv(report: SiteReport) -> bytes:
    """Return a CSV file with a row for each device, area, camera and zone."""
    rows = [row for device in report.devices for row in build_summary_rows(report, device)]
    return encode_csv([_SUMMARY_COLUMNS, *(map(row.get, _SUMMARY_COLUMNS) for row in rows)])


def encode_incident_csv(report: SiteReport) -> bytes:
    """Return a CSV file with a row for each missing device and each incident."""
    rows = [
        {"device": d.name, "missing": d.missing_reason} for d in report.devices if not d.summary
    ]
    rows += build_incident_rows(report)
    return encode_csv([_INCIDENT_COLUMNS, *(map(row.get, _INCIDENT_COLUMNS) for row in rows)])


def _build_region_row(report: SiteReport, region: RegionSummary) -> Json:
    is_area = region.owner.startswith(AREA_PREFIX)
    row: Json = {
        "kind": "area" if is_area else "zone" if region.zone else "camera",
        "id": region.owner.removeprefix(AREA_PREFIX),
        "zone": region.zone,
        "label": region.label,
        "uptime_percent": _compute_percent(region.known_s, report.period),
        "mean_count": round(region.count_total / region.known_s, 1) if region.known_s else None,
    }
    for measure in ("count", "density"):
        peak, time_s = region.peaks.get(measure, (None, None))
        row |= {f"peak_{measure}": peak, f"peak_{measure}_time": report.format_time(time_s)}
    seconds = {level: region.level_s.get(level, 0) for level in LEVEL_COLUMNS[:-1]}
    seconds["unknown"] = max(report.period.end_s - report.period.start_s - sum(seconds.values()), 0)
    return row | {f"minutes_{level}": round(value / 60, 2) for level, value in seconds.items()}


def _compute_percent(duration_s: float, period: Period) -> float:
    """Round down, so that 100 means no gap."""
    return min(10_000 * duration_s // (period.end_s - period.start_s) / 100, 100)


def _compute_delay(incident: IncidentSummary) -> int | None:
    if incident.acknowledged_s is None:
        return None
    return max(round(incident.acknowledged_s - incident.start_s), 0)
