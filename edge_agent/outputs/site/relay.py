"""Copy a peer's own events into this device's outbox, each once. No I/O.

An event that the peer has itself relayed is never copied, so peers may list each other.
"""

from collections.abc import Callable, Iterable
from datetime import datetime
from itertools import takewhile

from edge_agent.outputs.clock import format_iso_time
from edge_agent.outputs.site.peer import Peer
from edge_agent.outputs.site.responses import EVENT_KEYS
from edge_agent.outputs.status import Json, StatusProvider

_ORPHAN_TIMEOUT_S = 10.0
"""A start whose end is lost ends once the peer has shown it as inactive for this long."""


class EventRelay:
    """Use it from one thread."""

    def __init__(
        self,
        peer: Peer,
        device: StatusProvider,
        stored_events: Iterable[Json],
        record_event: Callable[[Json], None],
    ) -> None:
        """`stored_events` is this device's history, oldest first."""
        self._peer, self._device, self._record_event = peer, device, record_event
        self._active_events: dict[str, Json] = {}
        self._inactive_since_s: dict[str, float] = {}
        self._known_keys: set[object] = set()
        """The events of the peer's last page."""
        self._stored_ids: set[str] | None = set()
        """None after the first page."""
        self._cutoff_s = device.clock.now()
        """Of the first page, what began and ended before this Unix time is not relayed."""
        for event in stored_events:
            if event.get("relayed") and event.get("peer") == peer.name:
                self._stored_ids.add(event["id"])
                self._track_event(event)
                self._cutoff_s = datetime.fromisoformat(event["relayed"]).timestamp()

    def is_contiguous(self, events: list[Json]) -> bool:
        """Return True if a page of the peer's `events` overlaps the previous page."""
        return any(_get_key(event) in self._known_keys for event in events)

    def relay_events(self, events: list[Json], now_s: float) -> None:
        """Relay the new ones of the peer's `events`, newest first, at monotonic time `now_s`."""
        new_events = takewhile(lambda event: _get_key(event) not in self._known_keys, events)
        own_events = [event for event in new_events if not event.get("relayed")][::-1]
        if self._stored_ids is not None:
            own_events = self._select_first_events(own_events, self._stored_ids)
        self._known_keys, self._stored_ids = set(map(_get_key, events)), None
        for event in own_events:
            if (event["state"] == "start") != (event["id"] in self._active_events):
                self._emit_event(self._convert_event(event))
        self._end_orphaned_events(now_s)

    def _select_first_events(self, events: list[Json], stored_ids: set[str]) -> list[Json]:
        """Return what is still active, and what has happened since this device last relayed."""
        status = self._peer.last_status or {}
        listed_ids = {event["id"] for event in events}
        ended_ids = {event["id"] for event in events if event["state"] == "end"}
        active_events = {event["id"]: event for event in self._list_active_events()}
        unlisted_events = [
            event | {"state": "start", "time": status["time"]}
            for event in active_events.values()
            if event["id"] not in listed_ids
        ]

        def is_selected(event: Json) -> bool:
            if event["id"] in stored_ids or event["state"] == "end":
                return bool(event["state"] == "end")
            is_active = event["id"] in active_events or self._is_current_fault(event)
            is_recent = self._convert_time(event) >= self._cutoff_s
            return is_recent or (is_active and event["id"] not in ended_ids)

        return list(filter(is_selected, unlisted_events + events))

    def _list_active_events(self) -> list[Json]:
        status = self._peer.last_status or {}
        regions = [*status["cameras"].values(), *status.get("areas", {}).values()]
        incidents = [i for i in self._peer.open_incidents if not (i["end_s"] or i.get("relayed"))]
        return [alert for region in regions for alert in region["alerts"]] + incidents

    def _is_current_fault(self, event: Json) -> bool:
        cameras = (self._peer.last_status or {})["cameras"]
        camera = cameras.get((event["camera"] or "").removeprefix(f"{self._peer.name}:"), {})
        kind = (camera.get("fault") or {}).get("kind")
        return bool(event["type"] == "fault" and kind == event["name"])

    def _end_orphaned_events(self, now_s: float) -> None:
        active_ids = {event["id"] for event in self._list_active_events()}
        self._inactive_since_s = {
            event_id: self._inactive_since_s.get(event_id, now_s)
            for event_id, event in self._active_events.items()
            if event_id not in active_ids and not self._is_current_fault(event)
        }
        for event_id, since_s in self._inactive_since_s.items():
            if now_s - since_s >= _ORPHAN_TIMEOUT_S:
                start, envelope = self._active_events[event_id], self._device.build_envelope()
                message = f"{start['message']} (the peer no longer reports it)"
                end = {"state": "end", "value": None, "interrupted": True, "message": message}
                self._emit_event(start | envelope | end | {"relayed": envelope["time"]})

    def _convert_time(self, event: Json) -> float:
        time_s = datetime.fromisoformat(event["time"]).timestamp() + self._peer.clock_offset_s
        return max(min(time_s, self._device.clock.now()), 0)

    def _convert_event(self, event: Json) -> Json:
        peer, envelope = self._peer, self._device.build_envelope()
        converted = envelope | {key: event[key] for key in EVENT_KEYS if key in event}
        for key in ("camera", "area"):
            if event.get(key):
                converted[key] = f"{peer.name}:{event[key]}"
        if event.get("peer"):
            converted["zone"] = event["peer"]  # Separates the faults of the peer's own peers.
        if event.get("interrupted"):
            converted["interrupted"] = True
        return converted | {
            "state": event["state"],
            "time": format_iso_time(self._convert_time(event)),
            "message": f"{peer.label}: {event['message']}",
            "peer": peer.name,
            "relayed": envelope["time"],
            "incident_on_peer": peer.has_incidents,
        }

    def _emit_event(self, event: Json) -> None:
        if start := self._active_events.get(event["id"]):
            event["incident_on_peer"] = start[
                "incident_on_peer"
            ]  # The peer may have been upgraded.
        self._track_event(event)
        self._record_event(event)

    def _track_event(self, event: Json) -> None:
        if event["state"] == "start":
            self._active_events[event["id"]] = event
        else:
            self._active_events.pop(event["id"], None)


def _get_key(event: Json) -> object:
    return event["id"], event["state"], event["time"]
