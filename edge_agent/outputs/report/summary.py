"""One device's figures for a period, read from its files. Peers exchange them as JSON.

Times are Unix times, so that only the device that renders the report needs the time zone.
"""

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from edge_agent.analytics.settings import SceneSettings
from edge_agent.common.versions import Version1, check_format_version
from edge_agent.errors import UserError
from edge_agent.outputs.history.database import (
    HOUR_S,
    LEVEL_PREFIX,
    MIGRATIONS,
    MINUTE_S,
    UPTIME_SERIES,
    Series,
    get_scale,
)
from edge_agent.outputs.history.recovery import READ_ERRORS, connect_read_only, get_wal_path
from edge_agent.outputs.site.settings import AreaSettings

AREA_PREFIX = "area:"
MAX_TIME_S = 2**35
RegionKey = tuple[str, str]
"""A camera id or "area:ID"; a zone id, or "" for all of it."""
_Time = Annotated[float, Field(ge=0, le=MAX_TIME_S)]
_Amount = Annotated[float, Field(ge=0, le=1e12)]
_PEAK_MEASURES = ("count", "density")
# With one max(), SQLite takes `time` from the row that holds the maximum.
_SELECT_TOTALS = """
SELECT series, sum(samples), sum(total), max(peak), time FROM rollups
WHERE step = ? AND time >= ? AND time < ? GROUP BY series
"""
# One index seek for each time; a range would read the rows of every series.
_SELECT_PROFILE = """
WITH RECURSIVE times (time_s) AS (
    SELECT :start UNION ALL SELECT time_s + :stored_step FROM times
    WHERE time_s + :stored_step < :end
) SELECT time / :step * :step, sum(samples), sum(total), max(peak) FROM times CROSS JOIN rollups
WHERE step = :stored_step AND time = time_s AND time < :end AND series = :series GROUP BY 1
"""


class _Model(BaseModel):
    """Unknown fields are ignored, so that a peer may run a newer release."""

    model_config = ConfigDict(allow_inf_nan=False)


class RegionSummary(_Model):
    owner: str
    zone: str
    label: str
    known_s: _Amount = 0
    """Seconds with a known count."""
    count_total: _Amount = 0
    """The sum of those seconds' counts."""
    peaks: dict[str, tuple[_Amount, _Time]] = {}
    """For "count" and "density", the maximum and the start of its minute."""
    level_s: dict[str, _Amount] = {}
    """Seconds at each level, and "not_armed"."""
    profile: list[tuple[_Time, _Amount, _Amount]] = []
    """For a whole view or an area: each step's start, `known_s` and `count_total`."""


class IncidentSummary(_Model):
    id: str
    owner: str
    """As in `RegionKey`, or "" for an incident about a peer."""
    zone: str
    type: str
    name: str
    message: str
    start_s: _Time
    end_s: _Time | None
    acknowledged_s: _Time | None
    acknowledged_by: str
    note: str


class DeviceSummary(_Model):
    version: Version1 = 1
    time_s: _Time
    """The device's clock when it made this summary."""
    uptime_s: _Amount
    regions: list[RegionSummary]
    incidents: list[IncidentSummary]


def list_region_labels(
    scenes: Mapping[str, SceneSettings], areas: Mapping[str, AreaSettings]
) -> dict[RegionKey, str]:
    """Return the label of each area, camera and zone, in the report's order."""
    labels = {(AREA_PREFIX + name, ""): area.label or name for name, area in areas.items()}
    for name, scene in scenes.items():
        labels[name, ""] = scene.label or name
        labels |= {(name, key): zone.label or key for key, zone in scene.zones.items()}
    return labels


def read_summary(
    state_directory: Path, labels: Mapping[RegionKey, str], start_s: int, end_s: int, step_s: int
) -> DeviceSummary:
    """Return the figures from `start_s` up to `end_s`, with profiles in steps of `step_s`.

    It has every region of `labels`, and any other with records. Raises `UserError`.
    """
    path = state_directory / "history.db"
    try:
        with closing(_open_snapshot(path)) as connection:
            ((version,),) = connection.execute("PRAGMA user_version")
            check_format_version(version, len(MIGRATIONS), path)
            regions, uptime_s = _read_regions(connection, labels, start_s, end_s, step_s)
        incidents = []
        if (path := state_directory / "incidents.db").exists():
            with closing(_open_snapshot(path)) as connection:
                incidents = _read_incidents(connection, start_s, end_s)
        return DeviceSummary(
            time_s=time.time(), uptime_s=uptime_s, regions=regions, incidents=incidents
        )
    except (*READ_ERRORS, ValueError, TypeError, KeyError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"cannot read {path} ({cause}); check the config and the disk") from None


def _open_snapshot(path: Path) -> sqlite3.Connection:
    connection = connect_read_only(path, immutable=not get_wal_path(path).exists())
    connection.execute("BEGIN")
    return connection


