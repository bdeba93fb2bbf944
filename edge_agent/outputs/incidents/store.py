"""`incidents.db`: incidents, their curves, and the frames that overlapping incidents share."""

import json
import logging
import sqlite3
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from edge_agent.analytics.settings import LEVELS
from edge_agent.common.database import DamagedError, Database
from edge_agent.errors import UserError
from edge_agent.outputs.clock import format_iso_time
from edge_agent.outputs.history.recovery import READ_ERRORS, get_wal_path, is_damage
from edge_agent.outputs.status import Json

MAX_INCIDENTS = 20_000
MAX_CURSOR = 10**14
_DAMAGE_NOTICE_S = 600.0
_MIGRATIONS = (
    """
CREATE TABLE incidents (number INTEGER PRIMARY KEY, id TEXT UNIQUE, start_s REAL, end_s REAL,
    start_event TEXT, end_event TEXT, curve_measure TEXT, peak REAL, peak_s REAL,
    acknowledgement TEXT);
CREATE INDEX unacknowledged ON incidents (number) WHERE acknowledgement IS NULL;
CREATE INDEX active ON incidents (number) WHERE end_s IS NULL;
CREATE TABLE points (number INTEGER, time_s INTEGER, value REAL, PRIMARY KEY (number, time_s))
    WITHOUT ROWID;
CREATE TABLE frames (kind TEXT, camera TEXT, time_ms INTEGER, rotate INTEGER, jpeg BLOB,
    PRIMARY KEY (kind, camera, time_ms));
""",
)
# Expired video must not stay readable in free pages, nor in a long WAL file.
_PRAGMAS = """PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;
PRAGMA journal_size_limit = 0"""
_EVICTIONS = (
    *(
        "DELETE FROM frames WHERE rowid IN "
        f"(SELECT rowid FROM frames WHERE kind = '{kind}' ORDER BY rowid LIMIT 50) RETURNING 1"
        for kind in ("video", "heat")
    ),
    "DELETE FROM points WHERE number = (SELECT min(number) FROM points) RETURNING 1",
)
_SUBJECT_KEYS = ("device", "peer", "area", "camera", "zone", "type", "measure")
_log = logging.getLogger(__name__)


class StorageError(UserError):
    """The file cannot be read or written."""


