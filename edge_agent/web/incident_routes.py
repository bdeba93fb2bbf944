"""Routes that list, acknowledge, replay and export incidents."""

import asyncio

from aiohttp import web
from pydantic import Field

from edge_agent.analytics.settings import Label, SceneSettings
from edge_agent.common.schema import StrictModel, parse_settings
from edge_agent.outputs.incidents.export import encode_archive, encode_incident_table, encode_video
from edge_agent.outputs.incidents.recorder import IncidentRecorder
from edge_agent.outputs.incidents.store import MAX_CURSOR, MAX_INCIDENTS
from edge_agent.outputs.status import Json, StatusProvider
from edge_agent.web.middleware import PRINCIPAL
from edge_agent.web.requests import build_download, parse_integer, read_json_object

_INCIDENT = "/api/incidents/{id}"
_MAX_PAGE_SIZE = 1000


class _Acknowledgement(StrictModel):
    note: str = Field(default="", max_length=2000)
    user: Label | None = None
    """The person on whose behalf a program acknowledges."""


async def read_acknowledgement(request: web.Request) -> tuple[str, str | None, str]:
    """Return who acknowledges, the token that vouches for that user if any, and the note."""
    values = await read_json_object(request) if request.body_exists else {}
    body, principal = parse_settings(_Acknowledgement, values, "not saved"), request[PRINCIPAL]
    if body.user and principal.kind == "user":
        raise web.HTTPForbidden(text="only an API token may acknowledge for another user")
    by, via = (body.user, principal.name) if body.user else (principal.name, None)
    return by, via, body.note


def build_incident_routes(device: StatusProvider, recorder: IncidentRecorder) -> web.RouteTableDef:
    routes, store = web.RouteTableDef(), recorder.store
    export_lock = asyncio.Lock()  # Encoding takes a core from the engine.

    async def query_incidents(request: web.Request, limit: int) -> list[Json]:
        return await asyncio.to_thread(
            store.list_incidents,
            parse_integer(request, "start_s", 0, 0, MAX_CURSOR),
            parse_integer(request, "end_s", MAX_CURSOR, 0, MAX_CURSOR),
            camera=request.query.get("camera") or None,
            only_unacknowledged=bool(parse_integer(request, "unacknowledged", 0, 0, 1)),
            before=parse_integer(request, "before", MAX_CURSOR, 0, MAX_CURSOR),
            limit=limit,
        )

    async def find_incident(request: web.Request) -> Json:
        if incident := await asyncio.to_thread(recorder.find_incident, request.match_info["id"]):
            return incident
        raise web.HTTPNotFound(text="no such incident; take an id from /api/incidents")

    def get_scene(incident: Json) -> SceneSettings | None:
        camera = device.cameras.get(incident.get("camera") or "")
        return camera.state.scene if camera else None

    def add_evidence(incident: Json) -> Json:
        path, scene = f"/api/incidents/{incident['id']}", get_scene(incident)
        video_times_ms = recorder.list_frame_times(incident, "video")
        has_video = video_times_ms and not (scene and scene.heat_only)
        return incident | {
            "curve": store.list_points(incident),
            "heat_maps": [
                {"time_s": time_ms / 1e3, "url": f"{path}/heat/{time_ms}.jpg"}
                for time_ms in recorder.list_frame_times(incident, "heat")
            ],
            "video": {"start_s": video_times_ms[0] / 1e3, "url": f"{path}/video.mp4"}
            if has_video
            else None,
        }

    @routes.get("/api/incidents")
    async def list_incidents(request: web.Request) -> web.Response:
        has_evidence = parse_integer(request, "evidence", 1, 0, 1)
        max_limit = _MAX_PAGE_SIZE // 10 if has_evidence else _MAX_PAGE_SIZE
        limit = parse_integer(request, "limit", 50, 1, max_limit)
        incidents = await query_incidents(request, limit + 1)

        def build_response() -> web.Response:
            return web.json_response(
                {
                    "incidents": [
                        add_evidence(i) if has_evidence else i for i in incidents[:limit]
                    ],
                    "next_before": incidents[-2]["number"] if len(incidents) > limit else None,
                    "unacknowledged_count": store.count_unacknowledged(),
                }
            )

        return await asyncio.to_thread(build_response)

    @routes.get("/api/open-incidents")
    async def list_open_incidents(request: web.Request) -> web.Response:
        return web.json_response(recorder.get_open_incidents())

    @routes.get("/api/incidents.csv")
    async def export_table(request: web.Request) -> web.Response:
        incidents = await query_incidents(request, 2 * MAX_INCIDENTS)
        body = await asyncio.to_thread(encode_incident_table, incidents)
        return build_download(body, "text/csv; charset=utf-8", "incidents.csv")

    @routes.get(_INCIDENT)
    async def get_incident(request: web.Request) -> web.Response:
        incident = await find_incident(request)
        return web.json_response(await asyncio.to_thread(add_evidence, incident))

    @routes.post(_INCIDENT + "/acknowledge")
    async def acknowledge_incident(request: web.Request) -> web.Response:
        by, via, note = await read_acknowledgement(request)
        incident = await find_incident(request)
        await asyncio.to_thread(recorder.acknowledge_incident, incident, by, via, note)
        return web.json_response(await find_incident(request))

    @routes.get(_INCIDENT + r"/heat/{time_ms:[0-9]{1,15}}.jpg")
    async def get_heat_map(request: web.Request) -> web.Response:
        camera, time_ms = (
            (await find_incident(request)).get("camera"),
            request.match_info["time_ms"],
        )
        if stored := await asyncio.to_thread(store.find_frame, "heat", camera or "", int(time_ms)):
            return web.Response(body=stored[0], content_type="image/jpeg")
        raise web.HTTPNotFound(text="no heat map at this time; take a url from heat_maps")

    @routes.get(_INCIDENT + "/video.mp4")
    async def get_video(request: web.Request) -> web.Response:
        incident = await find_incident(request)
        async with export_lock:
            body = await asyncio.to_thread(encode_video, recorder, incident, get_scene(incident))
        if not body:
            raise web.HTTPNotFound(text="no video: it has expired, or incidents.video was off")
        return web.Response(body=body, content_type="video/mp4")

    @routes.get(_INCIDENT + "/export.zip")
    async def export_incident(request: web.Request) -> web.Response:
        incident = await find_incident(request)
        async with export_lock:
            body = await asyncio.to_thread(encode_archive, recorder, incident, get_scene(incident))
        return build_download(body, "application/zip", f"incident-{incident['number']}.zip")

    return routes
