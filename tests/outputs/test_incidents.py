import csv
import io
import zipfile
from contextlib import closing
from dataclasses import asdict, replace
from types import SimpleNamespace

import av
import numpy as np
import pytest

from edge_agent.analytics.events import Event
from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.state import CameraState, FrameResult
from edge_agent.outputs.clock import WallClock
from edge_agent.outputs.history.recorder import History
from edge_agent.outputs.incidents import recorder as recorder_module
from edge_agent.outputs.incidents.export import encode_video
from edge_agent.outputs.incidents.recorder import IncidentRecorder
from edge_agent.outputs.settings import HistorySettings, IncidentSettings
from edge_agent.outputs.status import StatusProvider
from tests.helpers.agent import LEFT, raise_event, run_daemon, write_config
from tests.helpers.history import NOON_S
from tests.helpers.waiting import find_free_port, wait_until


class SimulatedDevice:
    """One camera, `main`, on a simulated clock."""

    def __init__(self, directory, result, settings):
        self.time_s, self.directory = NOON_S, directory
        self.camera = SimpleNamespace(state=CameraState(SceneSettings(), result))
        clock = WallClock(self.get_time, self.get_time)
        self.provider = StatusProvider("box", None, {"main": self.camera}, {}, clock)
        self.history = History(directory / "history.db", HistorySettings())
        self.recorder = IncidentRecorder(
            directory / "incidents.db", IncidentSettings(**settings), self.provider, self.history
        )
        self.store = self.recorder.store

    def get_time(self):
        return self.time_s

    def record_counts(self, counts):
        for count in counts:
            self.time_s += 1
            result = replace(self.camera.state.result, arrived_s=self.time_s)
            self.camera.state = replace(self.camera.state, result=result)
            self.recorder.record_sample({"cameras": {"main": {"count": count}}}, self.time_s)
            self.recorder.record_evidence()

    def raise_event(self, event_id, state="start", name="warning", measure="count"):
        event = Event("alert", state, event_id, "main", name, "text", None, measure, 10, 10)
        self.history.record_event(self.provider.build_envelope() | asdict(event))
        return self.recorder.find_incident(event_id)

    def close(self):
        self.recorder.close()
        self.history.close()


@pytest.fixture
def start_device(tmp_path, model, street, monkeypatch, request):
    image = street[::4, ::4].copy()
    result = FrameResult(image, model.predict(image), {}, 0)

    def start(**settings):
        device = SimulatedDevice(tmp_path, result, settings)
        monkeypatch.setattr(recorder_module, "time", SimpleNamespace(monotonic=device.get_time))
        request.addfinalizer(device.close)
        return device

    return start


def decode_video(data):
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_ndarray(format="gray") for frame in container.decode(video=0)]


def test_incident_has_its_curve_peak_and_heat_maps_after_a_restart(start_device):
    device = start_device()
    device.record_counts([99] * 130)
    start_s = device.raise_event("a")["start_s"]
    device.record_counts([11, 17, None, 12])
    device.raise_event("a", "end")
    device.record_counts([50] * 40)
    device.close()

    device = start_device()
    incident = device.recorder.find_incident("a")
    assert (incident["peak"], incident["peak_time"]) == (17, "2027-01-15T12:02:12.000Z")
    points = device.store.list_points(incident)
    assert [time_s - start_s for time_s, _ in points] == list(range(-120, 35))
    assert [value for _, value in points[120:126]] == [99, 11, 17, None, 12, 50]
    heat_times_s = [t / 1e3 - start_s for t in device.recorder.list_frame_times(incident, "heat")]
    assert heat_times_s == sorted([*range(-119, 35, 5), 2])
    assert device.recorder.list_frame_times(incident, "video") == []


def test_acknowledgement_covers_lower_levels_but_no_rise_or_other_measure(start_device):
    device = start_device()
    device.raise_event("busy", name="busy")
    device.raise_event("stoppage", name="busy", measure="stoppage")
    device.record_counts([1] * 3)
    warning = device.raise_event("warning")
    device.raise_event("critical", name="critical")
    for user in ("ann", "bob"):
        device.recorder.acknowledge_incident(warning, user, None, "")
    users = {i["id"]: (i["acknowledgement"] or {}).get("by") for i in device.store.list_incidents()}
    assert users == {"busy": "ann", "warning": "ann", "critical": None, "stoppage": None}


