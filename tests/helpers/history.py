"""A history on a simulated clock, which records hours of samples in seconds."""

import random

import psutil

from edge_agent.outputs.history.recorder import History
from edge_agent.outputs.settings import HistorySettings

NOON_S = 1_800_014_400


def build_status(
    count, *, camera_count=1, zone_count=0, crossing_count=0, level=None, has_motion=False
):
    values = {"count": count, "density": count and count / 9, "peak_density": count and count / 4}
    if has_motion:
        values |= {"speed": count / 200, "flow": count / 2, "pressure": count / 5000}
        values["level"] = "normal"
    camera = values | {
        "zones": {f"z{index}": values for index in range(zone_count)},
        "lines": {"door": {"in": crossing_count, "out": 0}},
        "alerts": [{"type": "alert", "name": level}] if level else [],
    }
    status = {"cameras": {f"c{index}": camera for index in range(camera_count)}}
    return status | ({"device": "box"} if has_motion else {})


class SimulatedHistory(History):
    def __init__(self, path, settings=None, **options):
        self.uptime_s, self.wall_s = 0, NOON_S
        super().__init__(path, settings or HistorySettings(), lambda: self.uptime_s, **options)

    def record_samples(self, statuses, step_s=1):
        for status in statuses:
            self.record_sample(status, self.wall_s)
            self.write_due_records()
            self.uptime_s += step_s
            self.wall_s += step_s

    def get_buckets(self, measure="count", step_s=60):
        """Return the whole view's or the line's buckets, by seconds since `NOON_S`."""
        return {
            row.time_s - NOON_S: row.bucket
            for row in self.list_rows("c0", 0, 2**36, step_s)
            if row.series in (("c0", "", measure), ("c0", "door", measure))
        }

    def get_events(self):
        return [event for _, event in reversed(self.list_events())]

    def finish_salvage(self):
        self.write_due_records()
        while self._store.is_salvaging:
            self.write_due_records()

    def simulate_crash(self):
        """Drop whatever is in memory."""
        self._store.close()


def measure_megabytes_per_day(path, hours, **status_options):
    """Return what SQLite asks the kernel to write, with an event every five minutes."""
    history, process, rng = SimulatedHistory(path), psutil.Process(), random.Random(0)
    initial_bytes = process.io_counters().write_chars
    for _ in range(12 * hours):
        history.record_event({"message": "x" * 300})
        statuses = (
            build_status(rng.uniform(0, 300), has_motion=True, **status_options) for _ in range(30)
        )
        history.record_samples(statuses, step_s=10)
    history.close()
    return (process.io_counters().write_chars - initial_bytes) / 1e6 * 24 / hours
