import csv
import io
import random
import time
from datetime import datetime

import pytest

from edge_agent.cli import main
from edge_agent.errors import UserError
from edge_agent.outputs.report.document import compute_slot_means
from edge_agent.outputs.report.period import parse_period
from edge_agent.outputs.report.summary import read_summary
from edge_agent.outputs.settings import HistorySettings
from tests.helpers.agent import LEFT, write_config
from tests.helpers.history import SimulatedHistory


def parse_time(text):
    return int(datetime.fromisoformat(text).timestamp())


def record_seconds(history, start_s, second_count, count, level=None, not_armed=None):
    region = {"count": count, "level": level, "not_armed": not_armed, "alerts": []}
    status = {"device": "box", "cameras": {"main": region | {"zones": {"door": region}}}}
    for time_s in range(start_s, start_s + second_count):
        history.record_sample(status | {"areas": {"hall": region}}, time_s)


def read_rows(path):
    return list(csv.DictReader(io.StringIO(path.read_text("utf-8-sig"))))


@pytest.mark.parametrize(
    ("timezone", "day", "expected_hours", "expected_step_s"),
    [
        ("Europe/London", "2026-03-29", 23, 3600),
        ("Europe/London", "2026-10-25", 25, 3600),
        ("America/Santiago", "2026-09-06", 23, 3600),  # This day has no midnight.
        ("Australia/Lord_Howe", "2026-04-05", 24.5, 900),
        ("Asia/Kathmandu", "2026-04-05", 24, 900),
    ],
)
def test_period_follows_daylight_saving(
    monkeypatch, timezone, day, expected_hours, expected_step_s
):
    periods = [parse_period(day, day, timezone)]
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", timezone)
            time.tzset()
            periods.append(parse_period(day, day, None))
            for period in periods:
                assert period.end_s - period.start_s == 3600 * expected_hours
                assert period.profile_step_s == expected_step_s
                assert str(period.to_local_time(period.start_s).date()) == day
    finally:
        time.tzset()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("03/04/2026", None, None), "YYYY-MM-DD"),
        ((None, "0001-01-01", None), "YYYY-MM-DD"),
        (("2026-02-02", "2026-02-01", None), "1 to 366 days"),
        (("2024-01-01", "2026-02-01", None), "1 to 366 days"),
        (("2900-01-01", "2900-01-01", None), "future"),
        ((None, None, "London"), "Europe/London"),
        ((None, None, "Europe"), "Europe/London"),
    ],
)
def test_invalid_period_is_refused(arguments, expected_message):
    with pytest.raises(UserError, match=expected_message):
        parse_period(*arguments)


def test_command_reports_a_day_with_a_repeated_hour(tmp_path):
    history = SimulatedHistory(tmp_path / "state/history.db")
    for start, *values in [
        ("2026-10-24T23:59+01:00", 60, 99, "critical"),
        ("2026-10-25T00:00+01:00", 120, 2, "normal"),
        ("2026-10-25T01:30+01:00", 60, 20, "busy"),
        ("2026-10-25T01:30+00:00", 30, 50, "critical"),
        ("2026-10-25T09:00+00:00", 180, 1, None, "no threshold"),
        ("2026-10-25T10:00+00:00", 450, None, None, "no threshold"),
        ("2026-10-25T23:59+00:00", 60, None, "warning"),
        ("2026-10-26T00:00+00:00", 60, 99, "critical"),
    ]:
        record_seconds(history, parse_time(start), *values)
    history.close()
    zones = {"door": {"points": LEFT, "label": "=1+1 <b>Tür"}, "new": {"points": LEFT}}
    path = write_config(tmp_path, {"zones": zones})
    days = ["--from", "2026-10-25", "--to", "2026-10-25", "--timezone", "Europe/London"]
    assert main(["report", "--config", str(path), *days, "--out", str(tmp_path / "a.html")]) == 0
    device, camera, door, new_zone, area = read_rows(tmp_path / "a.csv")
    assert device["uptime_percent"] == "1.0"
    assert (door["label"], area["kind"], area["id"]) == ("'=1+1 <b>Tür", "area", "hall")
    for row in (camera, door, area):
        minutes = [float(value) for key, value in row.items() if key.startswith("minutes_")]
        assert minutes == [2, 1, 1, 0.5, 3, 25 * 60 - 7.5]
        assert (row["peak_count"], row["peak_count_time"]) == ("50.0", "2026-10-25 01:30:00+00:00")
        assert (row["mean_count"], row["uptime_percent"]) == ("8.0", "0.43")
    assert (new_zone["minutes_unknown"], new_zone["peak_count"]) == ("1500.0", "")
    html = (tmp_path / "a.html").read_text()
    assert "=1+1 &lt;b&gt;Tür" in html and "<b>" not in html
    assert "Sun 01:00: 30<" in html


@pytest.mark.parametrize("timezone", ["UTC", "Asia/Kathmandu", "Australia/Lord_Howe"])
def test_summary_matches_the_samples(tmp_path, timezone):
    period, rng = parse_period("2026-04-04", "2026-04-05", timezone), random.Random(0)
    times_s = rng.sample(range(period.start_s - 7200, period.end_s + 7200), 1500)
    samples = {time_s: rng.randrange(10**6) / 100 for time_s in times_s}
    history = SimulatedHistory(tmp_path / "history.db")
    for time_s, count in samples.items():
        record_seconds(history, time_s, 1, count, "normal")
    history.close()
    samples = {t: count for t, count in samples.items() if period.start_s <= t < period.end_s}

    def get_slot(time_s):
        return period.to_local_time(time_s).weekday(), period.to_local_time(time_s).hour

    summary = read_summary(tmp_path, {}, period.start_s, period.end_s, period.profile_step_s)
    region, peak_time_s = summary.regions[0], max(samples, key=samples.get)
    assert summary.uptime_s == region.known_s == region.level_s["normal"] == len(samples)
    assert region.peaks["count"] == (samples[peak_time_s], peak_time_s // 60 * 60)
    counts_by_slot = {}
    for time_s, count in samples.items():
        counts_by_slot.setdefault(get_slot(time_s), []).append(count)
    expected_means = {slot: sum(counts) / len(counts) for slot, counts in counts_by_slot.items()}
    assert compute_slot_means(region, get_slot) == pytest.approx(expected_means)


def test_history_without_levels_or_minutes_is_never_normal(tmp_path):
    period = parse_period("2026-04-04", "2026-04-04", "Asia/Kolkata")
    history = SimulatedHistory(tmp_path / "history.db", HistorySettings())
    history.record_sample({"cameras": {"a": {"count": 7, "alerts": []}}}, period.start_s + 5000)
    history.flush_records()
    history._store.database.fetch_rows("DELETE FROM rollups WHERE step = 60")
    history.close()
    summary = read_summary(tmp_path, {}, period.start_s, period.end_s, period.profile_step_s)
    (region,) = summary.regions
    assert (summary.uptime_s, region.level_s) == (1, {})
    assert region.peaks["count"] == (7, period.start_s + 1800)
    assert region.profile == [(period.start_s + 1800, 1, 7)]
