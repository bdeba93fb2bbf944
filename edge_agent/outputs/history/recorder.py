"""Record events at once, and samples in batches, which limits wear on an SD card."""

import json
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from edge_agent.errors import UserError
from edge_agent.outputs.history.database import (
    DAY_S,
    HOUR_S,
    LEVEL_PREFIX,
    MAX_EVENTS,
    MINUTE_S,
    UPTIME_SERIES,
    Bucket,
    Delivery,
    HistoryDatabase,
    Series,
)
from edge_agent.outputs.history.reader import Row, Sample, Snapshot
from edge_agent.outputs.history.recovery import is_damage
from edge_agent.outputs.history.store import STORAGE_ERRORS, HistoryStore
from edge_agent.outputs.settings import HistorySettings
from edge_agent.outputs.status import Json

SAMPLE_INTERVAL_S = 1.0
RECENT_S = 900
"""The period that is served from single samples, which are kept in memory only."""
MAX_EVENT_CURSOR = 10**14
_FLUSH_INTERVAL_S = 120.0
_ALERT_FLUSH_INTERVAL_S = 10.0
"""While a warning or critical alert is active."""
_RETRY_INTERVAL_S = 5.0
_POLL_INTERVAL_S = 0.1
_MAX_UNWRITTEN_BUCKETS = 50_000
_MAX_NULL_LINE_SAMPLES = 10


