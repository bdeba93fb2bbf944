import base64
import ssl

import pytest
from aiohttp import web

from edge_agent.errors import UserError
from edge_agent.outputs.settings import WebSettings
from edge_agent.web import credentials, middleware
from edge_agent.web.authentication import MAX_FAILED_LOGINS
from edge_agent.web.server import WebServer
from tests.helpers.agent import Client


@pytest.fixture
def start_server(tmp_path, request):
    async def handle_request(_):
        return web.Response(text="served")

    def start(**settings):
        server = WebServer(WebSettings(port=0, **settings), tmp_path)
        request.addfinalizer(server.close)
        server.add_routes([web.route("*", "/{path:.*}", handle_request)])
        server.start()
        return server.url

    return start


def build_basic_auth(password):
    return {"Authorization": "Basic " + base64.b64encode(f"me:{password}".encode()).decode()}


def test_the_default_is_loopback_without_a_login(start_server):
    url = start_server()
    assert url.startswith("http://127.0.0.1:")
    response = Client(url).send_request("/")
    assert response.body == b"served"
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
    assert response.headers["Cross-Origin-Resource-Policy"] == "same-origin"


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("GET", {"Host": "rebound.example"}, 403),
        ("GET", {"Host": "localhost:1234"}, 200),
        ("PUT", {"Origin": "http://other.example"}, 403),
        ("PUT", {"Origin": "null"}, 403),
        ("PUT", {"Origin": "http://localhost:1", "Host": "localhost:1"}, 200),
        ("GET", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"}, 403),
        ("POST", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
    ],
)
def test_other_sites_are_refused(start_server, method, headers, status):
    assert Client(start_server()).send_request("/", method, headers=headers).status == status


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "camera.example"])
def test_non_loopback_host_gets_persistent_password_and_tls(tmp_path, host):
    settings = WebSettings(host=host)
    password = credentials.load_web_password(settings, tmp_path)
    assert len(password) >= 20
    assert credentials.load_web_password(settings, tmp_path) == password
    assert credentials.create_tls_context(settings, tmp_path)
    for name in ("web-password", "web-key.pem"):
        assert (tmp_path / name).stat().st_mode & 0o777 == 0o600


def test_login_and_origin_checks_apply_over_tls(start_server, tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "is_loopback", lambda host: False)
    url = start_server()
    assert url.startswith("https://127.0.0.1:")
    client = Client(url, ssl.create_default_context(cafile=tmp_path / "web-certificate.pem"))
    password = (tmp_path / "web-password").read_text().strip()
    assert [client.send_request(path).status for path in ("/", "/metrics", "/healthz")] == [
        401,
        401,
        200,
    ]
    assert (
        client.send_request(
            "/", headers=build_basic_auth(password) | {"Host": "camera.example"}
        ).status
        == 200
    )
    assert client.send_request("/", headers={"Authorization": f"Bearer {password}"}).status == 200
    assert (
        client.send_request(
            "/", "PUT", headers=build_basic_auth(password) | {"Origin": "null"}
        ).status
        == 403
    )


def test_requests_over_the_rate_limit_are_refused(start_server, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_REQUESTS_PER_SECOND", 0.001)
    monkeypatch.setattr(middleware, "_BURST_S", 2500)
    client = Client(start_server())
    assert [client.send_request("/").status for _ in range(5)] == [200, 200, 200, 429, 429]


def test_repeated_failed_logins_are_locked_out(start_server):
    client = Client(start_server(password="pä:ss wörd"))
    assert client.send_request("/", headers=build_basic_auth("pä:ss wörd")).status == 200
    statuses = [
        client.send_request("/", headers=build_basic_auth(n)).status
        for n in range(MAX_FAILED_LOGINS + 1)
    ]
    assert statuses == [401] * MAX_FAILED_LOGINS + [429]


def test_empty_password_file_is_refused(tmp_path):
    (tmp_path / "empty").touch()
    with pytest.raises(UserError, match="too short"):
        credentials.load_web_password(
            WebSettings(host="::", password_file=tmp_path / "empty"), tmp_path
        )
