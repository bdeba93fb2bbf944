"""Collect a report from this device and its peers, and the routes that serve it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from aiohttp import web

from edge_agent.errors import UserError
from edge_agent.outputs.history.database import DAY_S, HOUR_S, MINUTE_S
from edge_agent.outputs.history.recorder import History
from edge_agent.outputs.report.document import render_html
from edge_agent.outputs.report.period import MAX_DAYS, QUARTER_HOUR_S, Period, parse_period
from edge_agent.outputs.report.summary import (
    MAX_TIME_S,
    DeviceSummary,
    list_region_labels,
    read_summary,
)
from edge_agent.outputs.report.tables import (
    DeviceReport,
    SiteReport,
    encode_incident_csv,
    encode_summary_csv,
)
from edge_agent.outputs.site.settings import AreaSettings, PeerSettings
from edge_agent.outputs.status import StatusProvider
from edge_agent.web.peer_client import PeerClient, PeerError
from edge_agent.web.requests import build_download, parse_integer

ENCODERS = {
    ".html": render_html,
    ".csv": encode_summary_csv,
    "-incidents.csv": encode_incident_csv,
}
"""By the end of the file's name."""
_SUMMARY_PATH = "/api/report/summary"
_MIN_PEER_TIMEOUT_S, _PEER_TIMEOUT_PER_DAY_S = 10, 0.3
_MAX_CLOCK_ERROR_S = 120
SummaryReader = Callable[[int, int, int], Awaitable[DeviceSummary]]
"""Takes `start_s`, `end_s` and `step_s`."""


async def collect_report(
    name: str, read_local_summary: SummaryReader, peers: Mapping[str, PeerSettings], period: Period
) -> SiteReport:
    """Return the report of device `name` and its `peers`. One that fails is named as missing."""
    start_s, end_s, step_s = period.start_s, period.end_s, period.profile_step_s
    query = {"start_s": start_s, "end_s": end_s, "step_s": step_s}
    timeout_s = round(_MIN_PEER_TIMEOUT_S + _PEER_TIMEOUT_PER_DAY_S * (end_s - start_s) / DAY_S)
    notes = []

    async def request_summary(peer: str) -> DeviceSummary:
        async with PeerClient(peer, peers[peer]) as client:
            body = await client.request_bytes(_SUMMARY_PATH, query, timeout_s=timeout_s)
        try:
            summary = DeviceSummary.model_validate_json(body)
        except ValueError:
            raise PeerError("its report is not readable; run one release on both") from None
        if abs(error_s := summary.time_s - time.time()) > _MAX_CLOCK_ERROR_S:
            notes.append(f"The clock of {peer} differs by {error_s:+.0f} s, as may its times.")
        return summary

    async def build_device(key: str, label: str, summary: Awaitable[DeviceSummary]) -> DeviceReport:
        try:
            return DeviceReport(key, label, await summary)
        except UserError as error:
            is_outdated = isinstance(error, PeerError) and error.status == 404
            reason = "its release has no reports; upgrade it" if is_outdated else str(error)
            return DeviceReport(key, label, None, reason)

    devices = await asyncio.gather(
        build_device(name, name, read_local_summary(start_s, end_s, step_s)),
        *(build_device(key, p.label or key, request_summary(key)) for key, p in peers.items()),
    )
    return SiteReport(period, devices, notes)


def build_report_routes(
    device: StatusProvider,
    history: History,
    state_directory: Path,
    peers: Mapping[str, PeerSettings],
    areas: Mapping[str, AreaSettings],
) -> web.RouteTableDef:
    """Return the routes of the site's report, and of this device's part in a peer's."""
    routes = web.RouteTableDef()
    lock = asyncio.Lock()  # Reports take at most one core from the engine.

    async def read_local_summary(start_s: int, end_s: int, step_s: int) -> DeviceSummary:
        labels = list_region_labels({n: c.state.scene for n, c in device.cameras.items()}, areas)
        async with lock:
            await asyncio.to_thread(history.flush_records)
            return await asyncio.to_thread(
                read_summary, state_directory, labels, start_s, end_s, step_s
            )

    @routes.get(_SUMMARY_PATH)
    async def get_summary(request: web.Request) -> web.Response:
        start_s = parse_integer(request, "start_s", -1, 0, MAX_TIME_S)
        end_s = parse_integer(request, "end_s", -1, start_s + 1, start_s + (MAX_DAYS + 1) * DAY_S)
        step_s = parse_integer(request, "step_s", HOUR_S, QUARTER_HOUR_S, HOUR_S)
        if start_s % MINUTE_S or step_s not in (QUARTER_HOUR_S, HOUR_S):
            raise UserError("start_s must be a multiple of 60, and step_s 900 or 3600")
        summary = await read_local_summary(start_s, end_s, step_s)
        return web.json_response(text=summary.model_dump_json())

    @routes.get(r"/api/report{suffix:\.html|\.csv|-incidents\.csv}")
    async def get_report(request: web.Request) -> web.Response:
        query, suffix = request.query, request.match_info["suffix"]
        period = parse_period(query.get("from"), query.get("to"), query.get("timezone"))
        report = await collect_report(device.name, read_local_summary, peers, period)
        async with lock:
            body = await asyncio.to_thread(ENCODERS[suffix], report)
        content_type = f"text/{suffix.rpartition('.')[2]}; charset=utf-8"
        return build_download(body, content_type, period.file_stem + suffix)

    return routes
