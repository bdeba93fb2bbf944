"""The site as this device sees it: its peers, its areas and one list of alarms."""

import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import asdict, replace

from edge_agent.analytics.events import Event
from edge_agent.analytics.fault_events import FaultEventTracker
from edge_agent.capture.frame import Fault
from edge_agent.outputs.history.recorder import History
from edge_agent.outputs.incidents.recorder import IncidentRecorder
from edge_agent.outputs.site.alarms import DeviceAlarms, sort_alarms
from edge_agent.outputs.site.areas import Area, serialize_area_event
from edge_agent.outputs.site.peer import Peer
from edge_agent.outputs.site.relay import EventRelay
from edge_agent.outputs.site.settings import AreaSettings, PeerSettings
from edge_agent.outputs.status import Json, StatusProvider

_UPDATE_INTERVAL_S = 0.25
_MAX_CLOCK_OFFSET_S = 10.0
_FIRST_RELEASE_NOTICE = "Its release does not report unarmed zones or overload; upgrade it."
_log = logging.getLogger(__name__)


class SiteMonitor:
    """Any thread may read. The web server's pollers feed `peers` and `relays`."""

    def __init__(
        self,
        peers: Mapping[str, PeerSettings],
        areas: Mapping[str, AreaSettings],
        device: StatusProvider,
        history: History,
        incidents: IncidentRecorder,
    ) -> None:
        self.device, self._history, self._incidents = device, history, incidents
        self.peers = {name: Peer(name, settings) for name, settings in peers.items()}
        stored_events = [event for _, event in reversed(history.list_events())] if peers else []
        self.relays = {
            name: EventRelay(peer, device, stored_events, history.record_event)
            for name, peer in self.peers.items()
        }
        self._silence_trackers = {name: FaultEventTracker(name) for name in peers}
        self._areas = {name: Area(name, settings) for name, settings in areas.items()}

    @property
    def problem(self) -> str | None:
        """The problems of all peers as one line."""
        problems = ((p.name, p.problem or p.sync_error) for p in self.peers.values())
        return "; ".join(f"{name}: {text}" for name, text in problems if text) or None

    def get_status_fields(self) -> Json:
        """Return what the site adds to this device's status."""
        areas = {name: area.status for name, area in self._areas.items()}
        return {"areas": areas, "incident_revision": self._incidents.revision}

    def is_acknowledged(self, event_id: str) -> bool:
        """Return True if the event's incident is acknowledged, here or on a peer."""
        is_on_peer = any(event_id in peer.acknowledged_ids for peer in self.peers.values())
        return is_on_peer or self._incidents.is_acknowledged(event_id)

    def run_update_loop(self, stop: threading.Event) -> None:
        """Evaluate the areas and the peers' silence until `stop`, and then end their events."""
        if not (self.peers or self._areas):
            return
        while not stop.wait(_UPDATE_INTERVAL_S):
            self._update_peers(time.monotonic())
            self._update_areas(time.monotonic())
        for name, tracker in self._silence_trackers.items():
            self._emit_peer_events(tracker.close(self.peers[name].label))
        for area in self._areas.values():
            for event in area.close():
                self._emit_event(serialize_area_event(event))

    def build_overview(self) -> Json:
        """Return the body of `GET /api/site`."""
        status, incidents = self.device.get_status(), self._incidents.get_open_incidents()
        own_incidents = [i for i in incidents["incidents"] if i.get("peer") not in self.peers]
        acknowledged_ids = set(incidents["acknowledged_ids"])
        own_alarms = DeviceAlarms(self.device.name, "", status, own_incidents, acknowledged_ids)
        alarms = own_alarms.list_alarms()
        for peer in self.peers.values():
            peer_incidents = [i for i in incidents["incidents"] if i.get("peer") == peer.name]
            source = replace(own_alarms, label=peer.label, status={}, incidents=peer_incidents)
            alarms += _list_peer_alarms(peer, source)
        devices = {self.device.name: status} if status["cameras"] else {}
        return self.device.build_envelope() | {
            "devices": devices | {name: peer.get_status() for name, peer in self.peers.items()},
            "peers": {
                name: {
                    "label": peer.label,
                    "url": peer.settings.url,
                    "problem": peer.problem,
                    "clock_offset_s": round(peer.clock_offset_s, 1),
                    "has_incidents": peer.has_incidents,
                }
                for name, peer in self.peers.items()
            },
            "areas": status["areas"],
            "alarms": sort_alarms(alarms),
        }

    def _update_peers(self, now_s: float) -> None:
        for name, peer in self.peers.items():
            fault = Fault("offline", f"silent ({peer.problem})") if peer.is_silent else None
            self._emit_peer_events(self._silence_trackers[name].update(fault, peer.label, now_s))

    def _update_areas(self, now_s: float) -> None:
        if not self._areas:
            return
        devices = {None: self.device.get_status()["cameras"]} | {
            name: peer.get_status()["cameras"] if peer.last_status else None
            for name, peer in self.peers.items()
        }
        for area in self._areas.values():
            for event in area.update(devices, now_s):
                self._emit_event(serialize_area_event(event))

    def _emit_peer_events(self, events: list[Event]) -> None:
        for event in events:
            self._emit_event(asdict(event) | {"peer": event.camera, "camera": None})

    def _emit_event(self, event: Json) -> None:
        level = logging.WARNING if event["state"] == "start" else logging.INFO
        _log.log(level, "%s", event["message"])
        self._history.record_event(self.device.build_envelope() | event)


def _list_peer_alarms(peer: Peer, local: DeviceAlarms) -> list[Json]:
    """Return a peer's rows. `local` has the incidents that this device holds about it."""
    problem, status = peer.problem, peer.last_status or {}
    silences = [incident for incident in local.incidents if not incident.get("relayed")]
    alarms = replace(local, incidents=silences).list_alarms()
    adopted_incidents = [
        incident
        | {"camera": (incident["camera"] or "").removeprefix(f"{peer.name}:")}
        | {"message": incident["message"].removeprefix(f"{peer.label}: ")}
        for incident in local.incidents
        if incident.get("relayed")
    ]
    remote = replace(
        local, name=peer.name, status=status, incidents=adopted_incidents, is_stale=bool(problem)
    )
    if peer.has_incidents:
        # Incidents from before the peer's upgrade are still acknowledged here.
        alarms += replace(local, incidents=adopted_incidents).list_alarms()
        remote = replace(
            remote,
            incidents=[i for i in peer.open_incidents if not i.get("relayed")],
            acknowledged_ids=peer.acknowledged_ids,
            clock_offset_s=peer.clock_offset_s,
        )
    notes = {}
    if problem and all(incident["end_s"] for incident in silences):
        notes["link"] = "fault" if peer.is_silent else "unknown", problem
    if not problem and peer.sync_error:
        notes["sync"] = "fault", f"Its alarms are not being relayed: {peer.sync_error}"
    if not problem and not peer.has_incidents:
        notes["release"] = "notice", _FIRST_RELEASE_NOTICE
    if not problem and abs(peer.clock_offset_s) > _MAX_CLOCK_OFFSET_S:
        offset = (
            f"{abs(peer.clock_offset_s):.0f} s {'behind' if peer.clock_offset_s > 0 else 'ahead'}"
        )
        notes["clock"] = "notice", f"Its clock is {offset}; give both devices one time server."
    alarms += [
        remote.build_alarm(severity, key, {}, text) | {"stale": False}
        for key, (severity, text) in notes.items()
    ]
    return alarms + remote.list_alarms()
