import base64
import email
import email.policy
import io
import logging
import threading

import pytest
from aiosmtpd.controller import Controller

from edge_agent.daemon.config import load_config
from edge_agent.errors import UserError
from edge_agent.outputs.notifications import receiver as receiver_module
from edge_agent.outputs.notifications.senders import create_sender
from edge_agent.outputs.settings import NotificationSettings
from tests.helpers.agent import raise_event, run_command, run_daemon, write_config
from tests.helpers.servers import WebhookReceiver
from tests.helpers.waiting import find_free_port, wait_until

CAMERA = {"max_fps": 2}
SECRET = "s3cr3t-t0ken"


@pytest.fixture(autouse=True)
def shorten_retries(monkeypatch):
    monkeypatch.setattr(receiver_module, "_POLL_INTERVAL_S", 0.02)
    monkeypatch.setattr(receiver_module, "_MAX_RETRY_S", 0.05)


def list_keys(bodies):
    return [f"{body['id']} {body['state']}" for body in bodies]


def test_failing_receivers_delay_no_other_and_catch_up(tmp_path, model, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    # The daemon's handler is on the root logger. pytest's also reads loggers that do not propagate.
    log = io.StringIO()
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(log)])
    unblock = threading.Event()
    with (
        WebhookReceiver().start() as healthy,
        WebhookReceiver(lambda _: unblock.wait() and 200).start() as blocked,
        WebhookReceiver() as down,
    ):
        urls = {
            "blocked": blocked.url,
            "down": f"http://user:{SECRET}@127.0.0.1:{down.port}/{SECRET}?key={SECRET}",
            "apprise": f"json://127.0.0.1:{down.port}/{SECRET}",
            "healthy": healthy.url,
        }
        tables = {name: {"url": url} for name, url in urls.items()}
        with run_daemon(write_config(tmp_path, CAMERA, notifications=tables), model) as agent:
            agent.wait_for_count()
            for state in ("start", "end"):
                raise_event(agent, "a", state)
            events = agent.send_request("/api/events").json()["events"]
            assert healthy.wait_for_bodies(2) == events[::-1]
            assert blocked.bodies == []
            unblock.set()

            def get_problem():
                return agent.get_status()["health"]["notifications"] or ""

            wait_until(lambda: all(f"reaching {n}" in get_problem() for n in ("down", "apprise")))
            monkeypatch.setattr(receiver_module, "_UNHEALTHY_AFTER_S", 0)
            assert agent.send_request("/healthz").status == 503
            responses = [agent.send_request(f"/api/notifications/{n}/test", "POST") for n in urls]
            assert [response.status for response in responses] == [200, 502, 502, 200]
            paths = ("/api/status", "/api/notifications", "/metrics", "/api/audit")
            for response in [*responses, *map(agent.send_request, paths)]:
                assert SECRET.encode() not in response.body

            down.start().wait_for_bodies(4)
            assert list_keys(b for b in down.bodies if "id" in b) == ["a start", "a end"]
            assert [b["title"] for b in down.bodies if "title" in b] == [
                "warning alert at box/main",
                "Ended: warning alert at box/main",
            ]
            wait_until(lambda: not get_problem())
            assert agent.send_request("/healthz").status == 200
    assert "alarms are not reaching down" in log.getvalue()
    assert SECRET not in log.getvalue()


def test_alert_is_delivered_after_the_daemon_is_killed(tmp_path, model):
    with WebhookReceiver() as receiver:
        tables = {"desk": {"url": receiver.url}}
        camera = CAMERA | {"alerts": {"count": [0.5], "hold_s": 0}}
        path = write_config(tmp_path, camera, notifications=tables)
        with run_command("run", "--config", path) as agent:
            (alert,) = wait_until(lambda: agent.get_camera_status()["alerts"])
            wait_until(lambda: agent.get_status()["health"]["notifications"])
            agent.process.kill()
        receiver.start()
        with run_daemon(write_config(tmp_path, CAMERA, notifications=tables), model) as agent:
            receiver.wait_for_bodies(2)
            assert agent.send_request(f"/api/incidents/{alert['id']}").json()["interrupted"]
        with run_daemon(path, model) as agent:
            raise_event(agent, "next")
            keys = list_keys(receiver.wait_for_bodies(3))
        assert keys[:3] == [f"{alert['id']} start", f"{alert['id']} end", "next start"]


