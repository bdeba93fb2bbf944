import csv
import io
from pathlib import Path

import pytest
from playwright.sync_api import expect

from edge_agent.cli import main
from tests.helpers.agent import raise_event, run_daemon, write_config
from tests.helpers.servers import WebhookReceiver
from tests.helpers.site import run_control_room
from tests.helpers.waiting import find_free_port, wait_until

LABEL = "<img src=x>Gate"


def parse_rows(body):
    return list(csv.DictReader(io.StringIO(body.decode("utf-8-sig"))))


@pytest.fixture(scope="module")
def room(tmp_path_factory, model):
    """A control room with a working peer, an unreachable one, and one that is no daemon."""
    directory = tmp_path_factory.mktemp("report")
    camera = {"label": LABEL, "max_fps": 1, "alerts": {"count": [5000]}}
    with (
        run_daemon(write_config(directory, camera), model) as agent,
        WebhookReceiver().start() as other_server,
    ):
        peers = {
            "north": {"url": agent.url},
            "south": {"url": f"http://127.0.0.1:{find_free_port()}"},
            "other": {"url": other_server.url},
        }
        with run_control_room(directory, peers, areas={"hall": {"parts": ["north:main"]}}) as room:
            for event_id in ("seen", "unseen"):
                raise_event(agent, event_id)
            agent.send_request("/api/incidents/seen/acknowledge", "POST", {"note": "=cmd()"})
            wait_until(lambda: room.send_request("/api/history?area=hall").json()["series"])
            wait_until(lambda: agent.send_request("/api/history").json()["series"])
            room.config_path = directory / "room/config.toml"
            yield room


def test_report_covers_the_site_and_names_missing_peers(room):
    rows = parse_rows(room.send_request("/api/report.csv").body)
    rows = {(row["device"], row["kind"]): row for row in rows}
    assert "connection failed" in rows["south", "device"]["missing"]
    assert "not readable" in rows["other", "device"]["missing"]
    camera, area = rows["north", "camera"], rows["room", "area"]
    assert float(camera["minutes_normal"]) > 0 and float(camera["peak_count"]) > 0
    assert float(area["minutes_not_armed"]) > 0 == float(area["minutes_normal"])
    assert (camera["alerts"], camera["unacknowledged"]) == ("2", "1")
    assert camera["acknowledge_max_s"].isdecimal()
    incidents = parse_rows(room.send_request("/api/report-incidents.csv").body)
    assert [row["device"] for row in incidents if row["missing"]] == ["south", "other"]
    assert [row["note"] for row in incidents if row["type"] == "alert"] == ["'=cmd()", ""]


@pytest.mark.parametrize(
    "path", [".html?from=x", "/summary", "/summary?start_s=0&end_s=99999999", ".csv?timezone=%00"]
)
def test_invalid_query_is_refused(room, path):
    assert room.send_request(f"/api/report{path}").status == 400


def test_command_exits_with_3_when_a_peer_is_missing(room, tmp_path, capsys):
    assert main(["report", "--config", str(room.config_path), "--out", str(tmp_path)]) == 3
    output = capsys.readouterr()
    assert "south is missing" in output.err
    assert "MISSING: south" in Path(output.out.splitlines()[0]).read_text()


def test_page_shows_and_saves_the_report(room, open_page, tmp_path):
    page = open_page(f"{room.url}/page/report.html", viewport={"width": 390, "height": 800})
    expect(page.get_by_text("MISSING: south")).to_have_css("font-weight", "600")
    expect(page.locator("td", has_text=f"north / {LABEL}")).to_have_count(2)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    with page.expect_download() as download:
        page.get_by_role("link", name="Save HTML").click()
    download.value.save_as(tmp_path / "saved.html")
    page.get_by_label("Time zone").fill("Nowhere")
    page.get_by_role("button", name="Show report").click()
    expect(page.get_by_role("alert")).to_contain_text("is unknown")
    page.goto((tmp_path / "saved.html").as_uri())
    expect(page.get_by_role("img")).to_have_count(3)
    expect(page.locator("[src], [href], script")).to_have_count(0)
