import numpy as np
import pytest

from edge_agent.analytics.settings import CalibrationSettings
from edge_agent.daemon.stored_walks import StoredWalks, open_self_calibration
from tests.helpers.pinhole import Pinhole
from tests.helpers.walkers import compute_area_m2, run_self_calibration, simulate_boxes

CAMERA = Pinhole(6, 40)


@pytest.fixture(scope="module")
def frames():
    return simulate_boxes(CAMERA, 80)


@pytest.fixture
def open_stored(tmp_path, monkeypatch):
    monkeypatch.setattr("threading.Thread.start", lambda thread: thread.run())
    path = tmp_path / "walks.json"
    return lambda rotate=0: open_self_calibration(path, rotate, discard_stored=False)


@pytest.mark.parametrize("camera", [Pinhole(3, 20), CAMERA, Pinhole(15, 30, 2500)], ids=str)
def test_estimated_area_is_within_a_quarter(camera):
    offer = run_self_calibration(simulate_boxes(camera, 140)).progress.offer
    floor = offer.calibration.fit_floor()
    assert compute_area_m2(floor, camera.see(camera.square(3))) == pytest.approx(9, rel=0.25)
    first, second = (
        floor.project_feet_to_floor(*line[0]) for line in np.array(offer.list_grid_lines())[:2]
    )
    assert np.subtract(second, first) == pytest.approx((1, 0), abs=0.05)


@pytest.mark.parametrize("case", ["few people", "standing", "one direction", "random sizes"])
def test_insufficient_evidence_gives_no_offer(frames, case):
    if case == "few people":
        frames = frames[:50]
    elif case == "standing":
        frames = [frames[50]] * 200
    elif case == "one direction":
        frames = simulate_boxes(Pinhole(15, 20, 2500), 80, headings=[0])
    else:
        errors = np.zeros((4000, 4))
        errors[:, 1] = np.repeat(np.random.default_rng(0).choice([-1, 0.4], 40), 100)
        frames = simulate_boxes(CAMERA, 40, box_errors=errors)
    progress = run_self_calibration(frames).progress
    assert progress.offer is None
    assert progress.message.startswith("not enough evidence")


def test_calibration_in_feet_is_questioned(frames):
    progress, values = run_self_calibration(frames).progress, CAMERA.calibration(CAMERA.square(4))
    assert progress.describe_disagreement(CalibrationSettings(**values)) is None
    values["ground_m"] = (np.array(values["ground_m"]) * 3.28).tolist()
    assert "too large" in progress.describe_disagreement(CalibrationSettings(**values))


def test_stored_walks_are_used_only_for_the_same_view(frames, open_stored, tmp_path):
    walk_count = run_self_calibration(frames, open_stored()).progress.walk_count
    stored = StoredWalks.load(tmp_path / "walks.json")
    assert open_stored().progress.offer is None
    restarted = run_self_calibration(frames[:70], open_stored()).progress
    assert restarted.offer
    assert restarted.walk_count > walk_count
    for rotate, boxes in ((90, frames), (0, simulate_boxes(Pinhole(6, 30), 20))):
        stored.save(tmp_path / "walks.json")
        progress = run_self_calibration(boxes[:70], open_stored(rotate)).progress
        assert 0 < progress.walk_count < 60
        assert progress.offer is None


def test_damaged_file_restarts_the_collection(frames, open_stored, tmp_path, caplog):
    (tmp_path / "walks.json").write_text("{")
    assert run_self_calibration(frames, open_stored()).progress.offer
    assert "self-calibration starts again" in caplog.text
