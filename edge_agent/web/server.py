"""The web server, on a thread of its own so that no client can delay a frame."""

import asyncio
import os
import socket
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from aiohttp import web

from edge_agent.errors import UserError
from edge_agent.outputs.settings import WebSettings
from edge_agent.web.audit import AuditLog
from edge_agent.web.authentication import Authenticator
from edge_agent.web.credentials import create_tls_context, load_web_password
from edge_agent.web.middleware import SecurityMiddleware

MAX_BODY_BYTES = 512 * 1024
_MAX_WORKERS = 64
"""Every watched view holds one while it waits for a frame. They start only when needed."""


class WebServer:
    """Add each group of routes before `start`. `SecurityMiddleware` covers all of them."""

    def __init__(self, settings: WebSettings, state_dir: Path) -> None:
        self.url = ""
        self._settings = settings
        self._tls = create_tls_context(settings, state_dir)
        password, origins = load_web_password(settings, state_dir), settings.embed_origins
        self.authenticator = Authenticator(state_dir, password, is_embeddable=bool(origins))
        self.audit_log = AuditLog(state_dir)
        middleware = SecurityMiddleware(self.authenticator, self.audit_log, origins)
        self._app = web.Application(
            middlewares=[middleware.handle_request], client_max_size=MAX_BODY_BYTES
        )
        self._app.on_response_prepare.append(middleware.add_headers)
        self._runner = web.AppRunner(
            self._app, access_log=None, shutdown_timeout=0.05, keepalive_timeout=30
        )
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_MAX_WORKERS, "web-worker"))
        self._tasks: list[Future[None]] = []
        self._thread = threading.Thread(target=self._loop.run_forever, name="web", daemon=True)

    def add_routes(self, routes: Iterable[web.AbstractRouteDef]) -> None:
        self._app.add_routes(routes)

    def start(self) -> None:
        """Listen. Raises `UserError` if the port is unavailable."""
        self._thread.start()
        host, port = self._settings.host, self._settings.port
        try:
            port = asyncio.run_coroutine_threadsafe(self._start_listening(), self._loop).result()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise UserError(
                f"cannot listen on {host}:{port} ({cause}); choose another --port or web.host"
            ) from None
        host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        self.url = f"http{'s' if self._tls else ''}://{f'[{host}]' if ':' in host else host}:{port}"

    def start_task(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """Run `work` on the server's event loop. `close` cancels it."""
        self._tasks.append(asyncio.run_coroutine_threadsafe(work(), self._loop))

    def close(self) -> None:
        """May be called more than once."""
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._stop_listening(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._loop.close()

    async def _start_listening(self) -> int:
        await self._runner.setup()
        host, port = self._settings.host, self._settings.port
        await web.TCPSite(self._runner, host, port, ssl_context=self._tls).start()
        return int(self._runner.addresses[0][1])

    async def _stop_listening(self) -> None:
        await self._runner.cleanup()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
