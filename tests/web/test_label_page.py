import re
import time

import pytest
from playwright.sync_api import expect

from edge_agent.trainer.samples import Label, ModelLabel
from tests.helpers.agent import run_daemon, write_config
from tests.helpers.waiting import wait_until

expect.set_options(timeout=120_000)
LEARNING = {"keep_frames": True, "min_free_memory_mb": 0, "max_temperature_c": 200}


@pytest.fixture
def client(tmp_path, model):
    with run_daemon(write_config(tmp_path, learning=LEARNING), model) as client:
        yield client


def get_screen_position(page, x, y):
    """Return the screen position of a normalized image point."""
    box = page.locator("#board image").bounding_box()
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


def test_dots_are_added_moved_removed_undone_and_saved(client, open_page):
    page = open_page(client.url)
    page.get_by_role("link", name="Teach").click()
    dots = page.locator("#board circle")
    expect(dots.first).to_be_visible()
    expect(page.locator("#state")).to_have_text("the model's suggestion")
    suggested = dots.count()
    assert suggested >= 3

    page.keyboard.press("c")
    expect(dots).to_have_count(0)
    page.keyboard.press("z")
    expect(dots).to_have_count(suggested)
    page.keyboard.press("y")
    expect(dots).to_have_count(0)
    for point in [(0.2, 0.8), (0.5, 0.5), (0.8, 0.2), (0.8, 0.2)]:
        page.mouse.click(*get_screen_position(page, *point))
    page.mouse.move(*get_screen_position(page, 0.2, 0.8))
    page.mouse.down()
    page.mouse.move(*get_screen_position(page, 0.3, 0.7), steps=3)
    page.mouse.up()
    page.keyboard.press("+")
    expect(page.locator("#board")).to_have_attribute("viewBox", "128 96 512 384")
    page.mouse.click(*get_screen_position(page, 0.6, 0.4))
    page.keyboard.press("Enter")
    expect(page.locator("#state")).to_have_text("labelled")

    (sample,) = client.daemon.learning.stores["main"].samples.list_samples()
    saved = [value for point in sample.load_label().points for value in point]
    assert saved == pytest.approx([0.3, 0.7, 0.5, 0.5, 0.6, 0.4], abs=0.005)


def test_training_shows_the_error_before_and_after_and_rolls_back(client, open_page):
    base = "/api/cameras/main/samples"

    def label_next_frame():
        if name := client.send_request(base, "POST", {}).json().get("name"):
            sample = client.send_request(f"{base}/{name}").json()
            if not sample["labelled"]:
                client.send_request(f"{base}/{name}", "PUT", {"points": sample["points"] * 2})
        return (
            sum(sample["labelled"] for sample in client.send_request(base).json()["samples"]) >= 8
        )

    wait_until(label_next_frame)
    page = open_page(f"{client.url}/page/label.html")
    expect(page.locator("#state")).to_be_visible()
    page.get_by_role("button", name="Train now").click()
    expect(page.locator("#outcome")).to_have_text("a new model went live")
    before, after = map(float, page.locator("#errors b").all_text_contents())
    assert after < before
    page.get_by_role("button", name="Roll back").click()
    expect(page.locator("#errors")).to_have_text("The shipped model is live.")


def test_page_loses_no_dots_and_acts_once(client, open_page, street):
    store = client.daemon.learning.stores["main"].samples
    (first,) = wait_until(store.list_samples)
    oldest = store.save_frame(street, 256 * 192, time.time() - 500 * 600 + 900)
    page = open_page(f"{client.url}/page/label.html")
    dots, state = page.locator("#board circle"), page.locator("#state")
    page.on("dialog", lambda dialog: dialog.accept())

    def replace_dots():
        page.keyboard.press("c")
        expect(dots).to_have_count(0)
        page.mouse.dblclick(*get_screen_position(page, 0.5, 0.5))
        expect(dots).to_have_count(1)

    def wait_for_sample(sample):
        expect(page.locator("#board image")).to_have_attribute("href", re.compile(sample.name))

    # A stale window shows the newer dots and does not overwrite them.
    wait_for_sample(first)
    replace_dots()
    first.set_label(Label(by="operator", points=[(0.1, 0.1), (0.2, 0.2)]))
    page.keyboard.press("Enter")
    expect(page.locator("#problem")).to_contain_text("another window")
    expect(dots).to_have_count(2)
    assert len(first.load_label().points) == 2

    # A double click keeps one frame, and Next saves its dots.
    page.locator("#keep").dblclick()
    expect(state).to_have_text("the model's suggestion")
    replace_dots()
    page.locator("#next").click()
    wait_for_sample(oldest)
    assert [len(s.load_label().points) for s in store.list_samples()[1:]] == [2, 1]

    # A frame that has expired does not block the page.
    replace_dots()
    oldest.erase_files()
    page.keyboard.press("Enter")
    expect(page.locator("#problem")).to_contain_text("had expired")
    wait_for_sample(first)

    page.locator("#erase-all").click()
    expect(page.locator("#empty")).to_be_visible()
    assert store.list_samples() == []


def test_frame_that_is_about_to_expire_is_not_offered(client, open_page, street):
    store, now_s = client.daemon.learning.stores["main"].samples, time.time()
    wait_until(store.list_samples)[0].set_label(Label(by="operator", points=[]))
    store.save_frame(street, 256 * 192, now_s - 500 * 600 + 900)
    expected = store.save_frame(street + 1, 256 * 192, now_s - 86_400)
    page = open_page(f"{client.url}/page/label.html")
    expect(page.locator("#board image")).to_be_visible()
    assert expected.name in page.locator("#board image").get_attribute("href")


def test_frames_are_ordered_by_disagreement_and_accept_a_typed_count(client, open_page, street):
    store = client.daemon.learning.stores["main"].samples
    samples = [store.save_frame(street + i, 256 * 192, time.time()) for i in range(3)]
    for sample, disagreement in zip(samples, (1, 9, 5), strict=True):
        sample.set_label(ModelLabel(by="model", points=[(0.5, 0.5)], disagreement=disagreement))
    page = open_page(f"{client.url}/page/label.html")
    expect(page.locator("#dots")).to_have_text("1")
    page.locator("#count").press_sequentially("10")
    page.keyboard.press("Enter")
    wait_until(lambda: samples[1].corrected)
    page.get_by_role("button", name="Nobody here").click()
    wait_until(lambda: samples[2].corrected)
    assert [len(sample.load_label().points) for sample in samples] == [1, 10, 0]
    path = f"/api/cameras/main/samples/{samples[0].name}"
    for body in ({"count": -1}, {"count": 1.5}, {"count": 1, "points": []}):
        assert "not saved" in client.send_request(path, "PUT", body).json()["error"]
