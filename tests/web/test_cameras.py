"""Add, test, rotate and remove cameras of a running daemon."""

import base64
import logging
import stat
import tomllib
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from edge_agent.daemon.app import Daemon
from edge_agent.daemon.cameras import rotate_shapes
from edge_agent.daemon.config import CameraSettings, ConfigFile
from tests.helpers.agent import LEFT, Client, run_daemon, write_config
from tests.helpers.network_cameras import send_body, serve_http
from tests.helpers.page import UNKNOWN, click_button
from tests.helpers.pinhole import Pinhole
from tests.helpers.servers import Broker, Subscriber
from tests.helpers.waiting import wait_until

PASSWORD = "s3cret/p@ss"
MAIN = "/api/cameras/main"
MASK = {"kind": "privacy", "points": [[0, 0], [0.3, 0], [0.3, 0.4], [0, 0.4]]}


@pytest.fixture
def source(street):
    """The settings of a snapshot camera on loopback that requires a login."""
    authorization = "Basic " + base64.b64encode(f"viewer:{PASSWORD}".encode()).decode()
    image, frame_indices = cv2.resize(street, (480, 270)), count()

    def send_snapshot(handler):
        if handler.headers["Authorization"] == authorization:
            jpeg = cv2.imencode(".jpg", np.roll(image, next(frame_indices) % 2, axis=1))[1]
            send_body(handler, jpeg.tobytes(), "image/jpeg")
        else:
            handler.send_response(401)
            handler.send_header("WWW-Authenticate", 'Basic realm="camera"')
            handler.end_headers()

    with serve_http(send_snapshot) as address:
        yield {"source": f"http://{address}/still", "username": "viewer", "password": PASSWORD}


@pytest.fixture
def agent(tmp_path, model, source):
    camera = source | {"zones": {"left": {"points": LEFT}}}
    path = write_config(tmp_path, camera, learning={"keep_frames": True})
    with run_daemon(path, model) as agent:
        agent.config_path = path
        yield agent


def read_cameras(agent):
    return tomllib.loads(agent.config_path.read_text())["cameras"]


def test_added_camera_reaches_every_output_and_removal_ends_its_alert(agent, source, caplog):
    caplog.set_level(logging.INFO)
    agent.config_path.chmod(0o644)
    responses = [agent.send_request("/api/cameras", "POST", source | {"id": "gate"})]
    assert responses[0].status == 201
    assert read_cameras(agent)["gate"] == source
    assert stat.S_IMODE(agent.config_path.stat().st_mode) == 0o640
    agent.send_request("/api/cameras/gate/alerts", "PUT", {"count": [0.01], "hold_s": 0})
    wait_until(lambda: agent.get_camera_status("gate")["alerts"])
    wait_until(lambda: agent.send_request("/api/history?camera=gate").json()["series"])
    assert agent.send_request("/api/cameras/gate/samples", "POST", {}).status == 200
    responses += map(agent.send_request, ("/api/status", "/api/cameras/gate", "/metrics"))
    frames = agent.read_frames("/stream.mjpg?camera=gate")
    next(frames)

    assert agent.send_request("/api/cameras/gate", "DELETE").status == 200
    assert len(list(frames)) < 20  # The stream ends.
    assert list(agent.get_status()["cameras"]) == list(read_cameras(agent)) == ["main"]
    assert list(agent.daemon.learning.stores) == ["main"]
    responses.append(agent.send_request("/api/events"))
    events = [event for event in responses[-1].json()["events"] if event["type"] == "alert"]
    assert [event["state"] for event in events] == ["end", "start"]
    assert all(b"s3cret" not in response.body for response in responses)
    assert "s3cret" not in caplog.text

    agent.send_request("/api/cameras", "POST", source | {"id": "gate"})
    assert agent.send_request("/api/cameras/gate/samples").json()["samples"]
    assert agent.send_request("/api/history?camera=gate").json()["series"]


