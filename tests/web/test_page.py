import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from edge_agent.assets import DEMO_CLIP
from edge_agent.daemon.config import load_config
from tests.helpers.agent import LEFT, run_command, run_daemon, write_config
from tests.helpers.page import UNKNOWN, click_button, draw_points, save_form, start_editing
from tests.helpers.pinhole import Pinhole
from tests.helpers.waiting import find_free_port, wait_until

SLOW_CAMERA = {"max_fps": 3}


def test_demo_stream_and_count_update(open_page):
    with run_command("demo", "--port", 0) as agent:
        page = open_page(agent.url)
        expect(page.locator("#tiles li")).to_have_count(3)
        expect(page.locator("#areas")).to_contain_text("Both paths")
        click_button(page.locator("#alarms li", has_text="Both paths").first, "Acknowledge")
        wait_until(lambda: b'"via"' in agent.send_request("/api/incidents?camera=crossing").body)
        page.close()
        page = open_page(f"{agent.url}/#campus")
        count, images = page.locator("#count"), set()
        expect(count).not_to_have_text(UNKNOWN)
        expect(count).not_to_have_text(count.text_content())
        capture_script = """() => { const c = document.createElement("canvas");
            c.getContext("2d").drawImage(document.getElementById("stream"), 0, 0, 300, 150);
            return c.toDataURL(); }"""
        wait_until(lambda: images.add(page.evaluate(capture_script)) or len(images) > 3)
        expect(page.locator("#zones")).to_contain_text("Junction")
        expect(page.locator("#chart .series").first).to_be_attached()
        expect(page.locator("#chart .gap").first).to_be_attached()
        expect(page.locator("#health")).to_contain_text("onnxruntime, INT8")
    expect(page.locator("#banners")).to_contain_text("No answer from the device")
    expect(count).to_have_text(UNKNOWN)


def test_drawn_zone_raises_alert_and_can_be_deleted(open_page, tmp_path, model):
    path, name = write_config(tmp_path, SLOW_CAMERA), "<img src=x> Café"
    path.write_text("# My comment\n" + path.read_text())
    with run_daemon(path, model) as agent:
        page = open_page(agent.url)
        start_editing(page, "+ Zone")
        page.get_by_label("Name").fill(name)
        page.get_by_role("button", name="Save").click()
        expect(page.locator(".error")).to_contain_text("Click 3 more points")
        draw_points(page, [(0.008, 0.1), (0.95, 0.1), (0.95, 0.95), (0.05, 0.95)])
        for field, value in {"count-busy": "0.01", "count-warning": "0.02", "hold_s": "0"}.items():
            page.locator(f"[name={field}]").fill(value)
        save_form(page)
        expect(page.locator("#banners")).to_contain_text(f"{name} reached warning")
        expect(page.locator("#events")).to_contain_text(f"{name} reached busy")
        ((zone_id, zone),) = load_config(path).cameras["main"].zones.items()
        assert zone_id.startswith("img-src-x-cafe-")
        assert zone.points[0] == pytest.approx((0, 0.1), abs=0.005)
        assert path.read_text().startswith("# My comment\n")

        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name=name).click()
        page.get_by_role("button", name="Delete").click()
        expect(page.locator("#banners")).to_be_empty()
        assert not load_config(path).cameras["main"].zones


def test_calibrating_gives_people_per_square_metre(open_page, tmp_path, model):
    camera = Pinhole(7, 35)
    with run_daemon(write_config(tmp_path, SLOW_CAMERA), model) as agent:
        page = open_page(agent.url)
        start_editing(page, "Calibration")
        draw_points(page, camera.see(camera.square(6)).tolist())
        page.get_by_label("from 1 to 2").fill("6")
        page.get_by_label("from 2 to 3").fill("6")
        save_form(page)
        expect(page.locator("#densities")).to_contain_text("densest spot")
        height_m = agent.send_request("/api/cameras/main").json()["fitted_camera_height_m"]
    assert height_m == pytest.approx(7, abs=0.3)


