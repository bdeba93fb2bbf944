import numpy as np
import pytest

from tests.helpers.agent import LEFT
from tests.helpers.motion import MovingCrowd
from tests.helpers.scenes import CameraHarness

DOOR = {"door": {"points": [[0.5, 1], [0.5, 0]]}}


def get_totals(crowd):
    return [crowd.motion.lines.totals["door", direction] for direction in ("in", "out")]


@pytest.mark.parametrize("fps", [3, 5, 25])
@pytest.mark.parametrize(("speed", "direction"), [(1, 90), (-0.5, 270)])
def test_zone_reports_speed_direction_and_flow(fps, speed, direction):
    crowd = MovingCrowd(fps=fps, zones={"left": {"points": LEFT}})
    motion = crowd.advance_time(2, speed).get_occupancy("left").motion
    assert motion.speed == pytest.approx(abs(speed), rel=0.1)
    assert motion.image_speed == pytest.approx(abs(speed) / 8, rel=0.1)
    assert motion.direction == pytest.approx(direction, abs=5)
    assert motion.flow == pytest.approx(4 * 6 * abs(speed) * 60, rel=0.1)


@pytest.mark.parametrize(
    ("speeds", "expected"),
    [(1, [240, 0]), (-0.5, [0, 120]), ([1, -1], [120, 120]), (0.15, [36, 0])],
)
def test_flux_counts_a_crowd_without_boxes(speeds, expected):
    crowd = MovingCrowd(lines=DOOR)
    rates = crowd.advance_time(10, speeds).result.line_flows["door"]
    assert get_totals(crowd) == pytest.approx(expected, rel=0.1)
    if sum(expected) > 100:
        assert rates.flow == pytest.approx(6 * sum(expected), rel=0.15)
        assert rates.flow_per_m == pytest.approx(rates.flow / 6)


def test_swaying_crowd_crosses_no_line_and_has_no_flow():
    crowd = MovingCrowd(lines=DOOR)
    motion = crowd.advance_time(20, lambda t: 0.25 * np.cos(np.pi * t)).get_occupancy("").motion
    assert get_totals(crowd) == [0, 0]
    assert (motion.flow, motion.direction) == (0, None)


def test_opposing_streams_have_speed_but_no_direction():
    motion = MovingCrowd().advance_time(2, [1, -1]).get_occupancy("").motion
    assert motion.speed == pytest.approx(1, rel=0.15)
    assert motion.direction is None


def test_unsupported_values_are_unknown():
    assert MovingCrowd(fps=2).advance_time(3, 1).get_occupancy("").motion is None
    assert MovingCrowd().advance_time(1, 1, has_moved=True).get_occupancy("").motion is None
    assert MovingCrowd(motion=None).advance_time(1, 1).get_occupancy("").motion is None
    empty = MovingCrowd(per_m2=0).advance_time(1, 1).get_occupancy("")
    assert (empty.motion.speed, empty.motion.direction, empty.pressure) == (None, None, None)
    assert MovingCrowd(per_m2=1).advance_time(1, 1).get_occupancy("").pressure is None
    uncalibrated = MovingCrowd(calibration=None).advance_time(1, 1).get_occupancy("")
    assert (uncalibrated.motion.speed, uncalibrated.pressure) == (None, None)
    assert uncalibrated.motion.direction == pytest.approx(90, abs=5)


def test_motion_alert_at_low_frame_rate_is_an_overload_fault(model, street):
    harness = CameraHarness(model, alerts={"direction": [[0, 0], [1, 0]]})
    prediction = model.predict(street)
    harness.predict = lambda *_: prediction
    assert harness.process_images([street] * 10, step_s=0.6) == "overload"
    assert "motion alerts need 3 frames a second" in harness.camera.state.fault.message
    assert harness.camera.state.get_level("") is None
    assert harness.process_images([street] * 30, step_s=0.2) is None
    assert harness.camera.state.get_level("") == "normal"
