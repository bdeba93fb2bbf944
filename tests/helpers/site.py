"""A control room, and a scripted peer that answers as the first release does."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from edge_agent.outputs.clock import format_iso_time
from tests.helpers.agent import run_daemon, write_config
from tests.helpers.waiting import wait_until


def run_control_room(directory, peers, **tables):
    """Run a daemon without cameras in `directory`/room."""
    (directory := directory / "room").mkdir(exist_ok=True)
    return run_daemon(
        write_config(directory, device="room", cameras={}, peers=peers, **tables), None
    )


def get_site(agent, headers=None):
    return agent.send_request("/api/site", headers=headers).json()


def wait_for_alarm(agent, text, **fields):
    """Return the first alarm whose message has `text` and whose values include `fields`."""
    return wait_until(
        lambda: next(
            (
                alarm
                for alarm in get_site(agent)["alarms"]
                if text in alarm["message"] and fields.items() <= alarm.items()
            ),
            None,
        )
    )


def build_camera_status(label, count=5.0):
    values = {"count": count, "density": None, "peak_density": None, "level": "normal"}
    return values | {
        "label": label,
        "fault": None,
        "frame_size": [64, 48],
        "zones": {"door": values | {"label": "Door"}},
        "lines": {},
        "alerts": [],
    }


class ScriptedPeer:
    """`overrides` maps a path to a status code and a body. A cleared `is_answering` hangs it."""

    def __init__(self, clock_offset_s=0):
        self.cameras, self.events, self.overrides = {"gate": build_camera_status("Gate")}, [], {}
        self.clock_offset_s, self.is_answering = clock_offset_s, threading.Event()
        self.is_answering.set()

    def get_time(self):
        return format_iso_time(time.time() + self.clock_offset_s)

    def get_status(self):
        return {"version": 1, "device": "first", "time": self.get_time(), "count": 5.0} | {
            "backend": "onnxruntime",
            "precision": "int8",
            "notice": None,
            "health": {"clock": None},
            "cameras": self.cameras,
        }

    def raise_event(self, event_id, state="start", *, is_stored=True, **fields):
        event = {"type": "alert", "state": state, "id": event_id, "camera": "gate", "zone": None}
        event |= {"name": "warning", "message": f"{event_id} text", "measure": "count"}
        event |= {"value": 5.0, "threshold": 4.0} | fields
        camera = self.cameras[event["camera"]]
        alerts = [alert for alert in camera["alerts"] if alert["id"] != event_id]
        camera["alerts"] = [*alerts, event] if state == "start" else alerts
        if is_stored:
            self.events.insert(0, event | {"time": self.get_time()})

    def _build_response(self, url):
        limit = int(parse_qs(url.query).get("limit", [100])[0])
        bodies = {"/api/status": self.get_status(), "/api/events": {"events": self.events[:limit]}}
        default = (200, json.dumps(bodies[url.path])) if url.path in bodies else (404, "{}")
        return self.overrides.get(url.path, default)

    def __enter__(self):
        peer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                peer.is_answering.wait()
                status_code, body = peer._build_response(urlsplit(self.path))
                self.send_response(status_code)
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                self.wfile.write(body.encode())

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # A client that timed out has disconnected.
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.is_answering.set()
        self._server.shutdown()
        self._server.server_close()
