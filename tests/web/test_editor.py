import pytest
from playwright.sync_api import expect

from edge_agent.assets import DEMO_CLIP
from tests.helpers.agent import LEFT, run_daemon, write_config
from tests.helpers.page import click_button, draw_points, save_form, start_editing

CAMERA = "/api/cameras/main"
TRIANGLE = [(0.6, 0.2), (0.9, 0.2), (0.9, 0.8)]


@pytest.fixture
def agent(tmp_path, model):
    camera = {"source": str(DEMO_CLIP), "max_fps": 1}
    cameras = {"main": camera | {"zones": {"left": {"points": LEFT}}}, "yard": camera}
    with run_daemon(write_config(tmp_path, cameras=cameras), model) as agent:
        yield agent


def get_zones(agent):
    return agent.send_request(CAMERA).json()["zones"]


def test_unsaved_mask_is_discarded_only_after_confirmation(agent, open_page):
    page, messages = open_page(f"{agent.url}/live"), []

    def dismiss_dialog(dialog):
        messages.append(dialog.message)
        dialog.dismiss()

    page.on("dialog", dismiss_dialog)
    start_editing(page, "+ Privacy mask")
    page.keyboard.press("Escape")
    click_button(page, "+ Privacy mask")
    assert messages == []
    draw_points(page, TRIANGLE)
    click_button(page, "Done")
    click_button(page, "yard")
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Teach").click(no_wait_after=True)
    expect(page.locator("#shapes .handle")).to_have_count(3)
    assert len(messages) == 4
    assert "Privacy mask: your changes are not saved" in messages[0]
    page.remove_listener("dialog", dismiss_dialog)
    page.on("dialog", lambda dialog: dialog.accept())
    click_button(page, "Done")
    expect(page.locator("#editor")).to_be_hidden()


def test_stale_form_never_overwrites_another_operator_silently(agent, open_page):
    page = open_page(f"{agent.url}/live")
    start_editing(page, "left")

    def save_after_concurrent_edit(level):
        table = {"points": LEFT, "alerts": {"count": [level]}}
        agent.send_request(f"{CAMERA}/zones/left", "PUT", table)
        page.get_by_label("Name").fill("Mine")
        click_button(page, "Save")
        expect(page.locator(".error")).to_contain_text("someone else has changed")
        assert get_zones(agent)["left"]["alerts"]["count"] == [level]

    save_after_concurrent_edit(70)
    click_button(page, "Load their version")
    expect(page.locator("[name=count-busy]")).to_have_value("70")
    save_after_concurrent_edit(80)
    click_button(page, "Overwrite")
    expect(page.get_by_role("button", name="Mine")).to_be_visible()
    assert get_zones(agent)["left"]["alerts"]["count"] == [70]


def test_retried_save_creates_one_zone_and_ids_are_never_reused(agent, open_page):
    def drop_response(route):
        route.fetch()
        route.abort()

    page = open_page(f"{agent.url}/live")
    start_editing(page, "+ Zone")
    draw_points(page, TRIANGLE)
    page.get_by_label("Name").fill("北门")
    page.route("**/zones/*", drop_response, times=1)
    click_button(page, "Save")
    expect(page.locator(".error")).to_contain_text("No answer from the device")
    with page.expect_response(f"**{CAMERA}"):
        pass
    save_form(page)
    (first_id,) = get_zones(agent).keys() - {"left"}

    page.on("dialog", lambda dialog: dialog.accept())
    for name in ("北门", "Delete", "+ Zone"):
        click_button(page, name)
    draw_points(page, TRIANGLE)
    page.get_by_label("Name").fill("南门")
    save_form(page)
    (second_id,) = get_zones(agent).keys() - {"left"}
    assert second_id != first_id


@pytest.mark.parametrize("width", [1280, 390])
def test_banners_and_errors_do_not_move_the_image(agent, open_page, width):
    page = open_page(f"{agent.url}/live", viewport={"width": width, "height": 800})
    start_editing(page, "+ Zone")
    draw_points(page, TRIANGLE)
    script = "e => { const b = e.getBoundingClientRect(); return [b.x, b.y + scrollY, b.width]; }"
    position = page.locator("#shapes").evaluate(script)
    agent.send_request(f"{CAMERA}/alerts", "PUT", {"count": [0.01, 0.02], "hold_s": 0})
    expect(page.locator("#banners p")).to_be_in_viewport()
    page.get_by_label("Name").fill("Hall")
    for name, value in {"area_m2": "0", "count-busy": "9", "count-warning": "3"}.items():
        page.locator(f"[name={name}]").fill(value)
    click_button(page, "Save")
    error = page.locator(".error")
    expect(error).to_contain_text("Floor area: it must be greater than or equal to 0.1.")
    expect(error).to_contain_text("Alert at a number of people: give up to three rising")
    assert page.locator("#shapes").evaluate(script) == position
