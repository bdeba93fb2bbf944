import csv
from contextlib import ExitStack, closing
from itertools import islice

import cv2
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from edge_agent.assets import DEMO_CLIP
from edge_agent.daemon.config import load_config
from edge_agent.web import stream_routes
from tests.helpers.agent import LEFT, run_daemon, write_config
from tests.helpers.history import NOON_S, SimulatedHistory, build_status
from tests.helpers.waiting import wait_until

ZONE = "/api/cameras/main/zones/left"


@pytest.fixture
def agent(tmp_path, model):
    with run_daemon(write_config(tmp_path, {"zones": {"left": {"points": LEFT}}}), model) as agent:
        agent.wait_for_count()
        yield agent


def count_rendered_frames(agent):
    return sum(feed.rendered_count for feed in agent.daemon.streams.feeds.values())


def count_processed_frames(agent):
    frames = agent.get_camera_status()["frames"]
    return frames["inferred"] + frames["reused"]


def test_status_health_and_metrics(agent):
    status = agent.get_status()
    assert (status["backend"], status["precision"]) == ("onnxruntime", "int8")
    assert status["frame_age_ms"] > 0
    assert agent.send_request("/healthz").status == 200
    families = text_string_to_metric_families(agent.send_request("/metrics").body.decode())
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert samples["edge_agent_zone_people"].labels == {"camera": "main", "zone": "left"}
    assert samples["edge_agent_camera_up"].value == 1
    assert "edge_agent_people_per_square_meter" not in samples


def test_frames_are_rendered_once_and_only_on_demand(agent):
    wait_until(lambda: count_processed_frames(agent) > 3)
    assert count_rendered_frames(agent) == 0
    before = count_processed_frames(agent)
    with ExitStack() as stack:
        viewers = [stack.enter_context(closing(agent.read_frames())) for _ in range(5)]
        images = list(islice(zip(*viewers, strict=True), 8))
    assert len({row[0] for row in images}) > 1
    assert count_rendered_frames(agent) <= count_processed_frames(agent) - before + 2
    wait_until(lambda: agent.daemon.streams.viewer_count == 0)
    rendered_count, before = count_rendered_frames(agent), count_processed_frames(agent)
    wait_until(lambda: count_processed_frames(agent) > before + 5)
    assert count_rendered_frames(agent) <= rendered_count + 1


def test_stalled_viewer_blocks_no_other_and_is_disconnected(agent, monkeypatch):
    monkeypatch.setattr(stream_routes, "_WRITE_TIMEOUT_S", 600)
    with agent.open_stalled_viewer(), closing(agent.read_frames()) as frames:
        assert len(set(islice(frames, 20))) > 5
        monkeypatch.setattr(stream_routes, "_WRITE_TIMEOUT_S", 0.5)
        frames.close()
        wait_until(lambda: agent.daemon.streams.viewer_count == 1)
        with agent.open_stalled_viewer():
            wait_until(lambda: agent.daemon.streams.viewer_count == 2)
            wait_until(lambda: agent.daemon.streams.viewer_count == 1)


def test_viewers_past_the_limit_are_refused(agent, monkeypatch):
    monkeypatch.setattr(stream_routes, "MAX_VIEWERS", 1)
    with agent.open_stalled_viewer():
        wait_until(lambda: agent.daemon.streams.viewer_count == 1)
        assert agent.send_request("/stream.mjpg").status == 503


def test_privacy_mask_applies_to_the_next_snapshot(agent):
    assert agent.send_request("/snapshot.jpg?view=plain").image()[:, :360].std() > 20
    agent.send_request("/api/cameras/main/masks/window", "PUT", {"kind": "privacy", "points": LEFT})
    assert agent.send_request("/snapshot.jpg?view=plain").image()[:, :360].std() < 1
    assert agent.send_request("/snapshot.jpg?caption=0").image()[:, :280].std() < 1


def test_heat_only_camera_serves_no_pixels(tmp_path, model, street):
    cv2.imwrite(str(tmp_path / "still.png"), street)
    with run_daemon(
        write_config(tmp_path, {"source": "still.png", "heat_only": True}), model
    ) as agent:
        agent.wait_for_count()
        views = [
            agent.send_request(f"/snapshot.jpg?view={v}").body for v in ("heat", "plain", "overlay")
        ]
        image = agent.send_request("/snapshot.jpg?view=plain&caption=0").image()
    assert len(set(views)) == 1
    assert np.median(np.abs(image - np.median(image, axis=(0, 1)))) == 0


def test_edit_is_applied_and_saved(agent, tmp_path):
    label = '=1+1 "<b>é'
    assert (
        agent.send_request(ZONE, "PUT", {"points": LEFT, "area_m2": 10, "label": label}).status
        == 200
    )
    wait_until(lambda: agent.get_camera_status()["zones"]["left"]["density"] is not None)
    assert load_config(tmp_path / "config.toml").cameras["main"].zones["left"].label == label
    assert (
        agent.send_request(ZONE, "DELETE").json()["zones"]
        == agent.get_camera_status()["zones"]
        == {}
    )


