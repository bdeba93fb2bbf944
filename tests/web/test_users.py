import base64
import io
import re
import urllib.request
from contextlib import suppress
from http.client import IncompleteRead
from itertools import islice

import pytest
from playwright.sync_api import expect

from edge_agent.cli import main
from edge_agent.errors import UserError
from edge_agent.web import stream_routes
from edge_agent.web.accounts import PASSWORD_PRINCIPAL, SESSION_IDLE_S, Accounts
from edge_agent.web.authentication import MAX_FAILED_LOGINS
from tests.helpers.agent import LEFT, raise_event, run_daemon, write_config
from tests.helpers.page import click_button
from tests.helpers.servers import WebhookReceiver

PASSWORD = "the shared password"
CAMERA = {"max_fps": 2}


def build_bearer(token):
    return {"Authorization": f"Bearer {token}"}


def build_basic(name, password):
    return {"Authorization": "Basic " + base64.b64encode(f"{name}:{password}".encode()).decode()}


@pytest.fixture(scope="module")
def agent(tmp_path_factory, model):
    path = write_config(tmp_path_factory.mktemp("users"), CAMERA, web={"password": PASSWORD})
    with run_daemon(path, model) as agent:
        agent.config_path, agent.accounts = path, Accounts(agent.daemon.config.state_dir, PASSWORD)
        agent.headers = {
            role: build_bearer(agent.accounts.add_token(role, role))
            for role in ("viewer", "operator", "admin")
        }
        agent.accounts.add_user("Ann", "operator", "ann's password")
        yield agent


def log_in(agent, name, password):
    response = agent.send_request("/api/session", "POST", {"name": name, "password": password})
    assert response.status == 200
    return {"Cookie": response.headers["Set-Cookie"].split(";")[0]}


@pytest.mark.parametrize(
    ("method", "path", "role"),
    [
        ("GET", "/api/status", "viewer"),
        ("HEAD", "/metrics", "viewer"),
        ("GET", "/api/incidents", "viewer"),
        ("POST", "/api/incidents/none/acknowledge", "operator"),
        ("PUT", "/api/cameras/main/samples/0", "operator"),
        ("POST", "/api/cameras/main/samples", "operator"),
        ("POST", "/api/cameras/main/learning/rollback", "admin"),
        ("PUT", "/api/cameras/main/alerts", "admin"),
        ("POST", "/api/notifications/none/test", "admin"),
        ("POST", "/api/tokens", "admin"),
        ("POST", "/page/base.css", "admin"),
        ("PATCH", "/api/unknown", "admin"),
        ("GET", "/api/users", "admin"),
        ("HEAD", "/api/audit", "admin"),
        ("GET", "/api/audit.csv", "admin"),
    ],
)
def test_route_needs_its_role(agent, method, path, role):
    assert agent.send_request(path, method).status == 401
    logins = [*agent.headers.values(), build_bearer(PASSWORD), build_basic("Ann", PASSWORD)]
    statuses = [agent.send_request(path, method, headers=headers).status for headers in logins]
    index = list(agent.headers).index(role)
    assert statuses[:index] == [403] * index
    assert not {401, 403, 500} & {*statuses[index:]}


def test_program_gets_a_basic_challenge(agent):
    handler = urllib.request.HTTPBasicAuthHandler()
    handler.add_password("edge-agent", agent.url, "anyone", PASSWORD)
    opener = urllib.request.build_opener(handler, urllib.request.ProxyHandler({}))
    with opener.open(f"{agent.url}/api/status") as response:
        assert response.status == 200


def test_changes_and_refusals_are_audited_without_secrets(agent):
    ann, admin = log_in(agent, " ann", "ann's password"), agent.headers["admin"]
    agent.send_request("/api/cameras/main/zones/left", "PUT", {"points": LEFT}, admin)
    agent.send_request("/api/cameras/main/zones/left", "DELETE", headers=ann)
    agent.send_request("/api/session", "POST", {"name": "hunter22", "password": "hunter22"})
    body = {"name": "Bob", "role": "viewer", "password": "hunter22"}
    agent.send_request("/api/users", "POST", body, build_bearer(PASSWORD))
    response = agent.send_request("/api/audit?limit=5", headers=admin)
    entries = response.json()["entries"][::-1]
    assert [(entry["user"], entry["action"], entry["status"]) for entry in entries] == [
        ("Ann", "POST /api/session", 200),
        ("admin", "PUT /api/cameras/main/zones/left", 200),
        ("Ann", "DELETE /api/cameras/main/zones/left", 403),
        (None, "POST /api/session", 401),
        ("password", "POST /api/users", 201),
    ]
    assert str(LEFT) in entries[1]["details"]
    assert b"hunter22" not in response.body
    assert b"hunter22" not in (agent.daemon.config.state_dir / "users.json").read_bytes()