def test_invalid_changes_are_refused_and_leave_the_file_unchanged(agent, source, tmp_path):
    text, address = agent.config_path.read_text(), source["source"].split("/")[2]
    sources = ["gst://videotestsrc", str(agent.config_path), f"file://{tmp_path}", "config.toml"]
    sources += [f"udp://{address}", "csi://0 ! fakesink", f"http://u:s3cret/x@{address}", ""]
    bodies = [{"source": value} for value in sources]
    bodies += [source | {key: str(agent.config_path)} for key in ("password_file", "ca_file")]
    for body in [*bodies, source | {"rotate": 45}]:
        for path, extra in (("/api/source-test", {}), ("/api/cameras", {"id": "gate"})):
            response = agent.send_request(path, "POST", body | extra)
            assert (response.status, bool(response.json()["problems"])) == (400, True)
            assert b"s3cret" not in response.body
    for name in ("main", "MAIN", "../gate"):
        assert agent.send_request("/api/cameras", "POST", source | {"id": name}).status == 400
    assert agent.send_request(f"{MAIN}/rotate", "PUT", {}).status == 400
    assert "only camera" in agent.send_request(MAIN, "DELETE").json()["error"]
    assert agent.config_path.read_text() == text


def test_privacy_mask_covers_the_same_pixels_after_rotation(agent):
    agent.wait_for_count()
    sample = agent.send_request(f"{MAIN}/samples", "POST", {}).json()["name"]
    agent.send_request(f"{MAIN}/masks/window", "PUT", MASK)
    stored_image = agent.send_request(f"{MAIN}/samples/{sample}.jpg").image()
    for rotate in (90, 270, 180, 0):
        assert agent.send_request(f"{MAIN}/rotate", "PUT", {"rotate": rotate}).status == 200
        wait_until(lambda: agent.get_camera_status()["frame_size"])
        image = np.rot90(agent.send_request("/snapshot.jpg?view=plain").image(), rotate // 90)
        assert image.shape == (270, 480, 3)
        assert image[10:95, 10:130].std(axis=(0, 1)).max() < 2
        assert image[150:, 200:].std() > 10
        is_different = agent.send_request(f"{MAIN}/samples/{sample}.jpg").image() != stored_image
        # The mask's edge is rounded to pixels anew, which changes the JPEG blocks around it.
        is_different[80:130, :162] = is_different[:130, 126:162] = False
        assert not is_different.any()
    assert read_cameras(agent)["main"]["masks"]["window"] == MASK


def test_lines_and_calibration_are_rotated():
    table = {
        "lines": {"door": {"points": [[0.1, 0.2], [0.7, 0.2]]}},
        "calibration": {"points": [[0.3, 0.9]], "frame_size": [16, 9]},
    }
    assert rotate_shapes(table, -270) == {
        "lines": {"door": {"points": [[0.8, 0.1], [0.8, 0.7]]}},
        "calibration": {"points": [[0.1, 0.3]], "frame_size": [9, 16]},
    }


def test_counterflow_directions_are_rotated():
    def build_table(direction):
        return {
            "alerts": {"direction": direction},
            "zones": {"ramp": {"points": [], "alerts": {"direction": [*direction]}}},
        }

    rotated = rotate_shapes(build_table([[0.1, 0.2], [0.7, 0.2]]), 90)
    assert rotated == build_table([[0.8, 0.1], [0.8, 0.7]])


def test_rotation_keeps_the_fitted_camera_height(agent):
    camera = Pinhole(height_m=6, tilt_deg=35)
    agent.send_request(f"{MAIN}/calibration", "PUT", camera.calibration(camera.square(4)))
    # The calibration is for 4:3 frames, and the camera's are 16:9.
    wait_until(lambda: agent.get_fault_kind() == "calibration")
    assert "shape" in agent.send_request(f"{MAIN}/rotate", "PUT", {"rotate": 90}).json()["error"]
    table = read_cameras(agent)["main"]
    for degrees in (90, 180, 270):
        floor = CameraSettings(**rotate_shapes(table, degrees)).floor
        assert floor.camera_height_m == pytest.approx(6, rel=0.01)


def test_mqtt_follows_added_and_removed_cameras(tmp_path, model, source):
    with Broker(tmp_path) as broker:
        broker.start()
        path = write_config(tmp_path, source, mqtt=broker.get_settings())
        with Subscriber(broker) as subscriber, run_daemon(path, model) as agent:
            agent.send_request("/api/cameras", "POST", source | {"id": "gate"})
            wait_until(lambda: "ok" in subscriber.list_payloads("gate/health"))
            agent.send_request("/api/cameras/gate", "DELETE")
            wait_until(lambda: subscriber.list_payloads("gate/health")[-1] == "")


def test_concurrent_changes_keep_file_and_daemon_consistent(agent, source):
    def change_camera(name):
        path = f"/api/cameras/{name}"
        return [
            agent.send_request("/api/cameras", "POST", source | {"id": name}).status,
            agent.send_request(f"{path}/rotate", "PUT", {"rotate": 180}).status,
            agent.send_request("/api/status").status,
            agent.send_request(path, "DELETE").status,
        ]

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(change_camera, "abcdefgh")) == [[201, 200, 200, 200]] * 8
    assert list(agent.wait_for_count()["cameras"]) == list(read_cameras(agent)) == ["main"]