def test_invalid_requests_return_an_error_and_change_nothing(agent, tmp_path):
    before, kind = (tmp_path / "config.toml").read_text(), {"Content-Type": "application/json"}
    for request, status, message in [
        ((ZONE, "PUT", {"points": [[0, 0]]}), 400, "zones.left.points: give 3 to 64"),
        ((ZONE, "PUT", {"points": LEFT, "area_m2": float("nan")}), 400, "area_m2"),
        ((ZONE, "PUT", {"points": LEFT, "label": "\ud800"}), 400, "label"),
        ((ZONE + "%2F..", "PUT", {"points": LEFT}), 400, "letters"),
        ((ZONE, "PUT", "[" * 100_000, kind), 400, "not a JSON object"),
        ((ZONE, "PUT", " " * 600_000, kind), 413, "Maximum"),
        ((ZONE, "PUT", "{}"), 415, "application/json"),
        (("/api/cameras/main/source", "PUT", {}), 404, "Not Found"),
        (("/snapshot.jpg?camera=other",), 404, "choose from main"),
        (("/snapshot.jpg?view=other",), 400, "choose from overlay"),
        (("/api/history?span_s=-1",), 400, "span_s"),
        (("/api/history?span_s=999999&step_s=60",), 400, "raise step_s"),
    ]:
        response = agent.send_request(*request)
        assert (response.status, message in response.json()["error"]) == (status, True), request[:2]
    assert (tmp_path / "config.toml").read_text() == before


def test_history_as_json_and_csv(agent):
    def list_series():
        series = agent.send_request("/api/history?span_s=120").json()["series"]
        return {(s["place"], s["measure"]) for s in series}

    expected = {(region, measure) for region in ("", "left") for measure in ("count", "flow")}
    wait_until(lambda: list_series() == expected)
    rows = list(csv.DictReader(agent.send_request("/api/history.csv").body.decode().splitlines()))
    assert {row["place"] for row in rows} == {"", "left"}
    assert all(0 <= float(row["value"]) <= float(row["max"]) for row in rows)
    assert rows[0]["time"].endswith(":00.000Z")


@pytest.mark.parametrize(
    "value",
    ["\ud800", 10**400, -(10**400), 1e308, 1e-320, None, [[]], {}],
    ids=lambda value: ascii(value)[:12],
)
def test_extreme_value_in_any_field_is_no_server_error(agent, value):
    def generate_variants(node):
        yield value
        if isinstance(node, dict):
            yield node | {"\ud800": 1}
            for key, child in node.items():
                yield from (node | {key: variant} for variant in generate_variants(child))
        elif isinstance(node, list):
            yield from ([variant, *node[1:]] for variant in generate_variants(node[0]))

    calibration = {
        "points": [[0.15, 0.4], [0.85, 0.4], [0.85, 0.85], [0.15, 0.85]],
        "ground_m": [[0, 0], [5.3, -12.4], [-7.5, -17], [-10.9, -10.7]],
        "frame_size": [768, 576],
        "camera_height_m": 7,
    }
    for path, table in {
        "zones/left": {"points": LEFT, "label": "a", "area_m2": 9, "alerts": {"count": [1]}},
        "masks/window": {"points": LEFT, "kind": "ignore"},
        "calibration": calibration,
    }.items():
        for body in generate_variants(table):
            response = agent.send_request(
                f"/api/cameras/main/{path}", "PUT", {} if body is value else body
            )
            assert response.status in (200, 400), (path, body)
            assert agent.send_request("/api/status").status == 200


def test_stale_revision_is_refused_and_a_repeated_request_succeeds(agent, tmp_path):
    def get_headers():
        return {
            "If-Match": agent.send_request("/api/cameras/main").json()["revisions"]["zones/left"]
        }

    headers, table = get_headers(), {"points": LEFT, "alerts": {"count": [50]}}
    assert [agent.send_request(ZONE, "PUT", table, headers).status for _ in range(2)] == [200, 200]
    assert agent.send_request(ZONE, "PUT", {"points": LEFT}, headers).status == 412
    assert agent.send_request(ZONE, "DELETE", None, headers).status == 412

    headers, path = get_headers(), tmp_path / "config.toml"
    path.write_text(path.read_text().replace("[50.0]", "[60]"))
    assert agent.send_request(ZONE, "PUT", {"points": LEFT}, headers).status == 412
    assert load_config(path).cameras["main"].zones["left"].alerts.count == (60,)
    assert agent.send_request(ZONE, "DELETE", None, get_headers()).status == 200


def test_stored_minutes_and_event_pages_are_served_after_a_restart(tmp_path, model):
    with closing(SimulatedHistory(tmp_path / "state/history.db")) as history:
        history.record_samples([build_status(5)] * 600)
        for index in range(10):
            history.record_event({"id": index, "camera": f"c{index % 2}"})
    cameras = {name: {"source": str(DEMO_CLIP), "max_fps": 1} for name in ("c0", "c1")}
    with run_daemon(write_config(tmp_path, cameras=cameras), model) as agent:
        query = f"span_s=900&step_s=1&end_s={NOON_S + 900}"
        chart = agent.send_request(f"/api/history?{query}").json()
        assert (chart["step_s"], chart["series"][0]["steps_s"]) == (60, [60] * 10)
        assert chart["series"][0]["points"] == [[NOON_S + 60 * n, 5, 5] for n in range(10)]
        lines = agent.send_request(f"/api/history.csv?{query}").body.decode().splitlines()
        assert [r["seconds_known"] for r in csv.DictReader(lines) if r["measure"] == "count"] == [
            "60"
        ] * 10

        pages, cursor = [], 11
        while cursor:
            page = agent.send_request(f"/api/events?camera=c1&limit=2&before={cursor}").json()
            pages.append([event["id"] for event in page["events"]])
            cursor = page["next_before"]
        assert pages == [[9, 7], [5, 3], [1]]
        assert agent.send_request("/api/events?camera=other").status == 404