def test_only_a_program_acknowledges_for_another_user(agent):
    raise_event(agent, "a")
    path, body = "/api/incidents/a/acknowledge", {"user": "Chief"}
    assert (
        agent.send_request(path, "POST", body, build_basic("Ann", "ann's password")).status == 403
    )
    incident = agent.send_request(path, "POST", body, agent.headers["operator"]).json()
    assert incident["acknowledgement"].items() >= {"by": "Chief", "via": "operator"}.items()


def test_repeating_an_outdated_password_causes_no_lockout(agent):
    for _ in range(3 * MAX_FAILED_LOGINS):
        assert agent.send_request("/", headers=build_basic("me", "outdated")).status == 401
    assert agent.send_request("/", headers=build_basic("me", PASSWORD)).status == 200


def test_command_line_changes_reach_the_running_daemon(agent, capsys, monkeypatch):
    def run_users(*arguments, password=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(f"{password}\r\n"))
        assert main(["users", *arguments, "--config", str(agent.config_path)]) == 0
        return capsys.readouterr().out

    run_users("add", "Zoë", "--role", "viewer", password="first password")
    cookie = log_in(agent, "zoë", "first password")
    run_users("set-role", "Zoë", "--role", "admin")
    assert agent.send_request("/api/users", headers=cookie).status == 200
    assert '{"name": "Zo\\u00eb", "role": "admin", "kind": "user"}' in run_users("list", "--json")
    run_users("set-password", "Zoë", password="second password")
    assert agent.send_request("/api/status", headers=cookie).status == 401

    monkeypatch.setattr(stream_routes, "_ACCESS_INTERVAL_S", 0)
    token = run_users("add-token", "wall", "--role", "viewer").strip()
    frames = agent.read_frames(headers=build_bearer(token))
    next(frames)
    run_users("remove", "wall")
    with suppress(IncompleteRead, ConnectionResetError):
        assert len(list(islice(frames, 20))) < 20


def test_only_persistent_sessions_outlast_the_idle_timeout(tmp_path):
    accounts = Accounts(tmp_path, PASSWORD, lambda: 0)
    wall, desk, idle = (
        accounts.create_session(PASSWORD_PRINCIPAL, is_persistent=flag)
        for flag in (True, False, False)
    )
    Accounts(tmp_path, PASSWORD, lambda: SESSION_IDLE_S - 1).refresh_session(desk)
    restarted = Accounts(tmp_path, PASSWORD, lambda: SESSION_IDLE_S + 1)
    assert [bool(restarted.find_session(s)) for s in (wall, desk, idle)] == [True, True, False]
    assert Accounts(tmp_path, "another password").find_session(wall) is None


def test_login_works_while_the_user_file_cannot_be_written(tmp_path):
    (tmp_path / "users.lock").mkdir()
    accounts = Accounts(tmp_path, PASSWORD)
    session_id = accounts.create_session(PASSWORD_PRINCIPAL, is_persistent=False)
    assert accounts.find_session(session_id) == PASSWORD_PRINCIPAL
    accounts.delete_session(session_id)
    assert accounts.find_session(session_id) is None


def test_last_admin_cannot_be_removed_without_a_shared_password(tmp_path):
    accounts = Accounts(tmp_path, None)
    accounts.add_token("peer", "admin")
    assert not accounts.requires_login
    accounts.add_user("ann", "admin", "12345678")
    with pytest.raises(UserError, match="must be an admin"):
        accounts.update_account("ann", "viewer", None)
    with pytest.raises(UserError, match="in use"):
        accounts.add_token("ANN", "viewer")


