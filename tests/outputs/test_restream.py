import json
import signal
import threading
from contextlib import contextmanager
from ctypes.util import find_library

import av
import cv2
import numpy as np
import psutil
import pytest

from edge_agent.capture.settings import SourceSettings
from edge_agent.common.schema import parse_settings
from edge_agent.errors import UserError
from edge_agent.outputs.restream import publisher
from edge_agent.outputs.restream.settings import RestreamSettings
from tests.helpers.agent import LEFT, run_command, run_daemon, write_config
from tests.helpers.requirements import require_tool
from tests.helpers.servers import PASSWORD, RtspServer
from tests.helpers.waiting import wait_until

SIZE = {"width": 320, "height": 180}


@pytest.fixture
def server(tmp_path):
    with RtspServer(tmp_path) as server:
        server.base_url = server.url.removesuffix("/camera")
        server.start()
        yield server


@pytest.fixture
def camera(tmp_path):
    """A bright scene, so that the dark notices are told from it by brightness."""
    (tmp_path / "frames").mkdir()
    image = np.random.default_rng(0).integers(120, 255, (18, 32, 3), np.uint8)
    image = cv2.resize(image, (320, 180), interpolation=cv2.INTER_NEAREST)
    cv2.imwrite(str(tmp_path / "frames/0.png"), image)
    return {"source": "frames"}


@contextmanager
def open_viewer(server):
    """Yield the list to which a thread appends each decoded image."""
    url = SourceSettings(**server.login() | {"source": f"{server.base_url}/box/main"}).build_url()
    images, stop = [], threading.Event()

    def read_images(container):
        try:
            for frame in container.decode(video=0):
                images.append(frame.to_ndarray(format="bgr24"))
                if stop.is_set():
                    return
        except av.FFmpegError:
            pass

    options = {"rtsp_transport": "tcp", "analyzeduration": "1", "fpsprobesize": "0"}
    with av.open(url, options=options, timeout=60) as container:
        assert container.streams.video[0].codec_context.name == "h264"
        thread = threading.Thread(target=read_images, args=[container])
        thread.start()
        try:
            yield images
        finally:
            stop.set()
            thread.join()


def wait_for_encoder(agent):
    return wait_until(lambda: agent.get_status()["restream"]["main"]["encoder"])


def wait_for_scene(images):
    return wait_until(lambda: images and np.median(images[-1]) > 100 and [images[-1]])[0]


def is_notice(image):
    return np.median(image) < 40 and image.max() > 150


def test_stream_is_masked_reconnects_and_shows_a_fault(tmp_path, model, server, camera):
    camera["masks"] = {"window": {"kind": "privacy", "points": LEFT}}
    path = write_config(tmp_path, camera, restream={"url": server.base_url, **SIZE})
    with run_daemon(path, model) as agent:
        wait_for_encoder(agent)
        server.stop()
        assert "not publishing" in wait_until(lambda: agent.get_status()["health"]["restream"])
        frame_count = sum(agent.get_camera_status()["frames"].values())
        wait_until(lambda: sum(agent.get_camera_status()["frames"].values()) > frame_count)
        server.start()
        wait_until(lambda: agent.get_status()["health"]["restream"] is None)
        with open_viewer(server) as images:
            wait_until(lambda: images and np.median(images[-1][:, 170:]) > 100)
            image = images[-1]
            assert image.shape == (180, 320, 3)
            plain_image = agent.send_request("/snapshot.jpg?view=plain").image()
            unmasked_image = cv2.imread(str(tmp_path / "frames/0.png"))
            region = np.s_[40:140, 10:150]
            assert cv2.absdiff(image, plain_image)[region].mean() < 15
            assert cv2.absdiff(image, unmasked_image)[region].mean() > 25
            (tmp_path / "frames/0.png").unlink()
            wait_until(lambda: is_notice(images[-1][:, 170:]))
            image_count = len(images)
            wait_until(lambda: len(images) > image_count + 5)


def test_hung_or_killed_daemon_leaves_a_notice(tmp_path, server, camera):
    path = write_config(tmp_path, camera, restream={"url": server.base_url, **SIZE})
    with run_command("run", "--config", path) as agent:
        wait_for_encoder(agent)
        children = psutil.Process(agent.process.pid).children()
        with open_viewer(server) as images:
            wait_for_scene(images)
            agent.process.send_signal(signal.SIGSTOP)
            try:
                wait_until(lambda: is_notice(images[-1]))
            finally:
                agent.process.send_signal(signal.SIGCONT)
            wait_for_scene(images)
            agent.process.kill()
            wait_until(lambda: is_notice(images[-1]))
        assert is_notice(images[-1])
        wait_until(lambda: all(not c.is_running() or c.status() == "zombie" for c in children))


@pytest.mark.parametrize(
    ("elements", "expected_encoder"),
    [("openh264enc gop-size=5 ! h264parse", "nvv4l2h264enc"), ("absent_encoder", "libx264")],
)
def test_jetson_encoder_is_used_only_if_it_works(
    tmp_path, model, server, camera, monkeypatch, elements, expected_encoder
):
    """GStreamer's own encoder stands in for NVIDIA's."""
    require_tool(find_library("gstapp-1.0"), "install gstreamer1.0-plugins-bad")
    monkeypatch.setattr(publisher, "get_encoder_elements", lambda *_: elements)
    path = write_config(tmp_path, camera, restream={"url": server.base_url, **SIZE})
    with run_daemon(path, model) as agent:
        assert wait_for_encoder(agent) in (expected_encoder, "h264_nvenc")
        with open_viewer(server) as images:
            assert wait_for_scene(images).shape == (180, 320, 3)


def test_login_is_sent_and_never_shown(tmp_path, model, camera, caplog, capfd):
    with RtspServer(tmp_path) as server:
        settings = json.loads(server.command[-1].read_text())
        anonymous, viewer = settings["authInternalUsers"]
        viewer["permissions"] += anonymous["permissions"]
        server.command[-1].write_text(json.dumps(settings | {"authInternalUsers": [viewer]}))
        server.start()
        (tmp_path / "password").write_text("hunter2")
        restream = {"url": f"rtsp://viewer:hunter2@127.0.0.1:{server.port}", **SIZE}
        restream |= {"username": "viewer", "password_file": "password", "cameras": ["main", "mian"]}
        with run_daemon(write_config(tmp_path, camera, restream=restream), model) as agent:
            wait_until(lambda: "refuses the login" in agent.get_status()["health"]["restream"])
            assert "hunter2" not in json.dumps(agent.get_status()) + repr(agent.daemon.config)
            assert not any("hunter2" in str(c.cmdline()) for c in psutil.Process().children())
            (tmp_path / "password").write_text(PASSWORD)
            wait_for_encoder(agent)
            assert "lists mian" in agent.get_status()["health"]["restream"]
    assert "refuses the login" in caplog.text
    assert "hunter2" not in caplog.text + str(capfd.readouterr())


@pytest.mark.parametrize(
    "url",
    ["me:hunter2@wall", "http://me:hunter2@wall", "rtsp://me:hunter2/x@wall", "rtsp://a?p=hunter2"],
)
def test_invalid_url_is_refused_without_quoting_it(url):
    with pytest.raises(UserError, match="rtsp://HOST:PORT") as error:
        parse_settings(RestreamSettings, {"url": url}, "config")
    assert "hunter2" not in str(error.value)
