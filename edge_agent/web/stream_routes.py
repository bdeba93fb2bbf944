"""The MJPEG stream and the snapshot."""

import asyncio
import socket
import time

from aiohttp import web

from edge_agent.analytics.camera import CameraPipeline
from edge_agent.errors import UserError
from edge_agent.outputs.settings import WebSettings
from edge_agent.outputs.status import StatusProvider
from edge_agent.outputs.views import VIEWS
from edge_agent.web.feed import Feed
from edge_agent.web.middleware import RECHECK_ACCESS
from edge_agent.web.requests import get_camera, parse_integer

MAX_VIEWERS = 64
_THUMBNAIL_SIDE_PX = 480
_WRITE_TIMEOUT_S = 20.0
_ACCESS_INTERVAL_S = 2.0
_SEND_BUFFER_BYTES = 128 * 1024
"""About a frame. The kernel's default would put a slow viewer seconds behind."""


class StreamRoutes:
    def __init__(self, device: StatusProvider, settings: WebSettings) -> None:
        self._device = device
        self.viewer_count = 0
        self._settings = settings
        self.feeds: dict[tuple[CameraPipeline, str, bool, int], Feed] = {}
        self.routes = [
            web.get("/snapshot.jpg", self._serve_snapshot),
            web.get("/stream.mjpg", self._serve_stream, allow_head=False),
        ]

    def _get_feed(self, request: web.Request, camera: CameraPipeline) -> Feed:
        view = request.query.get("view", "overlay")
        if view not in VIEWS:
            raise UserError(f"no such view; choose from {', '.join(VIEWS)}")
        side_px = self._settings.stream_width
        if parse_integer(request, "thumbnail", 0, 0, 1):
            side_px = min(side_px, _THUMBNAIL_SIDE_PX)
        key = camera, view, bool(parse_integer(request, "caption", 1, 0, 1)), side_px
        if key not in self.feeds:
            cameras = list(self._device.cameras.values())
            self.feeds = {other: feed for other, feed in self.feeds.items() if other[0] in cameras}
            self.feeds[key] = Feed(*key, self._settings.stream_fps)
        return self.feeds[key]

    async def _serve_snapshot(self, request: web.Request) -> web.Response:
        camera = get_camera(request, self._device)
        encoded = await self._get_feed(request, camera).get_current_view()
        if not encoded.state.result and (fault := encoded.state.fault):
            raise web.HTTPServiceUnavailable(text=fault.message)
        return web.Response(body=encoded.jpeg, content_type="image/jpeg")

    async def _serve_stream(self, request: web.Request) -> web.StreamResponse:
        camera = get_camera(request, self._device)
        feed, transport = self._get_feed(request, camera), request.transport
        if self.viewer_count >= MAX_VIEWERS or not transport:
            raise web.HTTPServiceUnavailable(text=f"{MAX_VIEWERS} viewers are watching; close one")
        content_type = "multipart/x-mixed-replace; boundary=frame"
        response = web.StreamResponse(headers={"Content-Type": content_type})
        self.viewer_count += 1
        try:
            connection = transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
            await response.prepare(request)
            await response.write(b"--frame\r\n")
            encoded = await feed.get_current_view()
            check_time_s = time.monotonic()
            while True:
                if time.monotonic() - check_time_s > _ACCESS_INTERVAL_S:
                    await request[RECHECK_ACCESS]()
                    check_time_s = time.monotonic()
                # A browser shows a part only once the boundary after it has come.
                header = b"Content-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(
                    encoded.jpeg
                )
                part = b"".join((header, encoded.jpeg, b"\r\n--frame\r\n"))
                await asyncio.wait_for(response.write(part), _WRITE_TIMEOUT_S)
                # A rotation replaces the camera's pipeline, and a removal ends the stream.
                if not (current_camera := self._device.cameras.get(camera.id)):
                    break
                encoded = await self._get_feed(request, current_camera).wait_for_next_view()
        except (TimeoutError, OSError, web.HTTPException):
            transport.abort()
        finally:
            self.viewer_count -= 1
        return response