class IncidentStore:
    """Thread-safe. Each method may raise `StorageError`.

    Writes are visible at once, and durable after `commit`, which limits wear on an SD card.
    """

    def __init__(self, path: Path) -> None:
        self.lock = threading.RLock()
        """Hold it from a write to its `commit`, or another thread's failure could undo it."""
        self._path = path
        self._database: Database | None = None
        self._damage_notice: tuple[str | None, float] = None, 0.0

    @property
    def damage_notice(self) -> str | None:
        notice, deadline_s = self._damage_notice
        return notice if time.monotonic() < deadline_s else None

    def run_statement(self, statement: str, *parameters: object) -> list[Any]:
        """Return the rows of an SQL `statement`. A failure undoes the uncommitted writes."""
        with self.lock:
            try:
                if not self._database:
                    self._database = Database(
                        self._path, _MIGRATIONS, pragmas=_PRAGMAS, timeout_s=1
                    )
                    self._database.connection.isolation_level = "DEFERRED"
                    self._database.connection.row_factory = sqlite3.Row
                return self._database.fetch_rows(statement, *parameters)
            except (*READ_ERRORS, OSError, UserError) as error:
                self.close()
                if isinstance(error, (*READ_ERRORS, DamagedError)) and is_damage(error):
                    self._move_damaged_file()
                raise StorageError(
                    f"incidents are not being saved ({error}); check {self._path} and its disk"
                ) from None

    def commit(self) -> None:
        with self.lock:
            if self._database and self._database.connection.in_transaction:
                self.run_statement("COMMIT")

    def close(self) -> None:
        """Drop the uncommitted writes. The next statement reopens the file."""
        with self.lock:
            if self._database:
                self._database.close()
            self._database = None

    def find_incident(self, incident_id: str) -> Json | None:
        rows = self.run_statement("SELECT * FROM incidents WHERE id = ?", incident_id)
        return _describe_incident(rows[0]) if rows else None

    def list_incidents(
        self,
        start_s: float = 0,
        end_s: float = MAX_CURSOR,
        *,
        camera: str | None = None,
        only_unacknowledged: bool = False,
        before: int = MAX_CURSOR,
        limit: int = MAX_INCIDENTS,
    ) -> list[Json]:
        """Return the incidents that overlap a period of Unix time, newest first.

        `camera` also matches an area's or a peer's id. `before` is an exclusive bound of `number`.
        """
        rows = self.run_statement(
            "SELECT * FROM incidents WHERE number < ?1 AND start_s < ?2 "
            "AND (end_s IS NULL OR end_s >= ?3) AND (?4 IS NULL OR ?4 IN "
            "(json_extract(start_event, '$.camera'), json_extract(start_event, '$.area'), "
            "json_extract(start_event, '$.peer'))) "
            f"{'AND acknowledgement IS NULL' if only_unacknowledged else ''} "
            "ORDER BY number DESC LIMIT ?5",
            *(before, end_s, start_s, camera, limit),
        )
        return [_describe_incident(row) for row in rows]

    def list_open_incidents(self, ended_limit: int) -> list[Json]:
        """Return the active incidents, and the newest `ended_limit` unacknowledged ended ones."""
        rows = self.run_statement(
            "SELECT * FROM incidents WHERE end_s IS NULL UNION ALL SELECT * FROM (SELECT * FROM "
            "incidents WHERE acknowledgement IS NULL AND end_s NOT NULL "
            "ORDER BY number DESC LIMIT ?)",
            ended_limit,
        )
        return [_describe_incident(row) for row in rows]

    def count_unacknowledged(self) -> int:
        query = "SELECT count(*) FROM incidents WHERE acknowledgement IS NULL"
        return int(self.run_statement(query)[0][0])

    def acknowledge_incident(self, incident: Json, acknowledgement: Json) -> list[str]:
        """Acknowledge `incident` and the lower levels that it rose from, and return their ids.

        An earlier acknowledgement is never replaced.
        """
        with self.lock:
            start_s = incident["start_s"]
            lower_levels = LEVELS[: LEVELS.index(n)] if (n := incident["name"]) in LEVELS else ()
            ids = [
                other["id"]
                # The levels that one frame crosses get timestamps some milliseconds apart.
                for other in self.list_incidents(start_s, start_s + 1, only_unacknowledged=True)
                if other["name"] in lower_levels
                and all(other.get(key) == incident.get(key) for key in _SUBJECT_KEYS)
            ]
            rows = self.run_statement(
                "UPDATE incidents SET acknowledgement = ? WHERE acknowledgement IS NULL "
                "AND id IN (SELECT value FROM json_each(?)) RETURNING id",
                json.dumps(acknowledgement),
                json.dumps([incident["id"], *ids]),
            )
            self.commit()
        return [row["id"] for row in rows]

    def list_points(self, incident: Json) -> list[tuple[int, float | None]]:
        """Return the curve as Unix times and values. An unknown value is None."""
        query = "SELECT time_s, value FROM points WHERE number = ? ORDER BY time_s"
        return [tuple(row) for row in self.run_statement(query, incident["number"])]

    def list_frame_times(self, kind: str, camera: str, start_s: float, end_s: float) -> list[int]:
        """Return the Unix times in ms of a camera's "heat" or "video" frames in a period."""
        query = (
            "SELECT time_ms FROM frames WHERE kind = ? AND camera = ? "
            "AND time_ms BETWEEN ? AND ? ORDER BY time_ms"
        )
        return [r[0] for r in self.run_statement(query, kind, camera, start_s * 1e3, end_s * 1e3)]

    def find_frame(self, kind: str, camera: str, time_ms: int) -> tuple[bytes, int] | None:
        """Return a frame's JPEG, and the camera's `rotate` when it was recorded."""
        query = "SELECT jpeg, rotate FROM frames WHERE kind = ? AND camera = ? AND time_ms = ?"
        return next(map(tuple, self.run_statement(query, kind, camera, time_ms)), None)

    def delete_expired_rows(self, video_cutoff_s: float, max_bytes: float) -> None:
        """Delete video from before `video_cutoff_s`, then the oldest evidence over `max_bytes`."""
        with self.lock:
            deleted_rows = self.run_statement(
                "DELETE FROM frames WHERE kind = 'video' AND time_ms < ? RETURNING 1",
                video_cutoff_s * 1e3,
            )
            for table in ("points", "incidents"):
                self.run_statement(
                    f"DELETE FROM {table} WHERE number <= (SELECT max(number) FROM incidents) - ? "
                    "AND number NOT IN (SELECT number FROM incidents WHERE end_s IS NULL)",
                    MAX_INCIDENTS,
                )
            for statement in _EVICTIONS:
                while self._count_used_bytes() > max_bytes and self.run_statement(statement):
                    pass
            self.commit()
            if deleted_rows:
                self.run_statement("PRAGMA wal_checkpoint(TRUNCATE)")

    def _count_used_bytes(self) -> int:
        page_count, free_count, page_bytes = (
            self.run_statement(f"PRAGMA {name}")[0][0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        return int((page_count - free_count) * page_bytes)

    def _move_damaged_file(self) -> None:
        backup_path = Path(f"{self._path}.damaged-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}")
        with suppress(OSError):
            self._path.replace(backup_path)
            notice = f"{self._path.name} was damaged, and is kept as {backup_path}"
            _log.warning("%s", notice)
            self._damage_notice = notice, time.monotonic() + _DAMAGE_NOTICE_S
            get_wal_path(self._path).replace(get_wal_path(backup_path))


def _describe_incident(row: sqlite3.Row) -> Json:
    try:
        start_event, end_event, acknowledgement = (
            json.loads(row[key] or "null")
            for key in ("start_event", "end_event", "acknowledgement")
        )
    except ValueError:
        raise StorageError(f"incident {row['number']} is damaged; restore incidents.db") from None
    end_event = end_event or {}
    return {key: value for key, value in start_event.items() if key not in ("state", "time")} | {
        "start": start_event["time"],
        "end": end_event.get("time"),
        "end_message": end_event.get("message"),
        "interrupted": end_event.get("interrupted", False),
        "peak_time": row["peak_s"] and format_iso_time(row["peak_s"]),
        "acknowledgement": acknowledgement,
        **{key: row[key] for key in ("number", "start_s", "end_s", "curve_measure", "peak")},
    }