def test_command_line_source_is_rotated_but_takes_no_second_camera(
    tmp_path, model, source, monkeypatch
):
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path))
    file = ConfigFile.for_source(source["source"], web={"port": 0})
    with Daemon(file, model) as daemon:
        client, [name] = Client(daemon.url), daemon.device.cameras
        response = client.send_request("/api/cameras", "POST", source | {"id": "gate"})
        assert "--source" in response.json()["error"]
        client.send_request(f"/api/cameras/{name}/rotate", "PUT", {"rotate": 90})
    assert file.load().cameras[name].rotate == 90


@pytest.mark.parametrize("width", [1280, 390])
def test_page_tests_adds_rotates_and_removes_a_camera(agent, source, open_page, width):
    page = open_page(agent.url, viewport={"width": width, "height": 844})
    dialog = page.locator("dialog")
    click_button(page, "Add camera")
    dialog.get_by_label("Name", exact=True).fill("North <gate>")
    dialog.get_by_label("Address").fill(source["source"])
    dialog.get_by_label("User name").fill("viewer")
    dialog.get_by_label("Password").fill("wrong")
    click_button(dialog, "Test")
    expect(dialog).to_contain_text("refused the login")
    dialog.get_by_label("Password").fill(PASSWORD)
    click_button(dialog, "Test")
    expect(dialog).to_contain_text("Connected, 480")
    click_button(dialog, "Add")
    expect(page.locator("#cameras [aria-pressed=true]")).to_have_text("North <gate>")
    expect(page.locator("#count")).not_to_have_text(UNKNOWN)
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    click_button(page, "main")
    click_button(page, "Settings")
    dialog.get_by_label("Rotation").select_option("90")
    click_button(dialog, "Save")
    expect(page.locator("#health")).to_contain_text("270\N{MULTIPLICATION SIGN}480")
    expect(dialog).to_be_hidden()
    click_button(page, "Settings")
    expect(dialog.get_by_label("Rotation")).to_have_value("90")
    page.once("dialog", lambda confirmation: confirmation.dismiss())
    click_button(dialog, "Remove camera")
    assert "main" in read_cameras(agent)
    page.once("dialog", lambda confirmation: confirmation.accept())
    click_button(dialog, "Remove camera")
    expect(page.locator("#cameras button")).to_have_text(["North <gate>"])
    assert "main" not in read_cameras(agent)
