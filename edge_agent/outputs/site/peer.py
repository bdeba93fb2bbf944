"""What is known about one peer, and when that knowledge expires. No I/O."""

import time
from collections.abc import Callable
from datetime import datetime

from edge_agent.outputs.history.database import MAX_EVENTS
from edge_agent.outputs.site.settings import PeerSettings
from edge_agent.outputs.status import SCHEMA_VERSION, Json

STATUS_TTL_S = 3.0
"""An older status gives no figure."""
SILENCE_TIMEOUT_S = 5.0
"""A longer silence is a fault."""
_STATIC_KEYS = ("label", "source", "frame_size", "not_armed", "alerts")


class Peer:
    """One thread calls the `record_` methods. Any thread may read."""

    def __init__(
        self, name: str, settings: PeerSettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.name, self.settings, self.label = name, settings, settings.label or name
        self.last_status: Json | None = None
        self.clock_offset_s = 0.0
        """Add it to a Unix time of the peer to get this device's."""
        self.open_incidents: list[Json] = []
        self.acknowledged_ids: dict[str, None] = {}
        self.sync_error: str | None = None
        """Why the peer's events or incidents cannot be read."""
        self._clock, self._answer_time_s = clock, clock()
        self._error_message: str | None = "connecting"

    @property
    def problem(self) -> str | None:
        """Why the peer's present state is unknown."""
        is_expired = self._clock() - self._answer_time_s > STATUS_TTL_S
        return self._error_message or (
            "no answer; check it and the network" if is_expired else None
        )

    @property
    def is_silent(self) -> bool:
        return self._clock() - self._answer_time_s > SILENCE_TIMEOUT_S

    @property
    def has_incidents(self) -> bool:
        """False for the first release, whose alarms become incidents of this device."""
        return "incident_revision" in (self.last_status or {})

    def record_status(self, status: Json, wall_time_s: float) -> None:
        """Store a checked `status` that arrived at this device's Unix time `wall_time_s`."""
        self.clock_offset_s = wall_time_s - datetime.fromisoformat(status["time"]).timestamp()
        self.last_status, self._answer_time_s, self._error_message = status, self._clock(), None

    def record_error(self, message: str) -> None:
        self._error_message = message

    def record_incidents(self, response: Json) -> None:
        """Store a checked response of `/api/open-incidents`."""
        ids = [*self.acknowledged_ids, *response["acknowledged_ids"]]
        ids += [incident["id"] for incident in response["incidents"] if incident["acknowledgement"]]
        self.acknowledged_ids = dict.fromkeys(ids[-MAX_EVENTS:])
        self.open_incidents = response["incidents"]

    def get_status(self) -> Json:
        """Return the peer's `/api/status`. While it is unreachable, every figure is None.

        Its alerts then stay, since silence is no evidence that they have ended.
        """
        problem, status = self.problem, self.last_status or {}
        if not problem:
            return status
        fault = {"fault": {"kind": "offline", "message": f"{self.label}: {problem}"}}
        return (
            dict.fromkeys(("count", "fps", "frame_age_ms", "time", "clock_ok", "notice"))
            | {key: status.get(key) for key in ("backend", "precision", "release", "model")}
            | {"version": SCHEMA_VERSION, "device": status.get("device", self.name), "health": {}}
            | {
                table: {
                    key: _clear_measurements(r) | fault for key, r in status.get(table, {}).items()
                }
                for table in ("cameras", "areas")
            }
        )


def _clear_measurements(region: Json) -> Json:
    cleared = {key: value if key in _STATIC_KEYS else None for key, value in region.items()}
    if region.get("level") not in (None, "normal"):
        cleared["level"] = region["level"]
    for table in ("zones", "lines"):
        if isinstance(children := region.get(table), dict):
            cleared[table] = {
                k: _clear_measurements(v) for k, v in children.items() if isinstance(v, dict)
            }
    return cleared