def test_escalation_survives_a_restart_and_skips_acknowledged_alerts(tmp_path, model):
    with WebhookReceiver().start() as receiver:
        tables = {"chief": {"url": receiver.url, "escalate_after_s": 600}}
        with run_daemon(write_config(tmp_path, CAMERA, notifications=tables), model) as agent:
            raise_event(agent, "seen", type="fault", name="covered")
            raise_event(agent, "ignored")
            assert agent.send_request("/api/incidents/seen/acknowledge", "POST").status == 200
        assert receiver.bodies == []
        tables["chief"]["escalate_after_s"] = 0.5
        with run_daemon(write_config(tmp_path, CAMERA, notifications=tables), model) as agent:
            receiver.wait_for_bodies(2)
            raise_event(agent, "blind", type="fault", name="covered")
            receiver.wait_for_bodies(3)
        assert list_keys(receiver.bodies) == ["ignored start", "ignored end", "blind start"]
        assert receiver.bodies[2]["escalated"]


def test_rejected_event_blocks_only_its_own_zone(tmp_path, model):
    with WebhookReceiver(lambda body: 400 if body["id"] == "bad" else 200).start() as receiver:
        tables = {"desk": {"url": receiver.url}}
        with run_daemon(write_config(tmp_path, CAMERA, notifications=tables), model) as agent:
            raise_event(agent, "bad", zone="a")
            raise_event(agent, "good", zone="b")
            assert list_keys(receiver.wait_for_bodies(1)) == ["good start"]


def test_image_is_attached_only_on_request(tmp_path, model, request):
    mails = []

    class Mailbox:
        async def handle_DATA(self, server, session, envelope):
            mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    smtp_server = Controller(Mailbox(), hostname="127.0.0.1", port=find_free_port())
    smtp_server.start()
    request.addfinalizer(smtp_server.stop)
    mail_url = f"mailto://127.0.0.1:{smtp_server.port}?from=box@example.org&to=desk@example.org"
    with (
        WebhookReceiver().start() as default,
        WebhookReceiver().start() as with_image,
        WebhookReceiver().start() as ntfy,
    ):
        (tmp_path / "url").write_text(f"{with_image.url}\r\n")
        tables = {
            "default": {"url": default.url},
            "image": {"url_file": "url", "image": "heat"},
            "ntfy": {"url": f"ntfy://127.0.0.1:{ntfy.port}/crowd?mode=private"},
            "mail": {"url": mail_url, "image": "overlay"},
        }
        with run_daemon(write_config(tmp_path, CAMERA, notifications=tables), model) as agent:
            agent.wait_for_count()
            raise_event(agent, "a", message="<b>Süd</b> reached warning")
            assert "image_jpeg" not in default.wait_for_bodies(1)[0]
            jpeg = base64.b64decode(with_image.wait_for_bodies(1)[0]["image_jpeg"])
            assert jpeg.startswith(b"\xff\xd8")
            assert ntfy.wait_for_bodies(1)[0]["topic"] == "crowd"
            (mail,) = wait_until(lambda: mails)
    assert mail["Subject"] == "warning alert at box/main"
    assert mail.get_body().get_content_type() == "text/plain"
    assert mail.get_body().get_content().startswith("<b>Süd</b> reached warning")
    assert [part.get_content_type() for part in mail.iter_attachments()] == ["image/jpeg"]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({}, "either url or url_file"),
        ({"url": f"127.0.0.1/{SECRET}"}, "no scheme"),
        ({"url": "http://127.0.0.1", "cameras": ["mian"]}, "mian"),
        ({"url": "http://127.0.0.1", "faults": ["ofline"]}, "offline"),
    ],
)
def test_invalid_receiver_is_refused(tmp_path, table, expected):
    with pytest.raises(UserError, match=expected) as error:
        load_config(write_config(tmp_path, notifications={"desk": table}))
    assert SECRET not in str(error.value)


@pytest.mark.parametrize("url", [f"nosuch://127.0.0.1/{SECRET}", f"http://127.0.0.1:x/{SECRET}"])
def test_invalid_url_is_reported_without_its_secret(url):
    with pytest.raises(UserError, match="url") as error:
        create_sender(NotificationSettings(url=url))
    assert SECRET not in str(error.value)
