import pytest
from playwright.sync_api import expect

from edge_agent.assets import DEMO_CLIP
from tests.helpers.agent import EVERYTHING, run_daemon, write_config
from tests.helpers.page import click_button, draw_points, save_form, start_editing
from tests.helpers.pinhole import Pinhole
from tests.helpers.waiting import wait_until
from tests.helpers.walkers import run_self_calibration, simulate_boxes

CAMERA = "/api/cameras/main"


@pytest.fixture
def agent(tmp_path, model):
    camera = {"source": str(DEMO_CLIP), "max_fps": 5, "zones": {"path": {"points": EVERYTHING}}}
    with run_daemon(write_config(tmp_path, cameras={"main": camera}), model) as agent:
        yield agent


def test_drawn_direction_raises_a_counterflow_alert(agent, open_page):
    page = open_page(agent.url)
    start_editing(page, "path")
    click_button(page, "Draw direction")
    draw_points(page, [(0.2, 0.5)])
    click_button(page, "Save")
    expect(page.locator(".error")).to_contain_text("Click the tip")
    draw_points(page, [(0.8, 0.5)])
    page.get_by_label("people against the arrow").fill("1")
    page.get_by_label("hold").fill("0")
    save_form(page)
    zone = agent.send_request(CAMERA).json()["zones"]["path"]
    assert zone["points"] == [list(point) for point in EVERYTHING]
    assert [round(x, 1) for x, _ in zone["alerts"]["direction"]] == [0.2, 0.8]
    click_button(page, "Done")
    expect(page.locator("#zones li", has_text="counterflow")).to_contain_text("warning")
    expect(page.locator("#banners")).to_contain_text("against the set direction")
    metric = b'edge_agent_zone_flow_people_per_minute{camera="main",zone="path"}'
    wait_until(lambda: metric in agent.send_request("/metrics").body)


def test_estimated_floor_is_accepted_with_one_click(agent, open_page, monkeypatch):
    estimate = agent.send_request(f"{CAMERA}/floor-estimate").json()
    assert estimate["calibration"] is None
    assert estimate["message"].startswith("not enough evidence")
    progress = run_self_calibration(simulate_boxes(Pinhole(6, 40), 80)).progress
    assert progress.offer
    monkeypatch.setattr("edge_agent.analytics.camera.CameraPipeline.calibration_progress", progress)
    page = open_page(agent.url)
    expect(page.locator("#events li")).not_to_have_count(0)
    click_button(page, "Review the automatic calibration")
    expect(page.locator("#shapes path.grid")).to_be_visible()
    click_button(page, "Accept estimate")
    wait_until(lambda: agent.get_camera_status()["speed"] is not None)
    assert agent.get_camera_status()["calibration_warning"] is None
    calibration = agent.send_request(CAMERA).json()["calibration"]
    calibration["ground_m"] = [[3 * x, 3 * y] for x, y in calibration["ground_m"]]
    calibration["camera_height_m"] *= 3
    agent.send_request(f"{CAMERA}/calibration", "PUT", calibration)
    expect(page.locator("#banners")).to_contain_text("9.0 times too large")
