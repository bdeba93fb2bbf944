"""Middleware for every request: rate limit, origin check, login, role, audit, errors as JSON."""

import asyncio
import re
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import quote, urlsplit

from aiohttp import web

from edge_agent.common.schema import SettingsError
from edge_agent.errors import UserError
from edge_agent.outputs.incidents.store import StorageError
from edge_agent.outputs.settings import is_loopback
from edge_agent.web.accounts import ROLES, Principal, Role
from edge_agent.web.audit import AuditLog
from edge_agent.web.authentication import MAX_ADDRESSES, Authenticator
from edge_agent.web.requests import read_json_object

PRINCIPAL = web.RequestKey("principal", Principal)
RECHECK_ACCESS: web.RequestKey[Callable[[], Awaitable[None]]] = web.RequestKey("recheck_access")
"""A long response calls this now and then. It raises `HTTPError` once access is revoked."""
MAX_REQUESTS_PER_SECOND = 500
"""From one address, after a burst of `_BURST_S` seconds' worth."""
_BURST_S = 10.0
_READ_METHODS = ("GET", "HEAD")
_ROLE_EXCEPTIONS: dict[str, Role | None] = {
    "GET /page": None,
    "POST /api/session": None,
    "DELETE /api/session": "viewer",
    "PUT /api/session/password": "viewer",
    "POST /api/incidents/{id}/acknowledge": "operator",
    "POST /api/peers/{peer}/incidents/{id}/acknowledge": "operator",
    "POST /api/cameras/{camera}/samples": "operator",
    "PUT /api/cameras/{camera}/samples/{name}": "operator",
    "GET /api/users": "admin",
    "GET /api/audit": "admin",
    "GET /api/audit.csv": "admin",
}
"""By method and route; None needs no login. Other reads need a viewer, other changes an admin."""
_UNAUDITED_BODIES = re.compile(r"/api/session|/api/cameras/[^/]+/samples")
"""A name field may hold a mistyped password, and labels must expire with their frames."""
_HEADERS = {
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class SecurityMiddleware:
    def __init__(
        self, authenticator: Authenticator, audit_log: AuditLog, embed_origins: Sequence[str]
    ) -> None:
        self._authenticator, self._audit_log = authenticator, audit_log
        self._accounts, self._embed_origins = authenticator.accounts, embed_origins
        self._rate_deadlines_s: OrderedDict[str | None, float] = OrderedDict()

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        ancestors = " ".join(self._embed_origins) or "'none'"
        response.headers.update(_HEADERS)
        response.headers["Content-Security-Policy"] = (
            "default-src 'self'; img-src 'self' blob: data:; media-src 'self' blob:; "
            f"base-uri 'none'; form-action 'self'; frame-ancestors {ancestors}"
        )
        response.headers["Cross-Origin-Resource-Policy"] = (
            "cross-origin" if self._is_embedded(request) else "same-origin"
        )

    @web.middleware
    async def handle_request(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        status = 500
        try:
            response = await self._call_handler(request, handler)
            status = response.status
            return response
        finally:
            is_failed_login = request.path == "/api/session" and status == 401
            if request.method not in _READ_METHODS and (PRINCIPAL in request or is_failed_login):
                await self._audit_request(request, status)

    async def _call_handler(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        try:
            self._check_rate(request)
            self._check_origin(request)
            await self._check_access(request)
            recheck_access: Callable[[], Awaitable[None]] = partial(self._check_access, request)
            request[RECHECK_ACCESS] = recheck_access
            return await handler(request)
        except SettingsError as error:
            problems = [{"keys": keys, "message": text} for keys, text in error.problems]
            return web.json_response({"error": str(error), "problems": problems}, status=400)
        except UserError as error:
            status = 507 if isinstance(error, StorageError) else 400
            return web.json_response({"error": str(error)}, status=status)
        except web.HTTPError as error:
            forwarded_names = ("WWW-Authenticate", "Retry-After", "Allow")
            headers = {
                name: error.headers[name] for name in forwarded_names if name in error.headers
            }
            return web.json_response({"error": error.text}, status=error.status, headers=headers)

    async def _audit_request(self, request: web.Request, status: int) -> None:
        principal, body = request.get(PRINCIPAL), None
        if status < 400 and not _UNAUDITED_BODIES.match(request.path):
            with suppress(UserError, web.HTTPError, OSError):
                body = await read_json_object(request)
        await asyncio.to_thread(
            self._audit_log.record_entry,
            principal.name if principal else None,
            *(request.remote, f"{request.method} {request.path}", status, body),
        )

    def _check_rate(self, request: web.Request) -> None:
        now_s = time.monotonic()
        until_s = max(self._rate_deadlines_s.get(request.remote, now_s), now_s)
        if until_s - now_s >= _BURST_S:
            raise web.HTTPTooManyRequests(
                text=f"over {MAX_REQUESTS_PER_SECOND} requests a second; lower the request rate",
                headers={"Retry-After": "1"},
            )
        self._rate_deadlines_s[request.remote] = until_s + 1 / MAX_REQUESTS_PER_SECOND
        if len(self._rate_deadlines_s) > MAX_ADDRESSES:
            self._rate_deadlines_s.popitem(last=False)

    def _check_origin(self, request: web.Request) -> None:
        try:
            host = urlsplit(f"//{request.host}").hostname or ""
        except ValueError:
            host = ""
        # Another site can point its own name at 127.0.0.1, and would then be the same origin.
        if not is_loopback(host) and not self._accounts.requires_login:
            raise web.HTTPForbidden(text="use localhost, or set web.password to allow other names")
        origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site")
        if site:
            is_cross_origin = site not in ("same-origin", "none")
        else:
            is_cross_origin = origin is not None and origin.partition("://")[2] != request.host
        # The browser itself checks a frame's ancestors against the policy.
        destinations = ("document", "iframe") if self._embed_origins else ("document",)
        is_navigation = (
            request.method == "GET" and request.headers.get("Sec-Fetch-Dest") in destinations
        )
        if is_cross_origin and not is_navigation and not self._is_embedded(request):
            raise web.HTTPForbidden(text="other web sites may not use this device; open its page")

    def _is_embedded(self, request: web.Request) -> bool:
        """Return True for a read by a page of `embed_origins`, such as an <img> of the stream."""
        referrer = request.headers.get("Referer", "")
        return request.method == "GET" and any(
            referrer.startswith(f"{origin}/") for origin in self._embed_origins
        )

    async def _check_access(self, request: web.Request) -> None:
        method = "GET" if request.method in _READ_METHODS else request.method
        resource = request.match_info.route.resource
        route = f"{method} {resource.canonical if resource else ''}"
        role = _ROLE_EXCEPTIONS.get(route, "viewer" if method == "GET" else "admin")
        if not role or (method, request.path) == ("GET", "/healthz"):
            return
        if not (principal := await self._authenticator.identify_request(request)):
            raise self._build_login_response(request)
        request[PRINCIPAL] = principal
        if ROLES.index(principal.role) < ROLES.index(role):
            raise web.HTTPForbidden(
                text=f"this needs the role {role}, and {principal.name} has {principal.role}"
            )

    def _build_login_response(self, request: web.Request) -> web.HTTPException:
        """Programs get a Basic challenge. So do browsers, until the first user exists."""
        has_users, destination = self._accounts.has_users, request.headers.get("Sec-Fetch-Dest")
        if (
            has_users
            and request.method == "GET"
            and "text/html" in request.headers.get("Accept", "")
        ):
            # Relative, so that it holds behind a reverse proxy with a path prefix.
            root = "../" * (request.path.count("/") - 1)
            return web.HTTPSeeOther(f"{root}page/login.html?next={quote(request.raw_path[1:])}")
        # A challenge would open the browser's dialog over the page, which shows its own form.
        is_from_page = destination == "empty" or (has_users and destination)
        challenge = {"WWW-Authenticate": 'Basic realm="edge-agent", charset="UTF-8"'}
        return web.HTTPUnauthorized(
            text="log in as a user, or send an API token or the page's password",
            headers={} if is_from_page else challenge,
        )