def _read_regions(
    connection: sqlite3.Connection,
    labels: Mapping[RegionKey, str],
    start_s: int,
    end_s: int,
    step_s: int,
) -> tuple[list[RegionSummary], float]:
    """Return the regions, and the device's uptime in seconds."""
    series_by_id: dict[int, Series] = {
        row[0]: row[1:] for row in connection.execute("SELECT * FROM series")
    }
    regions = {k: RegionSummary(owner=k[0], zone=k[1], label=label) for k, label in labels.items()}

    def get_region(owner: str, zone: str) -> RegionSummary:
        if (owner, zone) not in regions:
            label = zone or owner.removeprefix(AREA_PREFIX)
            regions[owner, zone] = RegionSummary(owner=owner, zone=zone, label=label)
        return regions[owner, zone]

    def read_steps(series_id: int, span: tuple[int, int, int], step_s: int) -> list[list[int]]:
        parameters = dict(zip(("stored_step", "start", "end"), span, strict=True))
        parameters |= {"step": step_s, "series": series_id}
        return connection.execute(_SELECT_PROFILE, parameters).fetchall()

    uptime_s, scale = 0, get_scale("count")
    peak_rows: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for span in _split_period(start_s, end_s, end_s):
        for series_id, samples, total, peak, time_s in connection.execute(_SELECT_TOTALS, span):
            owner, zone, measure = series = series_by_id[series_id]
            if series == UPTIME_SERIES:
                uptime_s += samples
            elif owner.startswith(LEVEL_PREFIX):
                level_s = get_region(owner.removeprefix(LEVEL_PREFIX), zone).level_s
                level_s[measure] = level_s.get(measure, 0) + samples
            elif measure in _PEAK_MEASURES:
                peak_rows[series_id].append((peak, time_s, span[0]))
                if measure == "count":
                    get_region(owner, zone).known_s += samples
                    get_region(owner, zone).count_total += total / scale
    query = "SELECT min(time) FROM rollups WHERE step = ?"
    oldest_minute_s = connection.execute(query, (MINUTE_S,)).fetchone()[0] or end_s
    profile_spans = _split_period(start_s, end_s, end_s if step_s == HOUR_S else oldest_minute_s)
    for series_id, rows in peak_rows.items():
        owner, zone, measure = series_by_id[series_id]
        peak, time_s, stored_step_s = max(rows)
        minutes = read_steps(series_id, (MINUTE_S, time_s, time_s + stored_step_s), MINUTE_S)
        time_s = next((row[0] for row in minutes if row[3] == peak), time_s)
        region = get_region(owner, zone)
        region.peaks[measure] = peak / get_scale(measure), time_s
        if measure == "count" and not zone:
            region.profile = [
                (time_s, samples, total / scale)
                for span in profile_spans
                for time_s, samples, total, _ in read_steps(series_id, span, step_s)
            ]
    owners = list(dict.fromkeys(owner for owner, _ in regions))
    ordered = sorted(regions.values(), key=lambda r: (owners.index(r.owner), bool(r.zone)))
    # Earlier releases recorded counts, but no uptime.
    return ordered, max([uptime_s, *(region.known_s for region in ordered)])


def _split_period(start_s: int, end_s: int, hours_end_s: int) -> list[tuple[int, int, int]]:
    """Return spans (stored step, start, end): whole UTC hours until `hours_end_s`, else minutes."""
    first_hour_s = min(start_s + -start_s % HOUR_S, end_s)
    hours_end_s = min(hours_end_s + -hours_end_s % HOUR_S, end_s // HOUR_S * HOUR_S)
    hours_end_s = max(hours_end_s, first_hour_s)
    return [
        (MINUTE_S, start_s, first_hour_s),
        (HOUR_S, first_hour_s, hours_end_s),
        (MINUTE_S, hours_end_s, end_s),
    ]


def _read_incidents(
    connection: sqlite3.Connection, start_s: int, end_s: int
) -> list[IncidentSummary]:
    rows = connection.execute(
        "SELECT start_event, start_s, end_s, acknowledgement FROM incidents "
        "WHERE start_s < ? AND (end_s IS NULL OR end_s >= ?)",
        (end_s, start_s),
    )
    incidents = []
    for event_text, incident_start_s, incident_end_s, acknowledgement_text in rows:
        event, acknowledgement = json.loads(event_text), json.loads(acknowledgement_text or "{}")
        owner = AREA_PREFIX + event["area"] if event.get("area") else event.get("camera")
        time_text = acknowledgement.get("time")
        incidents.append(
            IncidentSummary(
                **{key: event[key] for key in ("id", "type", "name", "message")},
                owner=owner or "",
                zone=event.get("zone") or "",
                start_s=incident_start_s,
                end_s=incident_end_s,
                acknowledged_s=time_text and datetime.fromisoformat(time_text).timestamp(),
                acknowledged_by=acknowledgement.get("by") or "",
                note=acknowledgement.get("note") or "",
            )
        )
    return incidents