def test_damaged_user_file_keeps_the_login_on(tmp_path):
    (tmp_path / "users.json").write_text("{")
    accounts = Accounts(tmp_path, None)
    assert accounts.requires_login
    assert "damaged" in accounts.problem


def submit_login(page, name, password):
    page.wait_for_url(re.compile("login"))
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(password)
    click_button(page, "Log in")


def test_admin_sets_up_users_and_operator_acknowledges(open_page, tmp_path, model):
    with WebhookReceiver().start() as receiver:
        tables = {"notifications": {"desk": {"url": receiver.url}}, "incidents": {"video": True}}
        with run_daemon(write_config(tmp_path, CAMERA, **tables), model) as agent:
            agent.wait_for_count()
            raise_event(agent, "a", message="<i>Gate</i> reached warning")
            page = open_page(f"{agent.url}/page/admin.html")
            click_button(page, "Test desk")
            expect(page.locator("#receivers")).to_contain_text("The test was delivered")
            assert [body["type"] for body in receiver.bodies] == ["alert", "test"]
            form = page.locator("#add-user")
            for name, role in (("root", "admin"), ("ann", "operator")):
                form.get_by_label("Name").fill(name)
                form.get_by_label("Password").fill("12345678")
                form.get_by_label("Role").select_option(role)
                click_button(page, "Add user")
                if role == "admin":
                    submit_login(page, "root", "12345678")
                expect(page.locator("#users")).to_contain_text(name)
            click_button(page, "Log out root")
            page.wait_for_url(re.compile("login"))

            page.goto(agent.url)
            submit_login(page, "ann", "wrong")
            expect(page.get_by_role("alert")).to_contain_text("wrong")
            submit_login(page, "ann", "12345678")
            expect(page.get_by_role("button", name="Log out ann")).to_be_visible()
            expect(page.locator("#edit")).to_be_hidden()
            page.get_by_role("link", name="Incidents 1 new").click()
            page.set_viewport_size({"width": 390, "height": 800})
            click_button(page, "<i>Gate</i> reached warning")
            page.get_by_label("Note").fill("Stewards sent")
            page.get_by_role("button", name="Acknowledge", exact=True).click()
            expect(page.locator("#facts")).to_contain_text(re.compile("by ann.*Stewards sent"))
            click_button(page, "Replay")
            click_button(page, "Show video")
            for locator, name in (("#heat", "naturalWidth"), ("#video", "videoWidth")):
                expect(page.locator(locator)).not_to_have_js_property(name, 0)
            assert page.evaluate("document.documentElement.scrollWidth") == 390
            page.get_by_label("To", exact=True).fill("2020-01-01")
            expect(page.locator("#incidents")).to_have_text("No incidents.")

            page.get_by_role("link", name="Account").click()
            page.get_by_label("Current password").fill("12345678")
            page.get_by_label("New password", exact=True).fill("87654321")
            click_button(page, "Change password")
            expect(page.locator("#password-changed")).to_be_visible()


def test_wall_logs_in_with_a_token_inside_an_allowed_frame(open_page, tmp_path, model):
    with WebhookReceiver().start() as wall, WebhookReceiver().start() as other:
        origins = [f"http://127.0.0.1:{site.port}" for site in (wall, other)]
        web = {"password": PASSWORD, "embed_origins": [f"{origins[0]}/"]}
        with run_daemon(write_config(tmp_path, CAMERA, web=web), model) as agent:
            token = Accounts(tmp_path / "state", PASSWORD).add_token("wall", "viewer")
            page = open_page(origins[0])
            page.set_content(f'<iframe src="{agent.url}/page/login.html#token={token}"></iframe>')
            expect(page.frame_locator("iframe").locator("#count")).to_have_text(re.compile(r"\d"))
            assert page.context.cookies()[0]["expires"] > 0
            script = """url => new Promise(resolve => Object.assign(new Image(),
                {src: url, onload: () => resolve(true), onerror: () => resolve(false)}))"""
            assert page.evaluate(script, f"{agent.url}/snapshot.jpg")
            page.goto(origins[1])
            assert not page.evaluate(script, f"{agent.url}/snapshot.jpg")
            policy = agent.send_request("/healthz").headers["Content-Security-Policy"]
            assert policy.endswith(f"frame-ancestors {origins[0]}")
