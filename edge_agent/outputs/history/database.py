"""The history's SQLite file: rollups by minute, hour and day, events, and undelivered events."""

import json
import sqlite3
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from edge_agent.common.database import DamagedError, Database
from edge_agent.outputs.settings import HistorySettings
from edge_agent.outputs.status import Json

MINUTE_S, HOUR_S, DAY_S = STEPS_S = 60, 3600, 86_400
MAX_EVENTS = 20_000
PAGE_BYTES = 2048
_MAX_BYTES = 1 << 30
_MAX_FILL_FRACTION = 0.9

# Rows are ordered by time, so that a commit touches the few pages at each table's end.
_CREATE_TABLES = """
CREATE TABLE series (id INTEGER PRIMARY KEY, camera TEXT, place TEXT, measure TEXT,
    UNIQUE (camera, place, measure));
CREATE TABLE rollups (step INTEGER, time INTEGER, series INTEGER, samples INTEGER, total INTEGER,
    peak INTEGER, PRIMARY KEY (step, time, series)) WITHOUT ROWID;
CREATE TABLE events (id INTEGER PRIMARY KEY, event TEXT);
"""
_ADD_DAY_ROLLUPS = f"""
INSERT INTO rollups SELECT {DAY_S}, time / {DAY_S} * {DAY_S}, series, sum(samples), sum(total),
    max(peak) FROM rollups WHERE step = {HOUR_S} GROUP BY 2, 3;
"""
_CREATE_OUTBOX = """
CREATE TABLE outbox (id INTEGER PRIMARY KEY, consumer TEXT, event TEXT);
CREATE TABLE salvages (file TEXT PRIMARY KEY, row_count INTEGER) WITHOUT ROWID;
"""
MIGRATIONS = _CREATE_TABLES, _ADD_DAY_ROLLUPS, _CREATE_OUTBOX
"""A new migration must change the schema: `recovery` takes a known schema with a higher version
number for a damaged header."""

_UPSERT_ROLLUP = """
INSERT INTO rollups VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (step, time, series) DO UPDATE SET
    samples = samples + excluded.samples, total = total + excluded.total,
    peak = max(peak, excluded.peak)
"""
_SELECT_OPEN_EVENT_IDS = """
SELECT id FROM events WHERE id IN (
    SELECT max(id) FROM events WHERE json_valid(event) GROUP BY json_extract(event, '$.id')
) AND json_extract(event, '$.state') = 'start'
"""
# One index seek for each distinct time; DISTINCT would read the row of every series.
_SELECT_NTH_NEWEST_TIME = """
WITH RECURSIVE times (time_s, n) AS (
    SELECT max(time), 1 FROM rollups WHERE step = :step
    UNION ALL
    SELECT (SELECT max(time) FROM rollups WHERE step = :step AND time < time_s), n + 1
    FROM times WHERE time_s NOT NULL AND n < :n
) SELECT max(time_s) FROM times WHERE n = :n
"""

Series = tuple[str, str, str]
"""Camera id, or "area:ID"; zone or line id, or "" for the whole view; measure."""
LEVEL_PREFIX = "level:"
"""Starts the owner of a series whose measure is a level, and whose samples are seconds at it."""
UPTIME_SERIES: Series = ("device:", "", "uptime")


@dataclass
class Bucket:
    samples: int = 0
    total: float = 0.0
    peak: float = 0.0

    def merge_bucket(self, other: "Bucket") -> None:
        self.samples += other.samples
        self.total += other.total
        self.peak = max(self.peak, other.peak)


MinuteBuckets = Mapping[tuple[int, Series], Bucket]
Rollup = tuple[int, int, Series, int, int, int]
"""Step, time, series, sample count, and the total and the peak times `get_scale`."""
Delivery = tuple[str, str]
"""A consumer's name and an event as JSON."""


def get_scale(measure: str) -> int:
    """Return the factor by which `measure` is stored as an integer, a third of a float's bytes."""
    return 10_000 if measure == "pressure" else 100


