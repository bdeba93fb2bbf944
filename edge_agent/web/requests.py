"""Parse a request's parameters and body. Invalid input raises an error with a 4xx response."""

import json

from aiohttp import web

from edge_agent.analytics.camera import CameraPipeline
from edge_agent.errors import UserError
from edge_agent.outputs.status import Json, StatusProvider

_MAX_DIGITS = 15
"""Every integer of this length is exact as a float."""


def get_camera(request: web.Request, device: StatusProvider) -> CameraPipeline:
    """Return the camera named in the path or in `?camera=`; without a name, the first."""
    name = request.match_info.get("camera") or request.query.get("camera")
    camera = device.cameras.get(name or next(iter(device.cameras), ""))
    if not device.cameras:
        raise web.HTTPNotFound(text="this device has no camera; /api/site lists its peers'")
    if not camera:
        raise web.HTTPNotFound(text=f"no such camera; choose from {', '.join(device.cameras)}")
    return camera


def parse_integer(request: web.Request, name: str, default: int, minimum: int, maximum: int) -> int:
    text = request.query.get(name, str(default))
    if not (text.isdecimal() and len(text) <= _MAX_DIGITS and minimum <= int(text) <= maximum):
        raise UserError(f"{name} must be an integer from {minimum} to {maximum}")
    return int(text)


async def read_json_object(request: web.Request) -> Json:
    # A form on another site cannot send this type, even from a browser that omits Origin.
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="send Content-Type: application/json")
    try:
        body = json.loads(await request.read())
        if isinstance(body, dict):
            _check_value(body, "")
            return body
    except (ValueError, RecursionError):
        pass
    raise UserError("the body is not a JSON object; send one")


def _check_value(value: object, path: str) -> None:
    """Refuse what JSON can express but UTF-8 or arithmetic cannot. `path` names `value`."""
    match value:
        case dict():
            for key, item in value.items():
                _check_value(key, "a key")
                _check_value(item, f"{path}.{key}" if path else key)
        case list():
            for item in value:
                _check_value(item, path)
        case str() if any("\ud800" <= character <= "\udfff" for character in value):
            raise UserError(f"{path} holds a lone surrogate; send valid Unicode")
        case int() | float() if abs(value) >= 10**_MAX_DIGITS:
            raise UserError(f"{path} is too large; send numbers of up to {_MAX_DIGITS} digits")


def build_download(body: bytes, content_type: str, filename: str) -> web.Response:
    """Return a response that a browser saves as `filename`."""
    disposition = f'attachment; filename="{filename}"'
    return web.Response(
        body=body, headers={"Content-Type": content_type, "Content-Disposition": disposition}
    )
