from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.state import CameraState
from edge_agent.capture.frame import Fault
from edge_agent.outputs.annotations import draw_annotations
from edge_agent.outputs.overlay import backdrop, draw_view
from tests.helpers.agent import LEFT
from tests.helpers.motion import MovingCrowd

NOW = datetime(2027, 1, 2, tzinfo=UTC)


def draw_state(state, now=NOW, size_wh=(640, 360)):
    return draw_annotations(backdrop(size_wh), state, "main", now)


def count_red_pixels(image):
    return np.count_nonzero((image == (90, 80, 255)).all(axis=2))


@pytest.fixture(scope="module")
def state():
    zone = {"points": LEFT, "alerts": {"count": [1, 2, 3], "hold_s": 0}}
    return MovingCrowd(zones={"left": zone}).advance_time(1, 1)


def test_zones_are_drawn_only_with_a_camera_id(state):
    assert count_red_pixels(draw_view(state, "overlay", 512, camera_id="main")) > 500
    assert count_red_pixels(draw_view(state, "overlay", 512)) == 0
    assert draw_view(state, "plain", 512, camera_id="main") is state.result.image


def test_walking_people_get_arrows(state):
    without_arrows = replace(state, result=replace(state.result, walkers=None))
    assert draw_view(state, "heat", 512).min() == 0 < draw_view(without_arrows, "heat", 512).min()


def test_fault_time_and_live_alert_are_shown_without_an_image(state):
    offline = replace(state, result=None, fault=Fault("offline", ""))
    image = draw_state(offline)
    assert (image != draw_state(replace(offline, fault=Fault("frozen", "")))).any()
    assert (image != draw_state(replace(offline, alerts=()))).any()
    assert (image != draw_state(offline, NOW.replace(second=1))).any()


@pytest.mark.parametrize(("label", "is_drawn"), [("Hall?", True), ("ประตู", False), ("A 😀", False)])
def test_name_with_a_missing_glyph_falls_back_to_the_id(label, is_drawn):
    named, unnamed = (draw_state(CameraState(SceneSettings(label=text))) for text in (label, ""))
    assert (named != unnamed).any() == is_drawn


def test_tiny_image_can_be_annotated(state):
    assert draw_state(state, size_wh=(4, 3)).shape == (3, 4, 3)
