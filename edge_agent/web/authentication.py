"""Identify a request by its Authorization header or its session cookie, and limit guessing."""

import asyncio
import base64
import hashlib
import time
from collections import OrderedDict
from pathlib import Path

from aiohttp import web

from edge_agent.web.accounts import LOCAL_PRINCIPAL, PASSWORD_PRINCIPAL, Accounts, Principal

MAX_FAILED_LOGINS = 10
MAX_ADDRESSES = 4096
_LOCKOUT_S = 60.0
_PERSISTENT_COOKIE_S = 400 * 86_400
"""The longest lifetime that browsers accept. `GET /api/session` renews it."""


class Authenticator:
    """Use it from the event loop."""

    def __init__(self, state_dir: Path, password: str | None, *, is_embeddable: bool) -> None:
        self.accounts, self._is_embeddable = Accounts(state_dir, password), is_embeddable
        # Browsers share cookies between the ports of a host.
        self._cookie_name = f"edge_agent_{hashlib.sha256(bytes(state_dir)).hexdigest()[:8]}"
        self._failures: OrderedDict[str | None, tuple[set[int], float]] = OrderedDict()

    async def identify_request(self, request: web.Request) -> Principal | None:
        """Return None if a login is required and the request has no valid one."""
        session_id = self.get_session_id(request)
        if session_id and (principal := self.accounts.find_session(session_id)):
            if self.accounts.is_refresh_due(session_id):
                await asyncio.to_thread(self.accounts.refresh_session, session_id)
            return principal
        header = request.headers.get("Authorization")
        name, secret = _parse_authorization(header or "")
        if not self.accounts.requires_login:
            return self.accounts.find_token(secret) or LOCAL_PRINCIPAL
        return await self.verify_login(request, name, secret) if header else None

    async def verify_login(self, request: web.Request, name: str, secret: str) -> Principal | None:
        """Return whom a token, the password of `[web]` or a user's password identifies.

        Raises `HTTPTooManyRequests` after `MAX_FAILED_LOGINS` different wrong ones. A client that
        repeats an outdated password thus never locks its address out.
        """
        if principal := self.accounts.find_token(secret):
            return principal
        now_s, attempt = time.monotonic(), hash((name, secret))
        attempts, until_s = self._failures.get(request.remote, (set(), 0.0))
        attempts = attempts if now_s < until_s else set()
        if len(attempts) >= MAX_FAILED_LOGINS:
            raise web.HTTPTooManyRequests(
                text="too many wrong passwords; wait a minute", headers={"Retry-After": "60"}
            )
        # It counts before the hash is computed, or parallel requests would exceed the limit.
        is_new = attempt not in attempts
        attempts.add(attempt)
        self._failures[request.remote] = attempts, max(until_s, now_s + 1)
        if name and self.accounts.has_users:
            principal = await asyncio.to_thread(self.accounts.verify_user, name, secret)
        if not principal and self.accounts.is_shared_password(secret):
            principal = PASSWORD_PRINCIPAL
        if principal:
            attempts.discard(attempt)
        elif is_new:
            self._failures[request.remote] = attempts, time.monotonic() + _LOCKOUT_S
        if len(self._failures) > MAX_ADDRESSES:
            self._failures.popitem(last=False)
        return principal

    def get_session_id(self, request: web.Request) -> str:
        return request.cookies.get(self._cookie_name, "")

    def build_cookie_header(self, request: web.Request, session_id: str) -> dict[str, str]:
        """Return the header that stores `session_id`, or, if it is empty, deletes the cookie."""
        cookie = f"{self._cookie_name}={session_id}; Path=/; HttpOnly"
        if not session_id or self.accounts.is_persistent_session(session_id):
            cookie += f"; Max-Age={_PERSISTENT_COOKIE_S if session_id else 0}"
        # The Origin also reveals TLS that a reverse proxy terminates.
        is_secure = request.secure or any(
            request.headers.get(name, "").startswith("https:") for name in ("Origin", "Referer")
        )
        is_cross_site = is_secure and self._is_embeddable
        cookie += "; SameSite=None; Partitioned" if is_cross_site else "; SameSite=Lax"
        return {"Set-Cookie": cookie + ("; Secure" if is_secure else "")}


def _parse_authorization(header: str) -> tuple[str, str]:
    """Return the user name, which is empty for a bearer token, and the secret."""
    scheme, _, value = header.partition(" ")
    if scheme.lower() == "bearer":
        return "", value
    try:
        name, _, secret = base64.b64decode(value).decode().partition(":")
    except ValueError:
        return "", ""
    return name, secret