class History:
    """Thread-safe. Recording never waits for the disk or for a query."""

    def __init__(
        self,
        path: Path,
        settings: HistorySettings,
        clock: Callable[[], float] = time.monotonic,
        open_database: Callable[[Path], HistoryDatabase] = HistoryDatabase,
    ) -> None:
        """Raises `UserError` if `path` is from a newer release."""
        self._settings, self._clock = settings, clock
        self._store = HistoryStore(path, clock, open_database)
        self._store_lock = threading.Lock()
        """Held while records move from memory to the file. Acquire it before `_memory_lock`."""
        self._memory_lock = threading.Lock()
        self._wake = threading.Event()
        # The margin keeps the oldest minute of the recent period whole.
        self._recent_samples: deque[Sample] = deque(maxlen=RECENT_S + 2 * MINUTE_S)
        self._minutes: dict[tuple[int, Series], Bucket] = defaultdict(Bucket)
        self._events: deque[str] = deque(maxlen=MAX_EVENTS)
        self._queued: deque[Delivery] = deque(maxlen=MAX_EVENTS)
        self._delivered: deque[Delivery] = deque(maxlen=MAX_EVENTS)
        self._consumers: dict[str, Callable[[str], None]] = {}
        self._line_totals: dict[Series, tuple[int, int]] = {}
        """The last recorded total, and the number of null samples since."""
        self._has_alert_samples = False
        self._read_damage: tuple[HistoryDatabase, Exception] | None = None
        self._flush_time_s = self._attempt_time_s = clock()
        self._prune_time_s = -math.inf
        self._interrupted_events: list[Json] = []
        self._undelivered: list[Delivery] = []
        self._store.run_operation(self._load_previous_run)

    @property
    def problem(self) -> str | None:
        return self._store.problem

    def add_consumer(self, name: str, send_event: Callable[[str], None]) -> None:
        """Pass each event, as JSON, to `send_event`, which must not block.

        An event is passed again after every restart until `mark_delivered` is called for it.
        """
        self._consumers[name] = send_event
        for consumer, text in self._undelivered:
            if consumer == name:
                send_event(text)

    def mark_delivered(self, consumer: str, event_text: str) -> None:
        with self._memory_lock:
            self._delivered.append((consumer, event_text))

    def end_interrupted_events(self, envelope: Json, peers: Container[str] = ()) -> list[Json]:
        """Record and return an end, stamped with `envelope`, for each start that a crash left.

        Events relayed from `peers` stay active, since they end on the peer.
        """
        reason = "no longer watched, because the daemon stopped unexpectedly"
        ends = [
            start
            | envelope
            | {"state": "end", "value": None, "interrupted": True}
            | {"message": f"{start.get('message')} ({reason})"}
            for start in reversed(self._interrupted_events)
            if not (start.get("relayed") and start.get("peer") in peers)
        ]
        self._interrupted_events, self._undelivered = [], []
        for event in ends:
            self.record_event(event)
        return ends

    def record_event(self, event: Json) -> None:
        text = json.dumps(event)
        with self._memory_lock:
            self._events.append(text)
            for name, send_event in self._consumers.items():
                self._queued.append((name, text))
                send_event(text)
        self._wake.set()

    def record_sample(self, status: Json, time_s: float) -> None:
        """Add the known values of `status` at the Unix time `time_s`. Call it from one thread."""
        areas = {f"area:{name}": area for name, area in status.get("areas", {}).items()}
        cameras = status["cameras"] | areas
        values = {name: dict(self._extract_values(name, c)) for name, c in cameras.items()}
        values[LEVEL_PREFIX] = dict.fromkeys(_list_level_series(cameras), 1)
        if "device" in status:
            values[UPTIME_SERIES[0]] = {UPTIME_SERIES: 1}
        minute_s = int(time_s) // MINUTE_S * MINUTE_S
        with self._memory_lock:
            self._recent_samples.append((int(time_s), values))
            for camera_values in values.values():
                for series, value in camera_values.items():
                    self._minutes[minute_s, series].merge_bucket(Bucket(1, value, value))
            excess_count = max(len(self._minutes) - _MAX_UNWRITTEN_BUCKETS, 0)
            for key in list(islice(self._minutes, excess_count)):
                del self._minutes[key]
            self._has_alert_samples |= any(
                alert["type"] == "alert" and alert["name"] != "busy"
                for camera in cameras.values()
                for alert in camera["alerts"]
            )

    def list_rows(self, camera: str, start_s: int, end_s: int, step_s: int) -> list[Row]:
        return self._run_query(lambda snapshot: snapshot.list_rows(camera, start_s, end_s, step_s))

    def list_events(
        self, camera: str | None = None, before: int = MAX_EVENT_CURSOR, limit: int = MAX_EVENTS
    ) -> list[tuple[int, Json]]:
        """Return events with their cursors, newest first."""
        return self._run_query(lambda snapshot: snapshot.list_events(camera, before, limit))

    def run_writer_loop(self, stop: threading.Event) -> None:
        while not stop.is_set():
            is_salvaging = self._store.is_salvaging and not self._store.error_message
            self._wake.wait(_POLL_INTERVAL_S / 10 if is_salvaging else _POLL_INTERVAL_S)
            self._wake.clear()
            self.write_due_records()

    def run_integrity_loop(self, stop: threading.Event) -> None:
        """Check the whole file now and daily. The writer replaces it if it is damaged."""
        self.check_integrity(stop.is_set)
        while not stop.wait(DAY_S):
            self.check_integrity(stop.is_set)

    def check_integrity(self, is_cancelled: Callable[[], bool] = lambda: False) -> None:
        self._run_query(lambda snapshot: snapshot.check_integrity(is_cancelled))

    def write_due_records(self) -> None:
        now_s = self._clock()
        has_failed = self._store.error_message is not None
        if has_failed and now_s - self._attempt_time_s < _RETRY_INTERVAL_S:
            return
        interval_s = _ALERT_FLUSH_INTERVAL_S if self._has_alert_samples else _FLUSH_INTERVAL_S
        is_flush_due = has_failed or now_s - self._flush_time_s >= interval_s
        with self._store_lock:
            if is_flush_due or self._events or self._delivered or self._read_damage:
                self._write_records(include_minutes=is_flush_due)
            elif self._store.is_salvaging:
                self._run_operation(lambda _: self._store.copy_salvage_batch())

    def flush_records(self) -> None:
        """Write everything that is in memory, for a reader of the file."""
        with self._store_lock:
            self._write_records(include_minutes=True)

    def close(self) -> None:
        with self._store_lock:
            self._write_records(include_minutes=True)
            self._store.close()

    def _load_previous_run(self, database: HistoryDatabase) -> None:
        self._interrupted_events = database.list_open_events()
        self._undelivered = database.list_undelivered_events()

    def _extract_values(self, name: str, camera: Json) -> Iterator[tuple[Series, float]]:
        for region_id, region in {"": camera, **camera.get("zones", {})}.items():
            for measure in ("count", "density", "peak_density", "speed", "flow", "pressure"):
                if region.get(measure) is not None:
                    yield (name, region_id, measure), region[measure]
        for line_id, line in camera.get("lines", {}).items():
            if line.get("flow_per_m") is not None:
                yield (name, line_id, "flow_per_m"), line["flow_per_m"]
            for direction in ("in", "out"):
                series = name, line_id, direction
                previous_total, null_count = self._line_totals.get(series, (0, 0))
                if (total := line[direction]) is None:
                    self._line_totals[series] = previous_total, null_count + 1
                elif camera["count"] is not None:
                    self._line_totals[series] = total, 0
                    # An increase over a long unknown period belongs to no particular minute.
                    if null_count <= _MAX_NULL_LINE_SAMPLES:
                        yield series, max(total - previous_total, 0)

    def _write_records(self, *, include_minutes: bool) -> None:
        queues: list[deque[Any]] = [self._events, self._queued, self._delivered]
        with self._memory_lock:
            events, queued, delivered = batches = [queue.copy() for queue in queues]
            for queue in queues:
                queue.clear()
            minutes = self._minutes if include_minutes else {}
            if include_minutes:
                self._minutes, self._has_alert_samples = defaultdict(Bucket), False
                self._flush_time_s = self._clock()

        def write_batch(database: HistoryDatabase) -> None:
            damage, self._read_damage = self._read_damage, None
            if damage and damage[0] is database:
                raise damage[1]
            if include_minutes and self._clock() - self._prune_time_s >= HOUR_S:
                self._prune_time_s = self._clock()
                database.delete_expired_rows(self._settings)
            database.write_batch(minutes, events, queued, delivered)

        if self._run_operation(write_batch):
            return
        with self._memory_lock:
            for queue, batch in zip(queues, batches, strict=True):
                batch.extend(queue)
                queue.clear()
                queue.extend(batch)
            for key, bucket in self._minutes.items():
                minutes.setdefault(key, Bucket()).merge_bucket(bucket)
            self._minutes = defaultdict(Bucket, minutes)

    def _run_operation(self, operation: Callable[[HistoryDatabase], None]) -> bool:
        self._attempt_time_s = self._clock()
        try:
            return self._store.run_operation(operation)
        except UserError as error:
            self._store.report_error(error)
            return False

    def _run_query[Result](self, query: Callable[[Snapshot], Result]) -> Result:
        """Run `query` without a lock. If the file fails, it sees only the records in memory."""
        with ExitStack() as stack:
            with self._store_lock:
                with self._memory_lock:
                    minutes = {key: replace(bucket) for key, bucket in self._minutes.items()}
                    snapshot = Snapshot(None, minutes, [*self._events], [*self._recent_samples])
                database, connection = self._store.database, None
                try:
                    connection = stack.enter_context(closing(self._store.open_read_transaction()))
                except STORAGE_ERRORS as error:
                    self._report_read_error(database, error)
            try:
                return query(replace(snapshot, connection=connection))
            except STORAGE_ERRORS as error:
                self._report_read_error(database, error)
        return query(snapshot)

    def _report_read_error(self, database: HistoryDatabase | None, error: Exception) -> None:
        if database and is_damage(error):
            self._read_damage = database, error
            self._wake.set()


def _list_level_series(cameras: Json) -> Iterator[Series]:
    """Yield a series for each region whose level is known. Its sample count is its seconds."""
    for name, camera in cameras.items():
        for region_id, region in {"": camera, **camera.get("zones", {})}.items():
            is_not_armed = region.get("not_armed") and region.get("count") is not None
            if level := region.get("level") or ("not_armed" if is_not_armed else None):
                yield f"{LEVEL_PREFIX}{name}", region_id, level