def test_phone_layout_supports_login_drawing_and_fault_banners(open_page, tmp_path, model):
    cameras = {
        "main": {"source": str(DEMO_CLIP), **SLOW_CAMERA},
        "yard": {"source": f"rtsp://127.0.0.1:{find_free_port()}"},
    }
    with run_daemon(
        write_config(tmp_path, cameras=cameras, web={"password": "12345678"}), model
    ) as agent:
        page = open_page(
            f"{agent.url}/live",
            viewport={"width": 360, "height": 740},
            has_touch=True,
            is_mobile=True,
            http_credentials={"username": "me", "password": "12345678"},
        )
        start_editing(page, "+ Line")
        draw_points(page, [(0.5, 0.2), (0.5, 0.8)], touch=True)
        page.get_by_label("Name").fill("Door")
        save_form(page)
        page.get_by_role("button", name="Done").click()
        expect(page.locator("#zones")).to_contain_text("Door")
        expect(page.locator("#banners")).to_contain_text("yard: no picture")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.get_by_role("button", name="yard").click()
        expect(page.locator("#count")).to_have_text(UNKNOWN)


def test_cross_origin_page_cannot_read_or_write(open_page, tmp_path, model):
    (tmp_path / "site").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    request_script = """async (url) => {
        const succeeds = (promise) => promise.then(() => true, () => false);
        const image = Object.assign(new Image(), { src: `${url}/snapshot.jpg` });
        return Promise.all([
            image.decode(),
            fetch(`${url}/api/status`),
            fetch(`${url}/api/cameras/main/zones/left`, { method: "DELETE" }),
        ].map(succeeds));
    }"""
    path = write_config(tmp_path, SLOW_CAMERA | {"zones": {"left": {"points": LEFT}}})
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site, run_daemon(path, model) as agent:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        agent.wait_for_count()
        outcomes = open_page(f"http://127.0.0.1:{site.server_port}").evaluate(
            request_script, agent.url
        )
        site.shutdown()
        assert outcomes == [False] * 3
        assert "left" in agent.get_camera_status()["zones"]
        assert open_page(agent.url).evaluate(request_script, agent.url) == [True] * 3


def test_page_renders_nulls_and_the_current_alert_value(open_page, tmp_path, model):
    shapes = {"zones": {"left": {"points": LEFT}}, "lines": {"door": {"points": LEFT[:2]}}}
    with run_daemon(write_config(tmp_path, SLOW_CAMERA | shapes), model) as agent:
        status, page = agent.wait_for_count(), open_page(agent.url)
        camera = status["cameras"]["main"]
        zone = camera["zones"]["left"]
        for region in (camera, zone):
            region |= {"level": None, "not_armed": "calibrate the camera"}
        camera["lines"]["door"] |= {"in": None, "out": None, "not_counted": "too few frames"}
        page.route("**/api/status", lambda route: route.fulfill(json=status))
        expect(page.locator("#zones")).to_contain_text(
            f"door{UNKNOWN} in{UNKNOWN} outToo few frames."
        )
        expect(page.locator("#level")).to_have_text("Not armed")
        expect(page.locator("#zones .pill")).to_have_text("Not armed")
        expect(page.locator("#zones")).to_contain_text("Calibrate the camera.")
        expect(page.locator("#cameras .dot")).to_have_attribute("data-level", "unarmed")

        zone |= {"level": "normal", "not_armed": None}
        expect(page.locator("#level")).to_have_text("zones normal")
        zone["level"] = None
        expect(page.locator("#level")).to_have_text("unknown")

        alert = {"type": "alert", "name": "critical", "zone": "left", "measure": "count"}
        camera["alerts"] = [alert | {"message": "left reached critical: 50 people"}]
        for count, text in ((82, "82 people"), (None, "unknown")):
            zone |= {"level": "critical", "count": count}
            expect(page.locator("#banners")).to_have_text(f"left reached critical: now {text}")
        expect(page.locator("#level")).to_have_text("critical")

        # `open_page` fails the test on a negative <rect> width.
        expect(page.locator("#chart .gap").first).to_be_attached()
        page.locator("#chart").evaluate("chart => { chart.style.width = '10px'; }")
        page.locator("#measure").select_option("density")
