"""Lost visibility and a wrong rotation, with the real model."""

from functools import partial
from itertools import islice

import cv2
import numpy as np
import pytest

from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.view_check import ViewCheck
from edge_agent.assets import DEMO_CLIP
from edge_agent.capture.images import list_files, read_image
from edge_agent.capture.video import read_video
from edge_agent.common.array_file import ArrayFile
from tests.helpers.agent import LEFT
from tests.helpers.scenes import DEGRADATIONS, CameraHarness, add_noise, degrade_left_half
from tests.helpers.waiting import wait_until

RIGHT = [[0.6, 0], [1, 0], [1, 1], [0.6, 1]]
LEFT_ZONE = {"left": {"points": LEFT}}


@pytest.fixture(scope="module")
def crowd(samples, model):
    images = map(read_image, list_files(samples / "shanghaitech"))
    return next(i for i in images if i.shape[1] == 1024 and 60 < model.predict(i).count < 300)


@pytest.mark.parametrize(
    ("kind", "step_s"),
    [("blur", 2), ("blur", 3600), ("haze", 3600), ("darkness", 2), ("glare", 2), ("pixelation", 2)],
)
def test_fault_precedes_count_loss_and_keeps_alert(model, crowd, kind, step_s):
    clear_count = model.predict(crowd).count
    alerts = {"count": [0.6 * clear_count], "hold_s": 0}
    harness = CameraHarness(model, alerts=alerts, frozen_after_s=0)
    harness.process_images([crowd])
    for strength in np.linspace(0.1, 1, 10):
        fault_kind = harness.process_images([DEGRADATIONS[kind](crowd, strength)], step_s)
        assert fault_kind or harness.result.zones[""].count > 0.7 * clear_count
    assert harness.process_images([crowd] * 3) is None
    assert [event.state for event in harness.events if event.type == "alert"] == ["start"]


@pytest.mark.parametrize(
    "degrade",
    [DEGRADATIONS["blur"], lambda image, _: np.full_like(image, 140)],
    ids=["blur", "opaque"],
)
def test_sudden_loss_over_one_zone_leaves_the_other_counted(model, crowd, degrade):
    zones = {"left": {"points": LEFT, "label": "Exit"}, "right": {"points": RIGHT}}
    harness = CameraHarness(model, zones=zones)
    harness.process_images([crowd])
    image = partial(degrade_left_half, degrade)(crowd, 1)
    for step_s in (0.04, 5, 5):
        assert harness.process_images([image], step_s) == "degraded"
        counts = {name: zone.count for name, zone in harness.result.zones.items()}
        assert counts[""] is counts["left"] is None
        assert counts["right"] > 0
    assert "over Exit" in harness.camera.state.fault.message


@pytest.mark.parametrize("kind", ["glare", "noise", "darkness"])
def test_severe_loss_over_half_of_a_busy_view_is_a_fault(model, samples, kind):
    first, second = map(read_image, list_files(samples / "mall")[:2])
    harness = CameraHarness(model, zones=LEFT_ZONE)
    harness.process_images([first])
    assert (
        harness.process_images([degrade_left_half(DEGRADATIONS[kind], second, 0.8)]) == "degraded"
    )


@pytest.fixture
def restart_camera(model, crowd, tmp_path):
    """Return a function that starts a camera whose previous run saw `crowd` clearly."""
    path = tmp_path / "visibility.safetensors"
    CameraHarness(model, visibility_file=ArrayFile(path)).process_images([crowd])
    wait_until(path.exists)
    return lambda: CameraHarness(model, visibility_file=ArrayFile(path), zones=LEFT_ZONE)


def test_loss_that_began_during_a_restart_is_a_fault(model, crowd, restart_camera):
    image = degrade_left_half(DEGRADATIONS["blur"], crowd, 1)
    assert CameraHarness(model, zones=LEFT_ZONE).process_images([image]) is None
    harness = restart_camera()
    assert harness.process_images([image]) == "degraded"
    assert harness.process_images([crowd] * 3) is None


def test_confirming_the_view_discards_the_stored_reference(crowd, restart_camera):
    harness = restart_camera()
    harness.camera.reset_references()
    assert harness.process_images([degrade_left_half(DEGRADATIONS["blur"], crowd, 1)]) is None


def test_other_clear_view_after_a_restart_is_no_fault(crowd, street, restart_camera):
    assert restart_camera().process_images([cv2.resize(street, crowd.shape[1::-1])]) is None


def test_scene_that_empties_at_dusk_ends_alert_without_fault(model):
    frames = [frame.image for frame in islice(read_video(DEMO_CLIP), 0, None, 12)]
    empty = np.median(frames, axis=0).astype(np.uint8)
    harness = CameraHarness(model, alerts={"count": [2], "hold_s": 0})
    images = [*frames[:4], empty, *(cv2.convertScaleAbs(empty, alpha=a) for a in (0.8, 0.6, 0.5))]
    harness.process_images(add_noise(image, seed, 1) for seed, image in enumerate(images))
    assert [(e.type, e.state) for e in harness.events] == [("alert", "start"), ("alert", "end")]


def test_view_that_is_blurred_from_the_start_is_degraded_until_confirmed(model, street):
    harness, image = CameraHarness(model), DEGRADATIONS["blur"](street, 0.5)
    assert harness.process_images([image]) == "degraded"
    harness.camera.reset_references()
    assert harness.process_images([image]) is None


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
def test_rotation_fault_names_the_clockwise_correction(model, samples, rotate):
    upright = read_image(list_files(samples / "mall")[0])
    image = np.ascontiguousarray(np.rot90(upright, rotate // 90))
    harness = CameraHarness(model)
    assert harness.process_images([image] * 3) == ("rotated" if rotate else None)
    if rotate:
        assert f"rotate = {rotate} " in harness.camera.state.fault.message
        assert harness.result.zones[""].count is None


def test_rotation_fault_adds_to_the_configured_rotation(model, samples):
    class RotatedScene(SceneSettings):
        rotate: int = 270

    image = cv2.rotate(read_image(list_files(samples / "mall")[0]), cv2.ROTATE_180)
    check, prediction = ViewCheck(), model.predict(image)
    for now_s in range(3):
        view_fault = check.detect_fault(image, RotatedScene(), prediction, {}, model.predict, now_s)
    assert "rotate = 90 " in view_fault.fault.message
