"""Requests to a peer. No error message contains the token, or any text that the peer sent."""

import ssl
from collections.abc import Mapping
from typing import Self

import aiohttp
from pydantic_core import from_json

from edge_agent.errors import UserError
from edge_agent.outputs.site.responses import check_response
from edge_agent.outputs.site.settings import PeerSettings
from edge_agent.outputs.status import Json

MAX_RESPONSE_BYTES = 16 << 20
_TIMEOUT_S = 3.0
_REMEDIES = {
    401: "it refuses the token; set token to one from `edge-agent users add-token` on the peer",
    403: "it forbids this; give the token the role operator",
    429: "it limits the requests or logins from this address; check the token",
}
Query = Mapping[str, str | int]


class PeerError(UserError):
    """`status` is the response's HTTP status, or None if there was no usable response."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class PeerClient:
    """Use it with `async with`. Each request may raise `PeerError`."""

    def __init__(self, name: str, settings: PeerSettings) -> None:
        """Raises `UserError` if the token or `ca_file` cannot be read."""
        self._url, token = settings.url, settings.read_token()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._tls: ssl.SSLContext | bool = True
        if settings.ca_file:
            try:
                self._tls = ssl.create_default_context(cafile=settings.ca_file)
            except OSError as error:
                raise UserError(
                    f"peers.{name}.ca_file: cannot load {settings.ca_file} ({error.strerror}); "
                    "copy the peer's web-certificate.pem there"
                ) from None

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._tls),
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def request_bytes(
        self,
        path: str,
        query: Query | None = None,
        *,
        body: Json | None = None,
        timeout_s: float = _TIMEOUT_S,
    ) -> bytes:
        """Return the response to a GET of `path`, or to a POST if there is a `body`."""
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self._url + path,
                params=query,
                json=body,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(timeout_s),
            ) as response:
                if (status := response.status) != 200:
                    default_message = f"it answers HTTP {status}; check url and its log"
                    raise PeerError(_REMEDIES.get(status, default_message), status)
                content = bytearray()
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > MAX_RESPONSE_BYTES:
                        raise PeerError(f"its response exceeds {MAX_RESPONSE_BYTES} bytes")
                return bytes(content)
        except aiohttp.ClientConnectorCertificateError:
            message = "its certificate is not trusted for this host; set ca_file, and check url"
        except aiohttp.ClientSSLError:
            message = "TLS failed; check the scheme and the port in url"
        except TimeoutError:
            message = f"no answer in {timeout_s:g} s; check it and the network"
        except (aiohttp.ClientError, OSError, ValueError):
            message = "the connection failed; check it, the network and url"
        raise PeerError(message)

    async def request_json(
        self, path: str, query: Query | None = None, *, timeout_s: float = _TIMEOUT_S
    ) -> Json:
        """Return the JSON object at `path`, whose fields are unchecked."""
        content = await self.request_bytes(path, query, timeout_s=timeout_s)
        try:
            if isinstance(response := from_json(content, allow_inf_nan=False), dict):
                return response
        except ValueError:
            pass
        raise PeerError(f"{path} did not return a JSON object; check url")

    async def request_checked_json(self, path: str, query: Query | None = None) -> Json:
        """Return the response of one of the routes that `check_response` knows."""
        response = await self.request_json(path, query)
        try:
            check_response(path, response)
        except UserError as error:
            raise PeerError(str(error)) from None
        return response
