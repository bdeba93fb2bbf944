"""A real RTSP server, MQTT broker and webhook receiver, on loopback."""

import base64
import getpass
import hashlib
import json
import os
import shutil
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from edge_agent.outputs.mqtt.connection import disconnect_client
from edge_agent.web.credentials import write_self_signed_certificate
from tests.helpers.requirements import require_tool
from tests.helpers.waiting import find_free_port, is_listening, wait_until

PASSWORD = "p@ss#/%23!"
"""Without a colon, which mediamtx takes for a second separator."""


class _Server:
    def __init__(self, program, remedy):
        path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
        self.command = [require_tool(shutil.which(program, path=path), remedy)]
        self.port, self.process = find_free_port(), None

    def start(self):
        devnull = subprocess.DEVNULL
        self.process = subprocess.Popen(self.command, stdout=devnull, stderr=devnull)
        wait_until(lambda: is_listening(self.port))

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


class RtspServer(_Server):
    """Anyone may publish; reading takes the login `viewer` and `PASSWORD`.

    With `secure`, it also serves `secure_url`.
    """

    def __init__(self, directory, *, secure=False):
        super().__init__("mediamtx", "put mediamtx (conda-forge) on the PATH")
        self.url = f"rtsp://127.0.0.1:{self.port}/camera"
        digest = base64.b64encode(hashlib.sha256(PASSWORD.encode()).digest()).decode()
        settings = dict.fromkeys(["rtmp", "hls", "webrtc", "srt", "api", "metrics"], False) | {
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "writeQueueSize": 8192,
            "paths": {"all_others": {}},
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {"user": "viewer", "pass": f"sha256:{digest}", "permissions": [{"action": "read"}]},
            ],
        }
        if secure:
            self.ca_file, key, port = (
                Path(directory, "rtsp.pem"),
                Path(directory, "rtsp.key"),
                find_free_port(),
            )
            write_self_signed_certificate(self.ca_file, key, "127.0.0.1", local_names=False)
            self.secure_url = f"rtsps://127.0.0.1:{port}/camera"
            settings |= {"rtspEncryption": "optional", "rtspsAddress": f"127.0.0.1:{port}"}
            settings |= {"rtspServerCert": str(self.ca_file), "rtspServerKey": str(key)}
        path = Path(directory, "mediamtx.yml")
        path.write_text(json.dumps(settings))
        self.command.append(path)

    def login(self):
        return {"source": self.url, "username": "viewer", "password": PASSWORD}


class Broker(_Server):
    """With `secure`, it takes only TLS and the login `agent` and `PASSWORD`."""

    def __init__(self, directory, *, secure=False):
        super().__init__("mosquitto", "install mosquitto")
        self.secure, self.ca_file = secure, Path(directory, "broker.pem")
        lines = [f"user {getpass.getuser()}", f"listener {self.port} 127.0.0.1"]
        if secure:
            key, logins = Path(directory, "broker.key"), Path(directory, "logins")
            write_self_signed_certificate(self.ca_file, key, "127.0.0.1", local_names=False)
            subprocess.run(["mosquitto_passwd", "-c", "-b", logins, "agent", PASSWORD], check=True)
            lines += [f"certfile {self.ca_file}", f"keyfile {key}", f"password_file {logins}"]
        path = Path(directory, "mosquitto.conf")
        path.write_text("\n".join([*lines, f"allow_anonymous {str(not secure).lower()}", ""]))
        self.command += ["-c", path]

    def get_settings(self):
        login = {"username": "agent", "password": PASSWORD, "ca_file": str(self.ca_file)}
        return {"host": "127.0.0.1", "port": self.port} | (login if self.secure else {})


class Subscriber:
    """Subscribes to every topic of a broker."""

    def __init__(self, broker):
        self.messages, subscribed = [], []
        self.client = client = Client(CallbackAPIVersion.VERSION2)
        if broker.secure:
            client.username_pw_set("agent", PASSWORD)
            client.tls_set(str(broker.ca_file))
        client.on_message = lambda _client, _data, message: self.messages.append(message)
        client.on_subscribe = lambda *_: subscribed.append(True)
        client.connect("127.0.0.1", broker.port)
        client.subscribe("#")
        client.loop_start()
        wait_until(lambda: subscribed)

    def list_payloads(self, suffix):
        return [m.payload.decode() for m in list(self.messages) if m.topic.endswith(suffix)]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        disconnect_client(self.client, 1)


class WebhookReceiver:
    """Records the JSON POSTs that it accepts. `get_status_code(body)` decides the response."""

    def __init__(self, get_status_code=lambda body: 200):
        self.port, self.bodies, self.arrival_times_s = find_free_port(), [], []
        self.url = f"http://127.0.0.1:{self.port}/hook"
        self.get_status_code, self._server = get_status_code, None

    def start(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                if (status_code := receiver.get_status_code(body)) == 200:
                    receiver.arrival_times_s.append(time.time())
                    receiver.bodies.append(body)
                self.send_response(status_code)
                self.end_headers()

            def do_GET(self):
                """Serve an empty page, which gives a browser this origin."""
                self.send_response(200)
                self.send_header("Content-Type", "text/html")
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def wait_for_bodies(self, count):
        wait_until(lambda: len(self.bodies) >= count)
        return self.bodies

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
