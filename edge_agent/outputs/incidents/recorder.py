"""Turn each alert and fault into an incident, and record its curve, heat maps and video."""

import json
import logging
import math
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from edge_agent.analytics.state import CameraState
from edge_agent.outputs.clock import format_iso_time
from edge_agent.outputs.history.database import DAY_S, MAX_EVENTS
from edge_agent.outputs.history.recorder import History
from edge_agent.outputs.incidents.store import IncidentStore, StorageError
from edge_agent.outputs.settings import IncidentSettings
from edge_agent.outputs.status import Json, StatusProvider
from edge_agent.outputs.views import encode_view

BEFORE_S, AFTER_S = 120, 30
"""The curve and the heat maps cover this much before the start and after the end."""
VIDEO_FPS = 5
_MAX_CURVE_S = 6 * 3600
_HEAT_INTERVAL_S, _LATE_HEAT_INTERVAL_S, _LATE_AFTER_S = 5, 60, 600
_HEAT_SIDE, _VIDEO_SIDE = 480, 640
_COMMIT_INTERVAL_S, _RETRY_INTERVAL_S = 30.0, 5.0
_MAX_OPEN_ENDED_COUNT = 200
_MAX_RECENT_ACKNOWLEDGEMENTS = 500
_CONSUMER = "incidents"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Frame:
    time_s: float
    rotate: int
    jpeg: bytes


@dataclass
class _Recording:
    """An incident whose evidence is still being recorded."""

    incident: Json
    sampled_s: float = -math.inf
    peak_frame: tuple[float, CameraState] | None = None
    """Stored at the next commit, since a rising crowd has a new peak every second."""