class HistoryDatabase(Database):
    """The writing connection. Raises `sqlite3.Error`, `OSError` or `DamagedError` on failure."""

    def __init__(self, path: Path, max_bytes: int = _MAX_BYTES) -> None:
        pragmas = (
            f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = WAL;"
            f"PRAGMA synchronous = FULL; PRAGMA max_page_count = {max_bytes // PAGE_BYTES}"
        )
        super().__init__(path, MIGRATIONS, pragmas=pragmas, timeout_s=1)

    def write_batch(
        self,
        minutes: MinuteBuckets,
        events: Iterable[str] = (),
        queued: Iterable[Delivery] = (),
        delivered: Iterable[Delivery] = (),
    ) -> None:
        """Add `minutes`, `events` and `queued`, and remove `delivered`, in one transaction."""
        rollups = [
            (step, t // step * step, key, b.samples, round(b.total * scale), round(b.peak * scale))
            for step in STEPS_S
            for (t, key), b in minutes.items()
            for scale in [get_scale(key[2])]
        ]
        with self.open_transaction() as connection:
            insert_rollups(connection, rollups)
            insert_events(connection, events, queued)
            connection.executemany(
                "DELETE FROM outbox WHERE id = "
                "(SELECT id FROM outbox WHERE consumer = ? AND event = ? ORDER BY id LIMIT 1)",
                delivered,
            )

    def list_open_events(self) -> list[Json]:
        """Return the start events that have no end event, oldest first."""
        query = f"SELECT event FROM events WHERE id IN ({_SELECT_OPEN_EVENT_IDS}) ORDER BY id"
        return [parse_event(text) for (text,) in self.fetch_rows(query)]

    def list_undelivered_events(self) -> list[Delivery]:
        rows = self.fetch_rows("SELECT consumer, event FROM outbox ORDER BY id")
        for _, text in rows:
            parse_event(text)
        return rows

    def delete_expired_rows(self, settings: HistorySettings) -> None:
        """Retention counts stored steps and ignores the wall clock, which may be wrong."""
        hour_days = max(settings.hour_days, settings.minute_days)
        with self.open_transaction() as connection:
            for step, day_count in ((MINUTE_S, settings.minute_days), (HOUR_S, hour_days)):
                self._truncate_rollups(step, day_count)
                while day_count > 1 and self._is_nearly_full():
                    day_count -= 1 + day_count // 10
                    self._truncate_rollups(step, day_count)
            # Days expire with their hours, so both cover the same period.
            connection.execute(
                f"DELETE FROM rollups WHERE step = {DAY_S} "
                f"AND time <= (SELECT min(time) FROM rollups WHERE step = {HOUR_S}) - {DAY_S}"
            )
            connection.execute(
                f"DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - {MAX_EVENTS} "
                f"AND id NOT IN ({_SELECT_OPEN_EVENT_IDS})"
            )
            connection.execute(
                f"DELETE FROM outbox WHERE id <= (SELECT max(id) FROM outbox) - {MAX_EVENTS}"
            )

    def _truncate_rollups(self, step: int, day_count: int) -> None:
        parameters = {"step": step, "n": day_count * DAY_S // step}
        ((cutoff_s,),) = self.connection.execute(_SELECT_NTH_NEWEST_TIME, parameters)
        self.connection.execute("DELETE FROM rollups WHERE step = ? AND time < ?", (step, cutoff_s))

    def _is_nearly_full(self) -> bool:
        page_count, free_count, max_count = (
            self.fetch_rows(f"PRAGMA {name}")[0][0]
            for name in ("page_count", "freelist_count", "max_page_count")
        )
        return bool(page_count - free_count > _MAX_FILL_FRACTION * max_count)


def insert_rollups(connection: sqlite3.Connection, rollups: list[Rollup]) -> None:
    """Add `rollups` to the stored rows with the same step, time and series."""
    if not rollups:
        return
    keys = sorted({rollup[2] for rollup in rollups})
    connection.executemany("INSERT OR IGNORE INTO series VALUES (NULL, ?, ?, ?)", keys)
    ids = {tuple(key): row_id for row_id, *key in connection.execute("SELECT * FROM series")}
    if not all(key in ids for key in keys):
        raise DamagedError("the series table disagrees with its index")
    rows = sorted((step, time_s, ids[key], *values) for step, time_s, key, *values in rollups)
    connection.executemany(_UPSERT_ROLLUP, rows)


def insert_events(
    connection: sqlite3.Connection, events: Iterable[str], queued: Iterable[Delivery]
) -> None:
    connection.executemany("INSERT INTO events VALUES (NULL, ?)", ([text] for text in events))
    connection.executemany("INSERT INTO outbox VALUES (NULL, ?, ?)", queued)


def parse_event(text: object) -> Json:
    """Return a stored event. Raises `DamagedError` unless `text` is a JSON object."""
    try:
        event = json.loads(text) if isinstance(text, str) else None
    except ValueError:
        event = None
    if not isinstance(event, dict):
        raise DamagedError("a stored event is not a JSON object")
    return event
