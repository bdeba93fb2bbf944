import json
import logging
from contextlib import ExitStack

import pytest

from edge_agent.cli import main
from edge_agent.outputs.site import peer as peer_module
from edge_agent.web import peer_poller
from edge_agent.web.credentials import write_self_signed_certificate
from tests.helpers.agent import EVERYTHING, raise_event, run_daemon, write_config
from tests.helpers.servers import Broker, Subscriber, WebhookReceiver
from tests.helpers.site import ScriptedPeer, get_site, run_control_room, wait_for_alarm
from tests.helpers.waiting import find_free_port, wait_until

ALERTS = {"count": [0.01], "hold_s": 0, "forecast_s": 0}
CAMERA = {"max_fps": 1, "zones": {"hall": {"points": EVERYTHING, "alerts": ALERTS}}}
TOKEN = "the-peer-token"


@pytest.fixture(autouse=True)
def poll_quickly(monkeypatch):
    monkeypatch.setattr(peer_poller, "POLL_INTERVAL_S", 0.1)


@pytest.fixture
def receiver():
    with WebhookReceiver().start() as receiver:
        yield receiver


def wait_for_notification(receiver, **fields):
    return wait_until(lambda: next((b for b in receiver.bodies if fields.items() <= b.items()), 0))


def test_control_room_shows_relays_and_acknowledges_over_tls(tmp_path, model, receiver, caplog):
    caplog.set_level(logging.DEBUG)
    write_self_signed_certificate(tmp_path / "c.pem", tmp_path / "k.pem", "127.0.0.1")
    path = write_config(tmp_path, CAMERA, web={"certificate": "c.pem", "key": "k.pem"})
    with run_daemon(path, model) as north:
        accounts = north.daemon.server.authenticator.accounts
        accounts.add_user("admin", "admin", "long password")
        token = accounts.add_token("room", "operator")
        trusted = {"url": north.url, "ca_file": "../c.pem", "token": token}
        peers = {
            "north": trusted,
            "untrusted": {"url": north.url + "/a", "token": token},
            "refused": trusted | {"url": north.url + "/b", "token": "wrong"},
        }
        areas = {"all": {"parts": ["north:main/hall"], "alerts": ALERTS}}
        with run_control_room(
            tmp_path, peers, areas=areas, notifications={"hook": {"url": receiver.url}}
        ) as room:
            assert room.daemon.device.loaded_model is None
            alarm = wait_for_alarm(room, "hall reached busy", device="north", camera="main")
            (incident_id,) = alarm["incident_ids"]
            wait_for_notification(receiver, id=incident_id, camera="north:main", peer="north")
            wait_for_notification(receiver, area="all", name="busy", camera=None)
            wait_for_alarm(room, "certificate is not trusted", location="untrusted")
            wait_for_alarm(room, "refuses the token", location="refused")
            devices = get_site(room)["devices"]
            assert list(devices) == list(peers)
            assert devices["north"]["count"] > 0
            assert devices["north"]["model"].startswith("fast")
            assert devices["refused"]["count"] is room.get_status()["count"] is None

            image = room.send_request("/api/peers/north/snapshot.jpg?camera=main&thumbnail=1")
            assert image.image().shape == (360, 480, 3)
            assert room.send_request("/api/peers/refused/snapshot.jpg").status == 502
            assert (
                'edge_agent_area_people{area="all"}' in room.send_request("/metrics").body.decode()
            )
            wait_until(
                lambda: room.send_request("/api/history?area=all&span_s=60").json()["series"]
            )

            room_accounts = room.daemon.server.authenticator.accounts
            route = f"/api/peers/north/incidents/{incident_id}/acknowledge"
            for name, role, expected_status in (("wall", "viewer", 403), ("ann", "operator", 200)):
                headers = {"Authorization": f"Bearer {room_accounts.add_token(name, role)}"}
                response = room.send_request(route, "POST", {"note": "seen"}, headers)
                assert response.status == expected_status
            acknowledgement = north.daemon.incidents.find_incident(incident_id)["acknowledgement"]
            assert [acknowledgement[key] for key in ("by", "via", "note")] == [
                "ann",
                "room",
                "seen",
            ]
            wait_for_alarm(room, "hall reached busy", acknowledgement=acknowledgement)
            assert room.daemon.site.is_acknowledged(incident_id)
            assert room.daemon.incidents.find_incident(incident_id) is None
            for route in ("site", "status", "events", "incidents", "audit"):
                assert token.encode() not in room.send_request(f"/api/{route}").body
    assert token not in caplog.text


def test_peers_that_list_each_other_relay_each_event_once(tmp_path, model):
    ports = {"a": find_free_port(), "b": find_free_port()}
    with ExitStack() as stack:
        agents = []
        for name, other in ("ab", "ba"):
            (tmp_path / name).mkdir()
            peers = {other: {"url": f"http://127.0.0.1:{ports[other]}"}}
            tables = {"device": name, "web": {"port": ports[name]}, "peers": peers}
            path = write_config(tmp_path / name, {"max_fps": 1}, **tables)
            agents.append(stack.enter_context(run_daemon(path, model)))

        def list_ids(agent):
            events = agent.send_request("/api/events").json()["events"]
            return [event["id"] for event in events if event["type"] == "alert"][::-1]

        # Each event is relayed by the sync that would also echo the previous one.
        for index in range(4):
            raise_event(agents[index % 2], str(index))
            wait_until(lambda index=index: str(index) in list_ids(agents[1 - index % 2]))
        assert list_ids(agents[0]) == list_ids(agents[1]) == ["0", "1", "2", "3"]
        site = get_site(agents[0])
        assert list(site["devices"]) == ["a", "b"]
        assert "devices" not in site["devices"]["b"]


