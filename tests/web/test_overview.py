from playwright.sync_api import expect

from tests.helpers.agent import run_daemon, write_config
from tests.helpers.page import UNKNOWN, click_button
from tests.helpers.site import ScriptedPeer, build_camera_status, run_control_room

COUNT_TONES_SCRIPT = """() => {
    window.toneCount = 0;
    const start = OscillatorNode.prototype.start;
    OscillatorNode.prototype.start = function (time) { toneCount++; start.call(this, time); };
}"""
MARKUP = "<img src=x onerror=document.title=1>"


def wait_for_tone(page):
    page.evaluate("toneCount = 0")
    page.wait_for_function("() => toneCount > 0")


def test_peer_alarm_is_heard_and_acknowledged_and_a_lost_daemon_is_announced(
    open_page, tmp_path, model
):
    alerts = {"count": [1000], "hold_s": 0, "forecast_s": 0}
    path = write_config(tmp_path, {"label": "Gate", "max_fps": 1, "alerts": alerts})
    with run_daemon(path, model) as north:
        with run_control_room(tmp_path, {"north": {"url": north.url}}) as room:
            page = open_page(room.url, viewport={"width": 390, "height": 700})
            expect(page.locator("#headline")).to_have_text("All normal")
            expect(page.locator("#tiles img")).to_have_js_property("naturalWidth", 480)
            expect(page.locator("#devices")).to_contain_text("model fast")
            page.evaluate(COUNT_TONES_SCRIPT)
            click_button(page, "Sound is blocked")
            expect(page.locator("#enable-sound")).to_be_hidden()

            levels = alerts | {"count": [0.01, 0.02, 0.03]}
            assert north.send_request("/api/cameras/main/alerts", "PUT", levels).status == 200
            row = page.locator("#alarms li")
            expect(row).to_contain_text(["Gate reached critical"])
            expect(row).to_be_in_viewport()
            expect(page).to_have_title("Critical: north · Gate · edge-agent")
            wait_for_tone(page)
            assert page.evaluate("document.documentElement.scrollWidth") <= 390
            page.locator("#note").fill("Stewards sent")
            click_button(page, "Acknowledge")
            expect(row).to_contain_text("acknowledged by")
            expect(page.locator("#silence")).to_be_hidden()
            incidents = north.send_request("/api/incidents").json()["incidents"]
            assert [i["acknowledgement"]["note"] for i in incidents] == ["Stewards sent"] * 3
        expect(page).to_have_title("CONNECTION LOST · edge-agent")
        expect(page.locator("#tiles .caption b")).to_have_text(UNKNOWN)
        expect(page.locator("#tiles img")).to_be_hidden()
        wait_for_tone(page)


def test_wall_fits_forty_cameras_and_shows_a_peers_markup_as_text(open_page, tmp_path):
    with ScriptedPeer() as remote:
        remote.cameras = {f"c{index}": build_camera_status(MARKUP) for index in range(40)}
        for index in range(15):
            remote.raise_event(f"a{index}", camera=f"c{index}", name="busy", message=MARKUP)
        remote.raise_event("worst", camera="c39", name="critical")
        areas = {"hall": {"parts": ["north:c0", "north:c1/door"]}}
        with run_control_room(tmp_path, {"north": {"url": remote.url}}, areas=areas) as room:
            page = open_page(f"{room.url}/?wall=1", viewport={"width": 1280, "height": 720})
            expect(page.locator("#tiles li")).to_have_count(40)
            expect(page.locator("#tiles li").last).to_be_in_viewport(ratio=0.99)
            assert page.evaluate("document.documentElement.scrollHeight") <= 720
            rows = page.locator("#alarms li")
            expect(rows.first).to_contain_text("worst text")
            expect(rows.nth(1)).to_contain_text(MARKUP)
            expect(page.locator("#overflow")).to_contain_text("more below")
            assert page.locator("img[src=x]").count() == 0
            click_button(rows.first, "Acknowledge")
            expect(rows.first).to_contain_text("acknowledged by")
            expect(page.locator("#areas b")).to_have_text("10")
            page.locator("#areas button").click()
            expect(page.locator("#chart .series")).to_be_attached()
