"""The fields of a peer's responses that this daemon relies on. Other fields pass unchecked.

A field is `NotRequired` if the first release lacks it.
"""

from datetime import datetime
from typing import Annotated, Literal, NotRequired, TypedDict

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from edge_agent.errors import UserError
from edge_agent.outputs.status import Json


def _check_time(text: str) -> str:
    if not 1970 <= datetime.fromisoformat(text).year < 9000:
        raise ValueError("the year is outside 1970 to 8999")
    return text


_Number = Annotated[float, Field(gt=-1e12, lt=1e12)]
_Time = Annotated[str, AfterValidator(_check_time)]


class _Event(TypedDict):
    type: str
    id: str
    name: str
    message: str
    camera: str | None
    zone: str | None
    measure: str | None
    value: _Number | None
    threshold: _Number | None
    area: NotRequired[str | None]
    peer: NotRequired[str | None]


class _StoredEvent(_Event):
    state: Literal["start", "end"]
    time: _Time


class _Incident(_Event):
    start_s: _Number
    end_s: _Number | None
    acknowledgement: dict[str, str | None] | None


class _Region(TypedDict):
    label: str
    count: _Number | None
    density: _Number | None
    peak_density: NotRequired[_Number | None]
    level: Literal["normal", "busy", "warning", "critical"] | None
    not_armed: NotRequired[str | None]


class _Fault(TypedDict):
    kind: str
    message: str


class _Area(_Region):
    fault: _Fault | None
    alerts: list[_Event]
    min_count: _Number
    parts: dict[str, _Number | None]


class _Camera(_Region):
    fault: _Fault | None
    alerts: list[_Event]
    zones: dict[str, _Region]
    lines: dict[str, Json]
    calibration_warning: NotRequired[str | None]


class _Status(TypedDict):
    time: _Time
    count: _Number | None
    backend: str | None
    precision: str | None
    notice: str | None
    health: dict[str, str | None]
    cameras: dict[str, _Camera]
    areas: NotRequired[dict[str, _Area]]
    release: NotRequired[str]
    model: NotRequired[str | None]
    incident_revision: NotRequired[str]


class _Events(TypedDict):
    events: list[_StoredEvent]


class _OpenIncidents(TypedDict):
    incidents: list[_Incident]
    acknowledged_ids: list[str]


_ADAPTERS: dict[str, TypeAdapter[object]] = {
    "/api/status": TypeAdapter(_Status),
    "/api/events": TypeAdapter(_Events),
    "/api/open-incidents": TypeAdapter(_OpenIncidents),
}
EVENT_KEYS = tuple(_Event.__annotations__)


def check_response(path: str, response: object) -> None:
    """Raise `UserError` if `response` lacks the fields of the route `path`."""
    try:
        _ADAPTERS[path].validate_python(response, strict=True)
    except ValidationError:
        raise UserError(f"{path} did not return edge-agent's fields; check url") from None
