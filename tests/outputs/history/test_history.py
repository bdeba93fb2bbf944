import json
import sqlite3
import threading
from contextlib import closing

import pytest

from edge_agent.errors import UserError
from edge_agent.outputs.clock import WallClock
from edge_agent.outputs.history import database
from edge_agent.outputs.history.database import HistoryDatabase
from edge_agent.outputs.history.reader import Snapshot
from edge_agent.outputs.settings import HistorySettings
from tests.helpers.history import NOON_S, SimulatedHistory, build_status, measure_megabytes_per_day


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.db"


def test_rollups_survive_restart_and_omit_unknown_periods(path):
    history = SimulatedHistory(path)
    history.record_samples(
        [build_status(10)] * 60 + [build_status(None)] * 90 + [build_status(40)] * 30
    )
    history.record_event({"message": "busy"})
    before = history.get_buckets()
    history.close()
    with closing(SimulatedHistory(path)) as reopened:
        assert reopened.get_buckets() == before
        assert {t: b.total / b.samples for t, b in before.items()} == {0: 10, 120: 40}
        (hour,) = reopened.get_buckets(step_s=3600).values()
        assert (hour.total / hour.samples, hour.peak, hour.samples) == (20, 40, 90)
        assert reopened.get_events() == [{"message": "busy"}]


def test_crossings_are_stored_as_increases(path):
    with closing(SimulatedHistory(path)) as history:
        history.record_samples((build_status(1, crossing_count=n) for n in (2, 5, 5, 9)), step_s=30)
        assert [bucket.total for bucket in history.get_buckets("in").values()] == [5, 4]


def test_expired_minutes_are_served_as_hours(path):
    with closing(SimulatedHistory(path, HistorySettings(minute_days=1))) as history:
        for _ in range(1740):
            history.record_samples([build_status(1)], step_s=6)
            history.wall_s += 54
        history.uptime_s += 3600
    with closing(SimulatedHistory(path)) as history:
        rows = [row for row in history.list_rows("c0", 0, 2**36, 60) if row.series[2] == "count"]
        assert 1380 <= sum(row.step_s == 60 for row in rows) <= 1460
        assert (rows[0].time_s, rows[0].step_s) == (NOON_S, 3600)
        assert sum(row.bucket.samples for row in rows) == 1740
        assert len(history.get_buckets(step_s=3600)) == 29


@pytest.mark.parametrize("jump_s", [-NOON_S, 20 * 365 * 86400])
def test_clock_jump_is_reported_and_deletes_nothing(path, jump_s):
    with closing(SimulatedHistory(path, HistorySettings(minute_days=1, hour_days=1))) as history:
        clock = WallClock(lambda: history.wall_s, lambda: history.uptime_s)
        history.record_samples([build_status(7)] * 10, step_s=60)
        assert clock.problem is None
        history.wall_s += jump_s
        assert "clock" in clock.problem
        history.record_samples([build_status(1)] * 130, step_s=60)
        assert [history.get_buckets()[t].peak for t in range(0, 600, 60)] == [7] * 10
        assert (clock.problem is None) == (jump_s > 0)


def test_writes_stay_under_50_mb_a_day(path):
    assert 0 < measure_megabytes_per_day(path, hours=1, camera_count=4, zone_count=8) < 50


def test_full_disk_is_reported_and_records_are_written_later(path):
    with closing(
        SimulatedHistory(path, open_database=lambda p: HistoryDatabase(p, 30_000))
    ) as history:
        history.record_samples([build_status(3, zone_count=20)] * 60, step_s=60)
        assert "full" in history.problem
        history._store.database.connection.execute("PRAGMA max_page_count = 10000")
        history.record_samples([build_status(3)] * 3, step_s=60)
        assert history.problem is None
    with closing(SimulatedHistory(path)) as reopened:
        assert [bucket.samples for bucket in reopened.get_buckets().values()] == [1] * 63


def test_version_1_file_migrates_with_day_rollups(path):
    with closing(SimulatedHistory(path)) as history:
        history.record_samples((build_status(n) for n in range(60)), step_s=3600)
    with closing(SimulatedHistory(path)) as history:
        before = [history.get_buckets(step_s=step_s) for step_s in (60, 3600, 86400)]
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            "DELETE FROM rollups WHERE step = 86400; DROP TABLE outbox; DROP TABLE salvages;"
            "PRAGMA user_version = 1"
        )
    with closing(SimulatedHistory(path)) as history:
        assert [history.get_buckets(step_s=step_s) for step_s in (60, 3600, 86400)] == before
    assert [bucket.peak for bucket in before[2].values()] == [11, 35, 59]


