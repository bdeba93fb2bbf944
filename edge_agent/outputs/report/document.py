"""Render a report as one HTML file, with its styles and plots inline and no script."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from html import escape
from pathlib import Path

from edge_agent.analytics.settings import LEVELS
from edge_agent.outputs.report.summary import AREA_PREFIX, RegionSummary
from edge_agent.outputs.report.tables import (
    LEVEL_COLUMNS,
    SiteReport,
    build_incident_rows,
    build_summary_rows,
    summarize_incidents,
)
from edge_agent.outputs.status import Json

MAX_LISTED_INCIDENTS = 200
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_SEVERITIES = {name: index for index, name in enumerate((LEVELS[0], "fault", *LEVELS[1:]))}
_CELL_PX, _MARGIN_PX = 12, 26
_NO_VALUE = "\N{EN DASH}"
_INCIDENT_HEADINGS = ("Alerts", "Faults", "Not acknowledged", "Median to acknowledge", "Longest")
_Slot = tuple[int, int]
"""A local weekday from 0, and an hour."""


def render_html(report: SiteReport) -> bytes:
    """Return the report as UTF-8 HTML. Every text of a user or a peer is escaped."""
    period, devices = report.period, report.devices
    rows = [row for device in devices for row in build_summary_rows(report, device)]
    incidents = [i for device in devices if device.summary for i in device.summary.incidents]
    title = escape(f"Crowd report: {devices[0].label}, {period.first_day} to {period.last_day}")
    zone_name = period.timezone or f"the local time of {devices[0].label}"
    subtitle = f"From {rows[0]['from']} to {rows[0]['to']}. Times are in {zone_name}."
    warnings = [
        f"MISSING: {device.label}. Its figures and incidents are not in this report: "
        f"{device.missing_reason}."
        for device in devices
        if not device.summary
    ]
    totals = zip(_INCIDENT_HEADINGS, _format_incidents(summarize_incidents(incidents)), strict=True)
    regions = [row for row in rows if row["kind"] != "device"]
    parts = [
        f"<h1>{title}</h1><p>{escape(subtitle)}</p>",
        *(f'<p class="missing">{escape(text)}</p>' for text in warnings),
        *(f'<p class="note">{escape(text)}</p>' for text in report.notes),
        f"<dl>{''.join(f'<div><dt>{name}<dd>{value}</div>' for name, value in totals)}</dl>",
        "<h2>Devices</h2><p>Uptime is the part of the period in which the daemon ran.</p>",
        _render_table(
            ("Device", "Uptime", *_INCIDENT_HEADINGS),
            (_format_device(row) for row in rows if row["kind"] == "device"),
        ),
        "<h2>Minutes at each level</h2><p>Unknown: no level was recorded, as when a camera or its "
        "daemon was down. Not armed: people were counted, but no threshold applied.</p>",
        _render_table(
            ("Area, camera or zone", *(c.replace("_", " ").capitalize() for c in LEVEL_COLUMNS)),
            (
                (_format_name(row), *(_format_minutes(row[f"minutes_{c}"]) for c in LEVEL_COLUMNS))
                for row in regions
            ),
        ),
        "<h2>Peaks</h2><p>Views may overlap, so cameras are not added up; an area is a sum. "
        "Uptime is the part of the period with a known count.</p>",
        _render_table(
            ("Area, camera or zone", "Peak people", "At", "Peak per m²", "Mean people", "Uptime"),
            map(_format_peaks, regions),
        ),
        "<h2>By weekday and hour</h2><p>Darker is more. A dot marks an hour without data.</p>",
        f'<div class="plots">{"".join(_render_plots(report))}</div>',
        _render_incidents(build_incident_rows(report)),
    ]
    style = Path(__file__).with_name("document.css").read_text()
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{style}</style><main>{'\n'.join(parts)}</main></html>"
    ).encode()


def _render_table(headings: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    # A narrow screen stacks each row's cells, and shows `data-label` in place of the headings.
    tags = [f'<td data-label="{heading}">' for heading in headings]
    body = "".join(
        f"<tr>{''.join(tag + escape(cell) for tag, cell in zip(tags, row, strict=True))}\n"
        for row in rows
    )
    head = f"<tr>{''.join(f'<th>{heading}' for heading in headings)}"
    return f'<div class="table {kind}"><table><thead>{head}<tbody>{body}</table></div>'


def _render_incidents(rows: list[Json]) -> str:
    def get_severity(row: Json) -> int:
        return _SEVERITIES.get("fault" if row["type"] == "fault" else row["name"], 0)

    if not rows:
        return "<h2>Incidents</h2><p>None was recorded.</p>"
    listed_rows = sorted(rows, key=get_severity, reverse=True)[:MAX_LISTED_INCIDENTS]
    note = f"<p>The {len(listed_rows)} most severe of {len(rows)}. The incidents CSV has all.</p>"
    cells = (
        (
            row["start"],
            _format_duration(row["end_s"] - row["start_s"]) if row["end"] else "not ended",
            row["device"],
            row["name"],
            row["message"],
            "No"
            if row["acknowledge_s"] is None
            else f"after {_format_duration(row['acknowledge_s'])} by {row['acknowledged_by']}",
            row["note"],
        )
        for row in sorted(listed_rows, key=lambda row: row["start_s"])
    )
    headings = ("Start", "Duration", "Device", "Kind", "Message", "Acknowledged", "Note")
    table = _render_table(headings, cells, "text")
    return f"<h2>Incidents</h2>{note if len(listed_rows) < len(rows) else ''}{table}"


def _render_plots(report: SiteReport) -> Iterable[str]:
    period = report.period

    @cache
    def get_slot(time_s: float) -> _Slot:
        local_time = period.to_local_time(time_s)
        return local_time.weekday(), local_time.hour

    summaries = [(device.name, device.summary) for device in report.devices if device.summary]
    counts = Counter({get_slot(t): 0 for t in range(period.start_s, period.end_s, 1800)})
    counts.update(
        get_slot(incident.start_s)
        for _, summary in summaries
        for incident in summary.incidents
        if incident.start_s >= period.start_s
    )
    yield _render_plot("Whole site: incidents started", counts)
    for name, summary in summaries:
        for region in summary.regions:
            if not region.zone:
                kind = " (area)" if region.owner.startswith(AREA_PREFIX) else ""
                title = f"{name} / {region.label}{kind}: mean people"
                yield _render_plot(title, compute_slot_means(region, get_slot))


def compute_slot_means(
    region: RegionSummary, get_slot: Callable[[float], _Slot]
) -> dict[_Slot, float]:
    """Return the mean count over the known seconds of each slot that has any."""
    sums: dict[_Slot, list[float]] = defaultdict(lambda: [0, 0])
    for time_s, known_s, count_total in region.profile:
        slot_sums = sums[get_slot(time_s)]
        slot_sums[0] += known_s
        slot_sums[1] += count_total
    return {slot: total / known_s for slot, (known_s, total) in sums.items() if known_s}


def _render_plot(title: str, values: Mapping[_Slot, float]) -> str:
    maximum = max(values.values(), default=0)
    shapes = [
        f'<text x="{_MARGIN_PX + hour * _CELL_PX}" y="9">{hour:02}</text>'
        for hour in range(0, 24, 3)
    ]
    for weekday, name in enumerate(_WEEKDAYS):
        y = (weekday + 1) * _CELL_PX
        shapes.append(f'<text y="{y + 9}">{name}</text>')
        for hour in range(24):
            x = _MARGIN_PX + hour * _CELL_PX
            if (value := values.get((weekday, hour))) is None:
                shapes.append(f'<circle cx="{x + 5.5}" cy="{y + 5.5}" r="1"/>')
                continue
            color = f"hsl(212,70%,{94 - 70 * value / (maximum or 1):.0f}%)"
            shapes.append(
                f'<rect x="{x}" y="{y}" width="11" height="11" fill="{color}">'
                f"<title>{name} {hour:02}:00: {round(value, 1):g}</title></rect>"
            )
    scale = f"0 to {round(maximum, 1):g}" if values else "no data"
    return (
        f"<figure><figcaption>{escape(title)}, {scale}</figcaption>"
        f'<svg viewBox="0 0 {_MARGIN_PX + 24 * _CELL_PX} {8 * _CELL_PX}" role="img" '
        f'aria-label="{escape(title)}">{"".join(shapes)}</svg></figure>'
    )


def _format_device(row: Json) -> Sequence[str]:
    if row.get("missing"):
        return row["label"], "MISSING", *[_NO_VALUE] * len(_INCIDENT_HEADINGS)
    return row["label"], f"{row['uptime_percent']:g}%", *_format_incidents(row)


def _format_incidents(row: Json) -> Sequence[str]:
    return (
        *(str(row[key]) for key in ("alerts", "faults", "unacknowledged")),
        *(_format_duration(row[f"acknowledge_{key}_s"]) for key in ("median", "max")),
    )


def _format_peaks(row: Json) -> Sequence[str]:
    def format_value(key: str, digits: int) -> str:
        return _NO_VALUE if row[key] is None else f"{row[key]:.{digits}f}"

    time_text = row["peak_count_time"]
    return (
        _format_name(row),
        format_value("peak_count", 0),
        f"{time_text[:16]} {time_text[19:]}" if time_text else _NO_VALUE,
        format_value("peak_density", 2),
        format_value("mean_count", 1),
        f"{row['uptime_percent']:g}%",
    )


def _format_name(row: Json) -> str:
    if row["kind"] == "zone":
        return f"{row['device']} / {row['id']} / {row['label']}"
    return f"{row['device']} / {row['label']}{' (area)' if row['kind'] == 'area' else ''}"


def _format_minutes(minutes: float) -> str:
    return "<1" if 0 < minutes < 1 else f"{minutes:,.0f}"


def _format_duration(duration_s: float | None) -> str:
    if duration_s is None:
        return _NO_VALUE
    minutes, seconds = divmod(max(round(duration_s), 0), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
