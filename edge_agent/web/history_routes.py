"""Routes for chart data, the CSV export and past events."""

import asyncio
import csv
import io
import math
from collections.abc import Iterator

from aiohttp import web

from edge_agent.errors import UserError
from edge_agent.outputs.clock import format_iso_time
from edge_agent.outputs.history.database import DAY_S, HOUR_S, MINUTE_S, get_scale
from edge_agent.outputs.history.reader import Row, round_up_to_hours
from edge_agent.outputs.history.recorder import MAX_EVENT_CURSOR, RECENT_S, History
from edge_agent.outputs.status import Json, StatusProvider
from edge_agent.web.requests import get_camera, parse_integer

_MAX_SPAN_S = 3660 * DAY_S
_MAX_POINTS = 2000
_MAX_EVENTS_PER_PAGE = 1000
_CHART_POINTS = 300
_CHART_UNITS_S = (RECENT_S, 2), (DAY_S, MINUTE_S), (62 * DAY_S, HOUR_S), (_MAX_SPAN_S, DAY_S)
"""A chart of up to the first span has steps that are multiples of the second."""
_CSV_CHUNK_STEPS = 240
"""Steps read at a time, so that a year's export takes no more memory than a day's."""
_COLUMNS = ("time", "camera", "place", "measure", "value", "max", "seconds_known")


def build_history_routes(device: StatusProvider, history: History) -> web.RouteTableDef:
    routes = web.RouteTableDef()

    def get_series_owner(request: web.Request) -> str:
        """Return the id under which the history stores the requested camera or area."""
        if not (area := request.query.get("area")):
            return get_camera(request, device).id
        if area not in device.get_status().get("areas", {}):
            raise web.HTTPNotFound(text="no such area; take an id from /api/status")
        return f"area:{area}"

    def parse_period(request: web.Request, *, is_chart: bool) -> tuple[int, int, int]:
        """Return `start_s`, `end_s` and `step_s`."""
        span_s = parse_integer(request, "span_s", DAY_S, 1, _MAX_SPAN_S)
        end_s = parse_integer(request, "end_s", int(device.clock.now()) + 1, 0, 2**37)
        csv_step_s = MINUTE_S if span_s <= 7 * DAY_S else HOUR_S
        default_step_s = _choose_chart_step(span_s) if is_chart else csv_step_s
        step_s = parse_integer(request, "step_s", default_step_s, 1, _MAX_SPAN_S)
        if step_s % MINUTE_S and (step_s > MINUTE_S or span_s > RECENT_S):
            raise UserError(
                f"step_s={step_s} must be a multiple of 60, or below 60 with span_s <= {RECENT_S}"
            )
        if is_chart and span_s > _MAX_POINTS * step_s:
            raise UserError(
                f"span_s={span_s} at step_s={step_s} exceeds {_MAX_POINTS} points; "
                "raise step_s, or use the CSV"
            )
        return (end_s - span_s) // step_s * step_s, end_s, step_s

    @routes.get("/api/history")
    async def get_chart(request: web.Request) -> web.Response:
        owner = get_series_owner(request)
        start_s, end_s, step_s = parse_period(request, is_chart=True)
        rows = await asyncio.to_thread(history.list_rows, owner, start_s, end_s, step_s)
        series: dict[tuple[str, str], Json] = {}
        for row in rows:
            _, region_id, measure = row.series
            empty = {"place": region_id, "measure": measure, "points": [], "steps_s": []}
            entry = series.setdefault((region_id, measure), empty)
            entry["points"].append((row.time_s, *_compute_value_and_peak(row)))
            entry["steps_s"].append(row.step_s)
        step_s = min((row.step_s for row in rows), default=step_s)
        return web.json_response(
            {"start_s": start_s, "end_s": end_s, "step_s": step_s, "series": list(series.values())}
        )

    @routes.get("/api/history.csv")
    async def export_csv(request: web.Request) -> web.StreamResponse:
        owner = get_series_owner(request)
        start_s, end_s, step_s = parse_period(request, is_chart=False)

        def encode_chunk(chunk_start_s: int, chunk_end_s: int) -> bytes:
            # Ids start with a letter or a digit, so no cell can be a formula. Labels stay out.
            text = io.StringIO()
            csv.writer(text).writerows(
                (
                    format_iso_time(r.time_s),
                    *r.series,
                    *_compute_value_and_peak(r),
                    r.bucket.samples,
                )
                for r in history.list_rows(owner, chunk_start_s, chunk_end_s, step_s)
            )
            return text.getvalue().encode()

        disposition = f'attachment; filename="{owner.replace(":", "-")}-history.csv"'
        response = web.StreamResponse(
            headers={"Content-Type": "text/csv; charset=utf-8", "Content-Disposition": disposition}
        )
        await response.prepare(request)
        await response.write(f"{','.join(_COLUMNS)}\r\n".encode())
        for chunk in _split_period(start_s, end_s, step_s):
            await response.write(await asyncio.to_thread(encode_chunk, *chunk))
        return response

    @routes.get("/api/events")
    async def list_events(request: web.Request) -> web.Response:
        camera_id = get_camera(request, device).id if request.query.get("camera") else None
        limit = parse_integer(request, "limit", 100, 1, _MAX_EVENTS_PER_PAGE)
        before = parse_integer(request, "before", MAX_EVENT_CURSOR, 0, MAX_EVENT_CURSOR)
        rows = await asyncio.to_thread(history.list_events, camera_id, before, limit + 1)
        return web.json_response(
            {
                "events": [event for _, event in rows[:limit]],
                "next_before": rows[limit - 1][0] if len(rows) > limit else None,
            }
        )

    return routes


def _choose_chart_step(span_s: int) -> int:
    unit_s = next(unit_s for max_span_s, unit_s in _CHART_UNITS_S if span_s <= max_span_s)
    return math.ceil(span_s / (_CHART_POINTS * unit_s)) * unit_s


def _split_period(start_s: int, end_s: int, step_s: int) -> Iterator[tuple[int, int]]:
    """Yield chunks whose boundaries split no bucket, at `step_s` or at its coarser fallback."""
    chunk_s = math.lcm(_CSV_CHUNK_STEPS * step_s, round_up_to_hours(step_s))
    for boundary_s in range(start_s // chunk_s * chunk_s, end_s, chunk_s):
        yield max(boundary_s, start_s), min(boundary_s + chunk_s, end_s)


def _compute_value_and_peak(row: Row) -> tuple[float, float | None]:
    """Return a mean and a maximum for people, and a sum for crossings."""
    if row.series[2] in ("in", "out"):
        return round(row.bucket.total), None
    scale = get_scale(row.series[2])
    return round(row.bucket.total / row.bucket.samples * scale) / scale, row.bucket.peak