def test_newer_format_is_refused(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 4")
    with pytest.raises(UserError, match="newer release"):
        SimulatedHistory(path)


def test_null_line_totals_leave_a_gap_and_are_not_a_reset(path):
    totals = [2] * 60 + [None] * 60 + [7] * 30 + [None] * 2 + [8] * 28
    with closing(SimulatedHistory(path)) as history:
        history.record_samples(build_status(1, crossing_count=total) for total in totals)
        buckets = history.get_buckets("in")
    assert {t: (b.total, b.samples) for t, b in buckets.items()} == {0: (2, 60), 120: (1, 57)}


def test_crash_keeps_events_and_alert_samples_and_ends_open_events_once(path):
    history = SimulatedHistory(path)
    for event_id, state in [("a", "start"), ("b", "start"), ("a", "end")]:
        history.record_event({"id": event_id, "state": state, "message": "Hall", "value": 9})
    history.record_samples([build_status(80, level="critical")] * 31)
    history.simulate_crash()
    with closing(SimulatedHistory(path)) as history:
        assert history.get_buckets()[0].samples == 31
        (end,) = history.end_interrupted_events({"time": "now"})
        assert (end["id"], end["state"], end["time"], end["value"]) == ("b", "end", "now", None)
        assert history.get_events()[3:] == [end]
    with closing(SimulatedHistory(path)) as history:
        assert history.end_interrupted_events({}) == []


def test_undelivered_events_are_sent_again_after_a_crash(path):
    history, sent, resent = SimulatedHistory(path), [], []
    history.add_consumer("mqtt", sent.append)
    for index in range(3):
        history.record_event({"id": index})
    history.mark_delivered("mqtt", sent[0])
    history.write_due_records()
    history.simulate_crash()
    with closing(SimulatedHistory(path)) as history:
        history.add_consumer("mqtt", resent.append)
    assert [json.loads(text)["id"] for text in resent] == [1, 2]


def test_event_retention_keeps_an_open_start(path, monkeypatch):
    monkeypatch.setattr(database, "MAX_EVENTS", 2)
    with closing(SimulatedHistory(path)) as history:
        for index in range(5):
            history.record_event({"id": index, "state": "end" if index else "start"})
        history.write_due_records()
    with closing(SimulatedHistory(path)) as history:
        assert [event["id"] for event in history.get_events()] == [0, 3, 4]


def test_second_steps_fall_back_to_stored_minutes_after_a_restart(path):
    with closing(SimulatedHistory(path)) as history:
        history.record_samples([build_status(5)] * 90)
    with closing(SimulatedHistory(path)) as history:
        history.wall_s += 100
        history.record_samples([build_status(7)] * 22)
        rows = history.list_rows("c0", NOON_S + 10, NOON_S + 200, 1)
    counts = [(r.time_s - NOON_S, r.step_s, r.bucket.samples) for r in rows if "count" in r.series]
    assert counts == [(0, 60, 60), (60, 60, 50), (120, 1, 1), (121, 1, 1)]


def test_running_query_neither_blocks_recording_nor_counts_twice(path, monkeypatch):
    list_rows = Snapshot.list_rows

    def record_during_query(*arguments):
        statuses = [build_status(2)] * 200
        recorder = threading.Thread(target=history.record_samples, args=[statuses], daemon=True)
        recorder.start()
        recorder.join(30)
        assert not recorder.is_alive()
        return list_rows(*arguments)

    with closing(SimulatedHistory(path)) as history:
        history.record_samples([build_status(1)] * 60)
        monkeypatch.setattr(Snapshot, "list_rows", record_during_query)
        assert [bucket.samples for bucket in history.get_buckets().values()] == [60]


def test_size_limit_expires_the_oldest_minutes_early(path):
    series = "c0", "", "count"
    minutes = {(NOON_S + 60 * n, series): database.Bucket(1, 1, 1) for n in range(10 * 1440)}
    with closing(HistoryDatabase(path)) as stored:
        stored.write_batch(minutes)
    max_bytes = path.stat().st_size
    with closing(HistoryDatabase(path, max_bytes)) as stored:
        stored.delete_expired_rows(HistorySettings())
        stored.write_batch({(t + 10 * 86_400, key): minutes[t, key] for t, key in [*minutes][:500]})
    with closing(SimulatedHistory(path)) as history:
        buckets = history.get_buckets()
    assert sum(bucket.samples for bucket in buckets.values()) == len(minutes) + 500
    assert buckets[0].samples == 60


def test_pressure_is_stored_to_four_decimals(tmp_path):
    history = SimulatedHistory(tmp_path / "history.db")
    history.record_samples([build_status(92, has_motion=True)] * 3)
    history.flush_records()
    (bucket,) = history.get_buckets("pressure").values()
    assert (bucket.total, bucket.peak) == (0.0552, 0.0184)
    history.close()