class IncidentRecorder:
    """Thread-safe. Create it before `History.end_interrupted_events`."""

    def __init__(
        self, path: Path, settings: IncidentSettings, device: StatusProvider, history: History
    ) -> None:
        self.store, self.settings = IncidentStore(path), settings
        self._device, self._history = device, history
        self._events: deque[str] = deque(maxlen=MAX_EVENTS)
        self._statuses: deque[tuple[float, Json]] = deque(maxlen=BEFORE_S + 5)
        self._recordings: dict[str, _Recording] = {}
        self._frames: dict[tuple[str, str], deque[_Frame]] = defaultdict(deque)
        """By kind and camera, the recent frames that are not stored."""
        self._capture_times_s: dict[tuple[str, str], float] = {}
        self._acknowledged: dict[str, bool] = {}
        self._commit_s = self._retry_s = -math.inf
        self._error_message: str | None = None
        self.revision = uuid.uuid4().hex
        """Changes whenever `get_open_incidents` does."""
        self._open_incidents: list[Json] = []
        self._recent_acknowledged_ids: deque[str] = deque(maxlen=_MAX_RECENT_ACKNOWLEDGEMENTS)
        history.add_consumer(_CONSUMER, self._events.append)

    @property
    def problem(self) -> str | None:
        return self._error_message or self.store.damage_notice

    def record_sample(self, status: Json, time_s: float) -> None:
        """Add the device's `status` at the Unix time `time_s`, once a second. Never blocks."""
        self._statuses.append((time_s, status))

    def get_open_incidents(self) -> Json:
        """Return the active or unacknowledged `incidents`, and the newest `acknowledged_ids`.

        It never waits for the disk.
        """
        ids = list(self._recent_acknowledged_ids.copy())
        return {"incidents": self._open_incidents, "acknowledged_ids": ids}

    def find_incident(self, incident_id: str) -> Json | None:
        """Return an incident, even one whose event has only just been raised."""
        self._store_events()
        return self.store.find_incident(incident_id)

    def acknowledge_incident(self, incident: Json, by: str, via: str | None, note: str) -> None:
        """Record that the user `by` has seen `incident`. `via` names who vouches for that user."""
        time_text = format_iso_time(self._device.clock.now())
        acknowledgement = {"by": by, "via": via, "time": time_text, "note": note}
        with self.store.lock:
            ids = self.store.acknowledge_incident(incident, acknowledgement)
            self._acknowledged |= dict.fromkeys(ids, True)
            self._recent_acknowledged_ids += ids or [incident["id"]]
            self._refresh_open_incidents()
            self.revision = uuid.uuid4().hex

    def is_acknowledged(self, incident_id: str) -> bool:
        """Return False also if the file cannot be read, so that the alarm still escalates."""
        if incident_id not in self._acknowledged:
            with suppress(StorageError), self.store.lock:
                incident = self.store.find_incident(incident_id)
                if len(self._acknowledged) > MAX_EVENTS:
                    self._acknowledged = {}
                self._acknowledged[incident_id] = bool(incident and incident["acknowledgement"])
        return self._acknowledged.get(incident_id, False)

    def list_frame_times(self, incident: Json, kind: str) -> list[int]:
        """Return the Unix times in ms of the incident's "heat" or "video" frames."""
        start_s, end_s = self._get_period(incident, kind)
        if kind == "video":
            start_s = max(start_s, self._get_video_cutoff())
        return self.store.list_frame_times(kind, incident.get("camera") or "", start_s, end_s)

    def run_recording_loop(self, stop: threading.Event) -> None:
        while not stop.wait(1 / VIDEO_FPS - time.monotonic() % (1 / VIDEO_FPS)):
            self.record_evidence()

    def record_evidence(self) -> None:
        """Capture the frames that are due, and write everything new. Call it from one thread."""
        self._capture_frames()
        if time.monotonic() < self._retry_s:
            return
        try:
            with self.store.lock:
                self._store_events()
                self._store_evidence()
                if time.monotonic() - self._commit_s >= _COMMIT_INTERVAL_S:
                    self._commit_evidence()
            self._error_message = None
        except StorageError as error:
            if not self._error_message:
                _log.warning("%s", error)
            self._error_message, self._retry_s = str(error), time.monotonic() + _RETRY_INTERVAL_S
            self._commit_s = -math.inf  # Only a successful write ends the problem.

    def close(self) -> None:
        with suppress(StorageError), self.store.lock:
            self._store_events()
            self._store_evidence()
            self._commit_evidence()
        self.store.close()

    def _get_video_cutoff(self) -> float:
        return self._device.clock.now() - self.settings.video_days * DAY_S

    def _get_period(self, incident: Json, kind: str) -> tuple[float, float]:
        start_s, settings = incident["start_s"], self.settings
        if kind == "video":
            return start_s - settings.video_before_s, start_s + settings.video_after_s
        return start_s - BEFORE_S, (incident["end_s"] or math.inf) + AFTER_S

    def _store_events(self) -> None:
        """Each statement is idempotent, since the outbox may repeat an event after a crash."""
        with self.store.lock:
            has_events = bool(self._events)
            while self._events:
                event = json.loads(text := self._events[0])
                if event["type"] != "forecast" and not event.get("incident_on_peer"):
                    self._store_event(event, text)
                self._history.mark_delivered(_CONSUMER, self._events.popleft())
            if has_events:
                self._refresh_open_incidents()

    def _refresh_open_incidents(self) -> None:
        incidents = self.store.list_open_incidents(_MAX_OPEN_ENDED_COUNT)
        if incidents != self._open_incidents:
            self._open_incidents, self.revision = incidents, uuid.uuid4().hex

    def _store_event(self, event: Json, text: str) -> None:
        time_s = datetime.fromisoformat(event["time"]).timestamp()
        if event["state"] == "start":
            measure = event.get("measure")
            is_sampled = measure in ("count", "density") or any(
                measure in _find_region(status, event) for _, status in self._statuses.copy()
            )
            peak = event.get("value") if is_sampled else None
            self.store.run_statement(
                "INSERT OR IGNORE INTO incidents (id, start_s, start_event, curve_measure, peak, "
                "peak_s) VALUES (?, ?, ?, ?, ?, ?)",
                *(event["id"], time_s, text, measure if is_sampled else "count", peak),
                None if peak is None else time_s,
            )
        else:
            statement = "UPDATE incidents SET end_s = ?, end_event = ? WHERE id = ?"
            self.store.run_statement(statement, time_s, text, event["id"])
        if incident := self.store.find_incident(event["id"]):
            self._recordings.setdefault(event["id"], _Recording(incident)).incident = incident
            self._store_evidence()
        self.store.commit()

    def _capture_frames(self) -> None:
        now_s, settings = self._device.clock.now(), self.settings
        for name, camera in self._device.cameras.items():
            if not (state := camera.state).result:
                continue
            captured_s = self._capture_times_s.get(("heat", name), -math.inf)
            if time.monotonic() - captured_s >= _HEAT_INTERVAL_S:
                self._capture_times_s["heat", name] = time.monotonic()
                self._append_frame("heat", name, now_s, state, BEFORE_S // _HEAT_INTERVAL_S + 1)
            is_new = self._capture_times_s.get(("video", name)) != state.result.arrived_s
            if settings.video and is_new and not state.scene.heat_only:
                self._capture_times_s["video", name] = state.result.arrived_s
                frame_count = math.ceil((settings.video_before_s + 1) * VIDEO_FPS)
                self._append_frame("video", name, now_s, state, frame_count)

    def _append_frame(
        self, kind: str, camera: str, time_s: float, state: CameraState, max_count: int
    ) -> None:
        frame = _render_frame(kind, time_s, state)
        with self.store.lock:
            frames = self._frames[kind, camera]
            frames.append(frame)
            if len(frames) > max_count:
                frames.popleft()

    def _store_evidence(self) -> None:
        now_s = self._device.clock.now()
        for incident_id, recording in list(self._recordings.items()):
            incident = recording.incident
            self._store_samples(recording)
            for kind in ("heat", "video"):
                for frame in self._take_frames(incident, kind):
                    self._store_frame(kind, incident["camera"], frame)
            if now_s > max(self._get_period(incident, kind)[1] for kind in ("heat", "video")):
                self._store_peak_frame(recording)
                del self._recordings[incident_id]

    def _take_frames(self, incident: Json, kind: str) -> Iterator[_Frame]:
        start_s, end_s = self._get_period(incident, kind)
        frames = self._frames.get((kind, incident.get("camera") or ""), deque())
        for frame in [frame for frame in frames if start_s <= frame.time_s <= end_s]:
            is_early = frame.time_s < incident["start_s"] + _LATE_AFTER_S
            if is_early or frame.time_s % _LATE_HEAT_INTERVAL_S < _HEAT_INTERVAL_S:
                frames.remove(frame)
                yield frame

    def _store_samples(self, recording: _Recording) -> None:
        incident = recording.incident
        start_s, end_s = self._get_period(incident, "heat")
        for time_s, status in self._statuses.copy():
            if time_s <= recording.sampled_s or not start_s <= time_s <= end_s:
                continue
            region, measure = _find_region(status, incident), incident["curve_measure"]
            value = (measure == "density" and region.get("peak_density")) or region.get(measure)
            if time_s < start_s + _MAX_CURVE_S:
                statement = "INSERT OR IGNORE INTO points VALUES (?, ?, ?)"
                self.store.run_statement(statement, incident["number"], int(time_s), value)
            recording.sampled_s = time_s
            is_active = incident["start_s"] < time_s <= (incident["end_s"] or math.inf)
            is_peak = value is not None and (incident["peak"] is None or value > incident["peak"])
            if is_active and is_peak and incident["type"] != "fault":
                incident["peak"] = value
                statement = "UPDATE incidents SET peak = ?, peak_s = ? WHERE id = ?"
                self.store.run_statement(statement, value, time_s, incident["id"])
                if camera := self._device.cameras.get(incident.get("camera") or ""):
                    recording.peak_frame = time_s, camera.state

    def _store_peak_frame(self, recording: _Recording) -> None:
        if recording.peak_frame:
            frame = _render_frame("heat", *recording.peak_frame)
            self._store_frame("heat", recording.incident["camera"], frame)
            recording.peak_frame = None

    def _store_frame(self, kind: str, camera: str, frame: _Frame) -> None:
        statement = "INSERT OR IGNORE INTO frames VALUES (?, ?, ?, ?, ?)"
        time_ms = round(frame.time_s * 1e3)
        self.store.run_statement(statement, kind, camera, time_ms, frame.rotate, frame.jpeg)

    def _commit_evidence(self) -> None:
        for recording in self._recordings.values():
            self._store_peak_frame(recording)
        # The history ends what a crash interrupted, unless its own file was lost as well.
        self.store.run_statement(
            "UPDATE incidents SET end_s = ?, end_event = ? WHERE end_s IS NULL "
            "AND id NOT IN (SELECT value FROM json_each(?)) "
            "AND json_extract(start_event, '$.relayed') IS NULL",
            self._device.clock.now(),
            json.dumps(self._device.build_envelope() | {"interrupted": True}),
            json.dumps(list(self._recordings)),
        )
        self.store.delete_expired_rows(self._get_video_cutoff(), self.settings.max_megabytes * 1e6)
        self._refresh_open_incidents()
        self._commit_s = time.monotonic()


def _render_frame(kind: str, time_s: float, state: CameraState) -> _Frame:
    view, side = ("heat", _HEAT_SIDE) if kind == "heat" else ("plain", _VIDEO_SIDE)
    return _Frame(time_s, getattr(state.scene, "rotate", 0), encode_view(state, view, side))


def _find_region(status: Json, event: Json) -> Json:
    """Return the part of `status` that `event` concerns: an area, a zone or a whole view."""
    table, key = ("areas", "area") if event.get("area") else ("cameras", "camera")
    region: Json = status.get(table, {}).get(event.get(key), {})
    if zone := event.get("zone"):
        region = region.get("zones", {}).get(zone, {})
    return region
