"""Run the daemon, in this process or as a command, and send it HTTP requests."""

import http.client
import json
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import cv2
import numpy as np
import tomlkit

from edge_agent.analytics.events import Event
from edge_agent.assets import DEMO_CLIP
from edge_agent.daemon.app import Daemon
from edge_agent.daemon.config import ConfigFile
from tests.helpers.waiting import wait_until

EVERYTHING = [[0, 0], [1, 0], [1, 1], [0, 1]]
LEFT = [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]


def write_config(directory, camera=None, **tables):
    """Return the path of a config whose one camera, `main`, plays the demo clip by default."""
    values = {
        "device": "box",
        "state_dir": "state",
        "cameras": {"main": {"source": str(DEMO_CLIP)} | (camera or {})},
    } | tables
    values["web"] = {"port": 0} | tables.get("web", {})
    path = Path(directory, "config.toml")
    path.write_text(tomlkit.dumps(values))
    return path


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    def image(self):
        return cv2.imdecode(np.frombuffer(self.body, np.uint8), cv2.IMREAD_COLOR)


class Client:
    def __init__(self, url, tls=None):
        self.url, self._tls = url, tls
        self.port = urlsplit(url).port

    def _connect(self):
        if self._tls:
            return http.client.HTTPSConnection(
                "127.0.0.1", self.port, timeout=60, context=self._tls
            )
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def send_request(self, path, method="GET", body=None, headers=None):
        if isinstance(body, dict):
            body, headers = json.dumps(body), {"Content-Type": "application/json"} | (headers or {})
        with closing(self._connect()) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())

    def get_status(self):
        return self.send_request("/api/status").json()

    def get_camera_status(self, name="main"):
        return self.get_status()["cameras"][name]

    def get_fault_kind(self):
        return (self.get_camera_status()["fault"] or {}).get("kind")

    def wait_for_count(self):
        return wait_until(lambda: (status := self.get_status())["count"] is not None and status)

    def read_frames(self, path="/stream.mjpg", headers=None):
        """Yield the stream's JPEGs."""
        with closing(self._connect()) as connection:
            connection.request("GET", path, headers=headers or {})
            response = connection.getresponse()
            while line := response.readline():
                if line.startswith(b"Content-Length"):
                    response.readline()
                    yield response.read(int(line.split()[1]))

    def open_stalled_viewer(self):
        """Return a socket that has requested the stream and never reads."""
        viewer = socket.create_connection(("127.0.0.1", self.port))
        viewer.sendall(b"GET /stream.mjpg HTTP/1.1\r\nHost: localhost\r\n\r\n")
        return viewer


@contextmanager
def run_daemon(path, model):
    with Daemon(ConfigFile(path), model) as daemon:
        client = Client(daemon.url)
        client.daemon = daemon
        yield client
    assert not daemon.crashed


@contextmanager
def run_command(*arguments, **options):
    """Run `edge-agent`. The client's `process` is stopped at the end."""
    argv = [sys.executable, "-m", "edge_agent", *map(str, arguments)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            client = Client(process.stdout.readline().split()[1])
            client.process = process
            yield client
        finally:
            process.terminate()
            try:
                process.wait(10)
            finally:
                process.kill()


def raise_event(agent, event_id, state="start", **fields):
    """Pass an event to an in-process daemon as its analytics would. The default is an alert."""
    defaults = {"type": "alert", "camera": "main", "name": "warning", "message": f"{event_id} text"}
    if fields.get("type") != "fault":
        defaults |= {"measure": "count", "value": 1.0, "threshold": 0.5}
    agent.daemon._emit_event(Event(id=event_id, state=state, **defaults | fields))
