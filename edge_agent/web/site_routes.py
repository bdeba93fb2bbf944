"""The overview's data, and the proxy for peers' images and acknowledgements."""

import re
from collections.abc import Mapping
from contextlib import suppress

from aiohttp import web
from pydantic_core import to_json

from edge_agent.outputs.site.monitor import SiteMonitor
from edge_agent.web.incident_routes import read_acknowledgement
from edge_agent.web.peer_client import PeerError
from edge_agent.web.peer_poller import PeerPoller
from edge_agent.web.requests import parse_integer


def build_site_routes(site: SiteMonitor, pollers: Mapping[str, PeerPoller]) -> web.RouteTableDef:
    routes = web.RouteTableDef()

    def get_poller(request: web.Request) -> PeerPoller:
        if poller := pollers.get(request.match_info["peer"]):
            return poller
        raise web.HTTPNotFound(text="no such peer; take a name from /api/site")

    @routes.get("/api/site")
    async def get_site(request: web.Request) -> web.Response:
        body = to_json(site.build_overview(), inf_nan_mode="null")
        return web.Response(body=body, content_type="application/json")

    @routes.get("/api/peers/{peer}/snapshot.jpg")
    async def get_snapshot(request: web.Request) -> web.Response:
        query: dict[str, str | int] = {
            "camera": request.query.get("camera", ""),
            "caption": parse_integer(request, "caption", 1, 0, 1),
            "thumbnail": parse_integer(request, "thumbnail", 0, 0, 1),
        }
        try:
            jpeg = await get_poller(request).client.request_bytes("/snapshot.jpg", query)
        except PeerError as error:
            raise web.HTTPBadGateway(text=f"no image from the peer: {error}") from None
        return web.Response(body=jpeg, content_type="image/jpeg")

    @routes.post("/api/peers/{peer}/incidents/{id}/acknowledge")
    async def acknowledge_incident(request: web.Request) -> web.Response:
        poller, incident_id = get_poller(request), request.match_info["id"]
        if not re.fullmatch(r"[\w-]{1,64}", incident_id, re.ASCII):
            raise web.HTTPNotFound(text="no such incident; take an id from /api/site")
        user, _, note = await read_acknowledgement(request)
        try:
            await poller.client.request_bytes(
                f"/api/incidents/{incident_id}/acknowledge", body={"user": user, "note": note}
            )
        except PeerError as error:
            if error.status == 404:
                raise web.HTTPNotFound(text="the peer has no such incident") from None
            raise web.HTTPBadGateway(text=f"the peer did not confirm it: {error}") from None
        with suppress(PeerError):  # The poller reports this failure.
            await poller.refresh_incidents()
        return web.json_response({"id": incident_id})

    return routes
