"""The page's files, the status, health and metrics."""

from collections.abc import Callable
from pathlib import Path

from aiohttp import web

from edge_agent.outputs.metrics import Metrics
from edge_agent.outputs.status import StatusProvider

PAGE = Path(__file__).with_name("page")


def build_status_routes(
    device: StatusProvider, can_notify: Callable[[], bool]
) -> web.RouteTableDef:
    """`can_notify` returns False while a receiver of notifications keeps failing."""
    routes, metrics = web.RouteTableDef(), Metrics(device)
    routes.static("/page", PAGE)

    @routes.get("/")
    async def get_page(request: web.Request) -> web.FileResponse:
        is_single = len(device.cameras) == 1 and "peers" not in device.checks
        is_live = is_single or (device.cameras and "camera" in request.query)
        return web.FileResponse(PAGE / ("index.html" if is_live else "overview.html"))

    @routes.get("/live")
    async def get_live_page(request: web.Request) -> web.FileResponse:
        return web.FileResponse(PAGE / ("index.html" if device.cameras else "overview.html"))

    @routes.get("/overview")
    async def get_overview_page(request: web.Request) -> web.FileResponse:
        return web.FileResponse(PAGE / "overview.html")

    @routes.get("/api/status")
    async def get_status(request: web.Request) -> web.Response:
        return web.json_response(device.get_status())

    @routes.get("/healthz")
    async def get_health(request: web.Request) -> web.Response:
        status = device.get_status()
        is_counting = all(camera["count"] is not None for camera in status["cameras"].values())
        has_problem = any(status["health"].get(part) for part in ("overload", "peers"))
        is_healthy = is_counting and not has_problem and can_notify()
        return web.json_response({"ok": is_healthy}, status=200 if is_healthy else 503)

    @routes.get("/metrics")
    async def get_metrics(request: web.Request) -> web.Response:
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=metrics.render_text(), headers={"Content-Type": content_type})

    return routes
