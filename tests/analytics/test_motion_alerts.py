import numpy as np
import pytest

from edge_agent.analytics.arming import check_scene_edit, find_unarmed_zones
from edge_agent.analytics.settings import SceneSettings
from edge_agent.errors import UserError
from tests.helpers.motion import MovingCrowd

RIGHT = [[0.2, 0.5], [0.8, 0.5]]


def build_crowd(per_m2=4, lane_count=2, **alerts):
    return MovingCrowd(per_m2, lane_count, alerts={"density": [], "hold_s": 2} | alerts)


def compute_turbulent_speeds(time_s):
    return 0.4 * np.sin(1.5 * time_s + 2.2 * np.arange(4))


def test_counterflow_raises_the_level_and_ends_only_on_a_good_image():
    crowd = build_crowd(direction=RIGHT)
    assert crowd.advance_time(3, 1).get_level("") == "normal"
    assert crowd.advance_time(5, [1, -1]).get_level("") == "warning"
    assert "walking against the set direction" in crowd.events[0].message
    assert crowd.advance_time(4, 1, has_moved=True).get_level("") == "warning"
    assert crowd.advance_time(1.6, 1).get_level("") == "warning"
    assert crowd.advance_time(1, 1).get_level("") == "normal"
    assert crowd.list_changes() == [("counterflow", "start"), ("counterflow", "end")]


def test_frozen_image_does_not_end_counterflow():
    crowd = build_crowd(direction=RIGHT)
    crowd.advance_time(3, -1)
    assert crowd.advance_time(6, 0).get_level("") == "warning"


def test_redrawn_direction_ends_its_alert():
    crowd = build_crowd(direction=RIGHT)
    crowd.advance_time(3, -1)
    scene = SceneSettings(alerts={"direction": RIGHT[::-1]})
    assert [event.state for event in crowd.alerts.apply_settings(scene)] == ["end"]


@pytest.mark.parametrize(
    ("per_m2", "first_speed", "is_expected"), [(4, 0.6, True), (4, 0, False), (2, 0.6, False)]
)
def test_stoppage_needs_a_dense_crowd_that_was_moving(per_m2, first_speed, is_expected):
    crowd = build_crowd(per_m2, stoppage_density=3)
    crowd.advance_time(3, first_speed)
    crowd.advance_time(6, lambda time_s: 0.2 * np.cos(np.pi * time_s))
    assert crowd.list_changes() == [("stoppage", "start")] * is_expected


def test_stoppage_ends_when_the_zone_empties():
    crowd = build_crowd(stoppage_density=3)
    crowd.advance_time(3, 0.6)
    crowd.advance_time(5, 0)
    crowd.per_m2 = 0
    assert crowd.advance_time(3, 0).get_level("") == "normal"
    assert crowd.list_changes() == [("stoppage", "start"), ("stoppage", "end")]


@pytest.mark.parametrize(
    ("per_m2", "speeds", "expected"),
    [
        pytest.param(5, compute_turbulent_speeds, "critical", id="turbulent"),
        pytest.param(1, compute_turbulent_speeds, "normal", id="sparse"),
        pytest.param(5, [0.5, 0.5, -0.5, -0.5], "normal", id="steady lanes"),
        pytest.param(5, lambda time_s: 0.5 * (time_s < 3), "normal", id="common stop"),
    ],
)
def test_pressure_alert_needs_turbulence_in_a_dense_crowd(per_m2, speeds, expected):
    crowd = build_crowd(per_m2, lane_count=4, pressure=0.02)
    assert crowd.advance_time(7, speeds).get_level("") == expected


@pytest.mark.parametrize(
    ("alerts", "message"),
    [
        ({"pressure": 0.02}, "calibrate the camera"),
        ({"stoppage_density": 3}, "calibrate the camera"),
        ({"counterflow": 5}, "needs a `direction`"),
        ({"direction": [[0, 0], [0, 0]]}, "the same point"),
    ],
)
def test_motion_alert_that_cannot_work_is_refused(alerts, message):
    with pytest.raises(UserError, match=message):
        check_scene_edit(SceneSettings(), ["alerts"], alerts)


def test_direction_arms_an_uncalibrated_view():
    assert find_unarmed_zones(SceneSettings(alerts={"direction": RIGHT})) == {}