def test_silent_peer_is_an_incident_a_notification_and_an_mqtt_event(
    tmp_path, receiver, monkeypatch
):
    monkeypatch.setattr(peer_module, "STATUS_TTL_S", 1)
    monkeypatch.setattr(peer_module, "SILENCE_TIMEOUT_S", 1.5)
    with ExitStack() as stack:
        remote, broker = stack.enter_context(ScriptedPeer()), stack.enter_context(Broker(tmp_path))
        broker.start()
        subscriber = stack.enter_context(Subscriber(broker))
        tables = {"mqtt": broker.get_settings(), "areas": {"all": {"parts": ["north:gate/door"]}}}
        tables["notifications"] = {"hook": {"url": receiver.url}}
        room = stack.enter_context(
            run_control_room(tmp_path, {"north": {"url": remote.url}}, **tables)
        )
        wait_until(lambda: '"count": 5.0' in str(subscriber.list_payloads("/areas/all/state")))
        assert room.send_request("/healthz").status == 200
        remote.raise_event("crowd")
        wait_for_alarm(room, "crowd text", stale=False)

        remote.is_answering.clear()
        start = wait_for_notification(receiver, type="fault", name="offline", peer="north")
        wait_for_alarm(room, "silent", incident_ids=[start["id"]], active=True)
        wait_for_alarm(room, "crowd text", stale=True, active=True)
        wait_for_alarm(room, "The sum is unknown: no count from north:gate/door")
        wait_until(lambda: start["id"] in str(subscriber.list_payloads("/events")))
        assert get_site(room)["devices"]["north"]["count"] is None
        assert room.send_request("/healthz").status == 503

        remote.is_answering.set()
        wait_for_notification(receiver, id=start["id"], state="end")
        wait_for_alarm(room, "silent", active=False)


def test_first_release_peer_is_acknowledged_here_across_a_restart(tmp_path, receiver):
    with ScriptedPeer(clock_offset_s=3600) as remote:
        peers, hook = {"north": {"url": remote.url}}, {"hook": {"url": receiver.url}}
        remote.raise_event("crowd")
        with run_control_room(tmp_path, peers, notifications=hook) as room:
            wait_for_notification(receiver, id="crowd")
            wait_for_alarm(room, "does not report unarmed zones")
            wait_for_alarm(room, "3600 s ahead")
            assert room.send_request("/api/incidents/crowd/acknowledge", "POST").status == 200
        with run_control_room(tmp_path, peers, notifications=hook) as room:
            wait_until(lambda: wait_for_alarm(room, "crowd text", active=True)["acknowledgement"])
            for index in range(15):  # More than one short page of events.
                remote.raise_event(f"brief{index}")
                remote.raise_event(f"brief{index}", "end")
            remote.raise_event("crowd", "end")
            wait_for_notification(receiver, id="crowd", state="end")
            wait_until(
                lambda: len(wait_for_alarm(room, "brief", active=False)["incident_ids"]) == 15
            )
    assert len(receiver.bodies) == 32


def test_invalid_responses_are_visible_and_never_quoted(tmp_path):
    with ScriptedPeer() as remote:
        status = json.dumps(remote.get_status())
        with run_control_room(tmp_path, {"north": {"url": remote.url, "token": TOKEN}}) as room:
            for path, response, message in [
                ("/api/status", (200, f"<html>{TOKEN}"), "did not return a JSON object"),
                ("/api/status", (200, status.replace("5.0", '"5"')), "edge-agent's fields"),
                ("/api/status", (200, status.replace("5.0", "NaN")), "did not return a JSON"),
                ("/api/status", (302, TOKEN), "HTTP 302"),
                ("/api/events", (500, TOKEN), "Its alarms are not being relayed"),
            ]:
                remote.overrides = {path: response}
                wait_for_alarm(room, message)
                assert TOKEN not in json.dumps(get_site(room))
            assert room.send_request("/snapshot.jpg").status == 404


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (
            {"notifications": {"a": {"url": "nosuch://hunter2"}}},
            "notifications.a: Apprise does not",
        ),
        ({"peers": {"a": {"url": "https://127.0.0.1:1", "ca_file": "x"}}}, "peers.a.ca_file"),
        ({"peers": {"a": {"url": "https://127.0.0.1:1", "token": "hunter2\nx"}}}, "one line"),
    ],
)
def test_check_flag_refuses_unusable_receivers_and_peers(tmp_path, capsys, tables, message):
    assert main(["run", "--config", str(write_config(tmp_path, **tables)), "--check"]) == 1
    error_text = capsys.readouterr().err
    assert message in error_text
    assert "hunter2" not in error_text


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"areas": {"a": {"parts": ["north:gat"]}}}, "areas.a: no such camera or zone: north:gat"),
        (
            {"notifications": {"a": {"url": "http://127.0.0.1:1", "cameras": ["north:gat"]}}},
            "notifications.a.cameras: north:gat does not exist",
        ),
    ],
)
def test_doctor_checks_the_ids_on_a_peer(tmp_path, capsys, tables, message):
    with ScriptedPeer() as remote:
        path = write_config(tmp_path, cameras={}, peers={"north": {"url": remote.url}}, **tables)
        assert main(["doctor", "--config", str(path), "--json"]) == 1
    checks = json.loads(capsys.readouterr().out)["checks"]
    (failure,) = [check for check in checks if check["status"] == "fail"]
    assert message in failure["message"]
