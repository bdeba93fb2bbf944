import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.daemon.config import load_config
from edge_agent.errors import UserError
from edge_agent.outputs.site.areas import Area
from edge_agent.outputs.site.settings import AreaSettings
from tests.helpers.agent import write_config
from tests.helpers.site import build_camera_status

STEP_S = 0.25


class SimulatedArea(Area):
    def __init__(self, hold_s=2, **settings):
        defaults = {"parts": ["a/door", "north:b"], "alerts": {"count": [10, 20], "hold_s": hold_s}}
        super().__init__("hall", AreaSettings.model_validate(defaults | settings))
        self.now_s = 0

    def feed_counts(self, local_count, peer_count, duration_s=10):
        """Return the resulting events, except forecasts."""
        devices = {
            None: {"a": build_camera_status("A", local_count)},
            "north": {"b": build_camera_status("B", peer_count)},
        }
        events = []
        for _ in range(round(duration_s / STEP_S)):
            self.now_s += STEP_S
            events += self.update(devices, self.now_s)
        return [event for event in events if event.type != "forecast"]

    def get_summary(self):
        return tuple(self.status[key] for key in ("count", "min_count", "level"))


def test_unknown_part_makes_the_sum_unknown():
    area = SimulatedArea()
    assert area.get_summary() == (None, 0, None)
    assert area.feed_counts(3, 4) == []
    assert area.get_summary() == (7, 7, "normal")
    assert area.feed_counts(3, None) == []
    assert area.get_summary() == (None, 3, None)


def test_lower_bound_starts_alerts_and_only_a_complete_sum_ends_them():
    area = SimulatedArea()
    (busy,) = area.feed_counts(12, None)
    assert busy.message == "hall reached busy: 12 people or more; part of the area is unknown"
    assert [event.name for event in area.feed_counts(25, None)] == ["warning"]
    assert area.feed_counts(0, None, 60) == []
    assert area.get_summary() == (None, 0, "warning")
    assert [event.state for event in area.feed_counts(0, 0)] == ["end", "end"]
    assert area.status["alerts"] == []


def test_density_levels_use_the_floor_area():
    area = SimulatedArea(area_m2=10, alerts={})
    assert [event.name for event in area.feed_counts(20, 22)] == ["busy", "warning"]
    assert area.status["density"] == 4.2
    assert [event.name for event in area.feed_counts(60, None)] == ["critical"]


def test_area_without_levels_is_not_armed():
    area = SimulatedArea(alerts={})
    area.feed_counts(1, 1)
    assert area.get_summary() == (2, 2, None)
    assert "No alert level" in area.status["not_armed"]


@given(
    st.sampled_from([0, 2]),
    st.lists(st.tuples(*[st.none() | st.floats(0, 30)] * 2, st.sampled_from([0.25, 1, 3, 12]))),
)
def test_incomplete_sum_never_ends_an_alert_and_always_alerts_on_its_bound(hold_s, steps):
    area = SimulatedArea(hold_s)
    for *counts, duration_s in steps:
        events = area.feed_counts(*counts, duration_s)
        if None in counts:
            assert all(event.state == "start" for event in events)
            assert area.status["level"] != "normal"
        if duration_s == 12 and area.status["min_count"] > 20.5:
            assert area.status["level"] == "warning"


def test_misspelled_part_of_a_peer_is_a_fault():
    area = SimulatedArea(parts=["a", "north:b/dor"])
    (event,) = area.feed_counts(1, 1)
    assert (event.type, area.status["count"]) == ("fault", None)
    assert "no such camera or zone: north:b/dor" in event.message


URL = {"url": "https://127.0.0.1:1"}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"areas": {"a": {"parts": ["mian"]}}}, "lists mian, which would name no camera"),
        ({"areas": {"a": {"parts": ["main/x"]}}}, "would name no zone"),
        ({"areas": {"a": {"parts": ["north:main"]}}}, "would name no peer"),
        ({"areas": {"a": {"parts": ["a/b/c"]}}}, "is not CAMERA/ZONE"),
        ({"areas": {"a": {"parts": ["main", "main/x"]}}}, "main/x would be counted twice"),
        ({"areas": {"a": {"parts": ["main"], "alerts": {"density": [1]}}}}, "needs area_m2"),
        ({"areas": {"a": {"parts": ["main"], "alerts": {"pressure": 1}}}}, "no motion figures"),
        ({"peers": {"box": URL}}, "has this device's id"),
        ({"peers": {"a": URL, "b": {"url": URL["url"] + "/"}}}, "also another peer's"),
        ({"peers": {"a": {"url": "127.0.0.1:1"}}}, "write https://HOST:PORT"),
        ({"peers": {"a": {"url": "https://me:hunter2@127.0.0.1"}}}, "without a login"),
        ({"peers": {"a": {"url": "http://a.invalid", "token": "hunter2"}}}, "unencrypted"),
    ],
)
def test_invalid_site_setting_is_refused(tmp_path, tables, message):
    with pytest.raises(UserError, match=re.escape(message)) as caught:
        load_config(write_config(tmp_path, **tables))
    assert "hunter2" not in str(caught.value)
