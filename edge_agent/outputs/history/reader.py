"""Queries on a consistent snapshot of the history's file and of the records still in memory."""

import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from edge_agent.common.database import DamagedError
from edge_agent.outputs.history.database import (
    HOUR_S,
    MINUTE_S,
    STEPS_S,
    Bucket,
    MinuteBuckets,
    Series,
    get_scale,
    parse_event,
)
from edge_agent.outputs.status import Json

Sample = tuple[int, Mapping[str, Mapping[Series, float]]]
"""A Unix time, and each camera's values at that second."""

_SELECT_BUCKETS = """
SELECT time / ?1 * ?1, place, measure, sum(samples), sum(total), max(peak)
FROM rollups CROSS JOIN series ON series.id = series
WHERE step = ?2 AND time >= ?3 AND time < ?4 AND camera = ?5 GROUP BY 1, series
"""
_SELECT_EVENTS = """
SELECT id, event FROM events WHERE id < ?1
AND (?2 IS NULL OR NOT json_valid(event) OR json_extract(event, '$.camera') = ?2)
ORDER BY id DESC LIMIT ?3
"""


@dataclass(frozen=True)
class Row:
    time_s: int
    step_s: int
    """The requested step, or a longer one where only coarser records exist."""
    series: Series
    bucket: Bucket


@dataclass(frozen=True)
class Snapshot:
    """No record is both in the file, as `connection` sees it, and in an `unwritten` field."""

    connection: sqlite3.Connection | None
    """In a read transaction. None if the file cannot be read."""
    unwritten_minutes: MinuteBuckets
    unwritten_events: Sequence[str]
    recent_samples: Sequence[Sample]

    def list_rows(self, camera: str, start_s: int, end_s: int, step_s: int) -> list[Row]:
        """Return the buckets that overlap the period, by time. An unknown value has no bucket."""
        if step_s < MINUTE_S:
            rows = self._read_seconds(camera, start_s, end_s, step_s)
        else:
            rows = self._read_rollups(camera, start_s, end_s, step_s)
        return _merge_rows(rows)

    def list_events(self, camera: str | None, before: int, limit: int) -> list[tuple[int, Json]]:
        """Return up to `limit` events whose row id is below `before`, with it, newest first."""
        last_id = self._fetch_value("SELECT max(id) FROM events") or 0
        # These are the ids that the unwritten events will get.
        rows = [*enumerate(self.unwritten_events, last_id + 1)][::-1]
        rows += self._fetch_rows(_SELECT_EVENTS, before, camera, limit)
        events = ((row_id, parse_event(text)) for row_id, text in rows if row_id < before)
        return [(i, event) for i, event in events if camera in (None, event.get("camera"))][:limit]

    def check_integrity(self, is_cancelled: Callable[[], bool]) -> None:
        """Raise `DamagedError` for damage that queries miss, such as keys out of order."""
        if self.connection:
            self.connection.set_progress_handler(is_cancelled, 100_000)
            ((result,),) = self._fetch_rows("PRAGMA integrity_check(1)")
            if result != "ok":
                raise DamagedError(" ".join(result.split()))

    def _read_seconds(self, camera: str, start_s: int, end_s: int, step_s: int) -> Iterator[Row]:
        """Yield single samples for the minutes that memory holds whole, and rollups otherwise."""
        samples = [
            (time_s, series, value)
            for time_s, values in self.recent_samples
            for series, value in values.get(camera, {}).items()
        ]
        sample_counts = Counter((_round_down(t, MINUTE_S), series) for t, series, _ in samples)
        rollups = _merge_rows(self._read_rollups(camera, start_s, end_s, MINUTE_S))
        incomplete_times = {
            row.time_s
            for row in rollups
            if row.bucket.samples > sample_counts[row.time_s, row.series]
        }
        yield from (row for row in rollups if row.time_s in incomplete_times)
        for time_s, series, value in samples:
            if start_s <= time_s < end_s and _round_down(time_s, MINUTE_S) not in incomplete_times:
                yield Row(_round_down(time_s, step_s), step_s, series, Bucket(1, value, value))

    def _read_rollups(self, camera: str, start_s: int, end_s: int, step_s: int) -> Iterator[Row]:
        start_s = _round_down(start_s, step_s)
        for (time_s, series), bucket in self.unwritten_minutes.items():
            if series[0] == camera and start_s <= time_s < end_s:
                yield Row(_round_down(time_s, step_s), step_s, series, bucket)
        if step_s % HOUR_S and start_s < (minutes_start_s := self._find_start_of_minutes()):
            hourly_step_s = round_up_to_hours(step_s)
            yield from self._read_stored_rows(
                camera, _round_down(start_s, HOUR_S), min(end_s, minutes_start_s), hourly_step_s
            )
            start_s = minutes_start_s
        yield from self._read_stored_rows(camera, start_s, end_s, step_s)

    def _find_start_of_minutes(self) -> int:
        """Return the start of the first hour of which no minute has expired."""
        oldest_s = self._fetch_value("SELECT min(time) FROM rollups WHERE step = ?", MINUTE_S)
        if oldest_s is None:
            return 0
        hour_s = _round_down(oldest_s, HOUR_S)
        query = "SELECT sum(samples) FROM rollups WHERE step = ? AND time >= ? AND time < ?"
        minute_samples, hour_samples = (
            self._fetch_value(query, step, hour_s, hour_s + HOUR_S) or 0
            for step in (MINUTE_S, HOUR_S)
        )
        return hour_s + HOUR_S if hour_samples > minute_samples else hour_s

    def _read_stored_rows(
        self, camera: str, start_s: int, end_s: int, step_s: int
    ) -> Iterator[Row]:
        stored_step_s = max(step for step in STEPS_S if not step_s % step)
        rows = self._fetch_rows(_SELECT_BUCKETS, step_s, stored_step_s, start_s, end_s, camera)
        for row in rows:
            if tuple(map(type, row)) != (int, str, str, int, int, int) or row[3] <= 0:
                raise DamagedError("a rollup has invalid values")
            time_s, region_id, measure, samples, total, peak = row
            bucket = Bucket(samples, total / get_scale(measure), peak / get_scale(measure))
            yield Row(time_s, step_s, (camera, region_id, measure), bucket)

    def _fetch_rows(self, query: str, *parameters: object) -> list[Any]:
        return self.connection.execute(query, parameters).fetchall() if self.connection else []

    def _fetch_value(self, query: str, *parameters: object) -> int | None:
        ((value,),) = self._fetch_rows(query, *parameters) or [(None,)]
        if not isinstance(value, int | None):
            raise DamagedError("an integer column holds another type")
        return value


def round_up_to_hours(step_s: int) -> int:
    """Return the step that replaces `step_s` where minutes have expired."""
    return math.ceil(step_s / HOUR_S) * HOUR_S


def _round_down(time_s: int, step_s: int) -> int:
    return time_s // step_s * step_s


def _merge_rows(rows: Iterable[Row]) -> list[Row]:
    buckets: dict[tuple[int, Series, int], Bucket] = defaultdict(Bucket)
    for row in rows:
        buckets[row.time_s, row.series, row.step_s].merge_bucket(row.bucket)
    return [Row(t, step_s, key, buckets[t, key, step_s]) for t, key, step_s in sorted(buckets)]