def test_video_is_masked_retroactively_and_expires(start_device):
    device = start_device(video=True, video_before_s=4, video_after_s=3, video_days=1)
    device.record_counts([1] * 10)
    incident = device.raise_event("a")
    device.record_counts([1] * 10)
    frames = decode_video(encode_video(device.recorder, incident, SceneSettings()))
    assert len(frames) == 4 + 1 + 3
    assert frames[0][:, :90].std() > 20
    scene = SceneSettings(masks={"m": {"kind": "privacy", "points": LEFT}})
    masked = np.array(decode_video(encode_video(device.recorder, incident, scene)))
    assert masked[:, :, :90].std() < 2
    assert masked[:, :, 100:].std() > 20
    assert encode_video(device.recorder, incident, SceneSettings(heat_only=True)) == b""

    jpeg, _ = device.store.find_frame("video", "main", int(incident["start_s"] * 1e3))

    def is_on_disk():
        return any(jpeg[-200:-170] in p.read_bytes() for p in device.directory.glob("incidents.*"))

    assert is_on_disk()
    device.time_s += 86_400
    device.record_counts([1])
    assert not is_on_disk()
    assert device.recorder.list_frame_times(incident, "heat")


def test_size_limit_evicts_the_oldest_video_first(start_device):
    device = start_device(video=True, video_after_s=200, max_megabytes=1)
    device.record_counts([1])
    incident = device.raise_event("a")
    device.record_counts([1] * 210)
    times_ms = device.recorder.list_frame_times(incident, "video")
    assert times_ms[0] > incident["start_s"] * 1e3
    assert times_ms[-1] == (incident["start_s"] + 200) * 1e3
    assert device.store._count_used_bytes() <= 1e6
    assert device.recorder.list_frame_times(incident, "heat")[0] == incident["start_s"] * 1e3


def test_damaged_file_is_reported_and_replaced(start_device, tmp_path):
    (tmp_path / "incidents.db").write_bytes(b"damaged" * 1000)
    device = start_device()
    device.record_counts([1] * 6)
    assert "was damaged" in device.recorder.problem
    assert device.raise_event("a")["id"] == "a"
    assert len(list(tmp_path.glob("incidents.db.damaged-*"))) == 1


def test_incident_ends_even_if_the_history_was_lost(start_device):
    with closing(start_device()) as device:
        device.raise_event("a")
    device = start_device()
    device.record_counts([1])
    assert device.recorder.find_incident("a")["interrupted"]


def test_api_lists_acknowledges_and_exports(tmp_path, model):
    path = write_config(tmp_path, {"max_fps": 2}, incidents={"video": True})
    path.write_text(
        f'{path.read_text()}[cameras.yard]\nsource = "rtsp://127.0.0.1:{find_free_port()}"'
    )
    with run_daemon(path, model) as agent:

        def list_incidents(query):
            return agent.send_request(f"/api/incidents?{query}").json()["incidents"]

        (fault,) = wait_until(lambda: list_incidents("camera=yard"))
        assert (fault["type"], fault["name"], fault["end"]) == ("fault", "offline", None)
        raise_event(agent, "forecast", type="forecast")
        raise_event(agent, "a")
        wait_until(lambda: any(i["video"] and i["peak"] > 1 for i in list_incidents("camera=main")))
        body = {"note": '=cmd("x")', "user": "Ann"}
        incident = agent.send_request("/api/incidents/a/acknowledge", "POST", body).json()
        assert incident["acknowledgement"].items() >= {"by": "Ann", "via": "local"}.items()
        assert [i["id"] for i in list_incidents("unacknowledged=1")] == [fault["id"]]
        assert list_incidents(f"end_s={int(fault['start_s']) - 1}") == []
        first_page = agent.send_request("/api/incidents?limit=1").json()
        assert [i["id"] for i in list_incidents(f"before={first_page['next_before']}")] == [
            fault["id"]
        ]
        heat_url = first_page["incidents"][0]["heat_maps"][0]["url"]
        assert agent.send_request(heat_url).image().shape == (360, 480, 3)
        table = agent.send_request("/api/incidents.csv").body.decode("utf-8-sig")
        assert next(csv.DictReader(io.StringIO(table)))["acknowledgement_note"] == '\'=cmd("x")'
        archive = zipfile.ZipFile(
            io.BytesIO(agent.send_request("/api/incidents/a/export.zip").body)
        )
        names = {name.split("/")[0] for name in archive.namelist()}
        assert names == {"incident.json", "curve.csv", "heat", "video.mp4"}
        assert decode_video(archive.read("video.mp4"))[0].shape == (480, 640)
        assert agent.send_request("/api/incidents/none/acknowledge", "POST").status == 404
