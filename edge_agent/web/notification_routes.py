"""Routes that list and test the receivers of notifications."""

import asyncio
from collections.abc import Sequence

from aiohttp import web

from edge_agent.errors import UserError
from edge_agent.outputs.notifications.receiver import Receiver


def build_notification_routes(receivers: Sequence[Receiver]) -> web.RouteTableDef:
    routes = web.RouteTableDef()

    @routes.get("/api/notifications")
    async def list_receivers(request: web.Request) -> web.Response:
        return web.json_response({"notifications": [r.get_status() for r in receivers]})

    @routes.post("/api/notifications/{name}/test")
    async def send_test(request: web.Request) -> web.Response:
        receiver = next((r for r in receivers if r.name == request.match_info["name"]), None)
        if not receiver:
            raise web.HTTPNotFound(text="no such receiver; add [notifications.NAME] and restart")
        try:
            await asyncio.to_thread(receiver.send_test)
        except UserError as error:
            raise web.HTTPBadGateway(text=str(error)) from None
        return web.json_response(receiver.get_status())

    return routes
