import time
from datetime import datetime

import pytest

from edge_agent.outputs.notifications.rules import matches_filter
from edge_agent.outputs.settings import NotificationSettings
from edge_agent.outputs.site.alarms import DeviceAlarms, sort_alarms
from edge_agent.outputs.site.peer import Peer
from edge_agent.outputs.site.relay import EventRelay
from edge_agent.outputs.site.settings import PeerSettings
from edge_agent.outputs.status import StatusProvider
from tests.helpers.site import ScriptedPeer, build_camera_status


class SimulatedLink:
    def __init__(self, clock_offset_s=0):
        self.remote, self.events, self.now_s = ScriptedPeer(clock_offset_s), [], 0
        self.restart_daemon()

    def restart_daemon(self):
        self.peer = Peer("north", PeerSettings(url="http://127.0.0.1:1"), lambda: self.now_s)
        device = StatusProvider("room", None, {}, {})
        self._relay = EventRelay(self.peer, device, self.events, self.events.append)
        time.sleep(0.02)  # Event times have a resolution of 1 ms.

    def sync_events(self):
        """Return the id and the state of each newly relayed event."""
        previous_count = len(self.events)
        self.peer.record_status(self.remote.get_status(), time.time())
        self._relay.relay_events(self.remote.events, self.now_s)
        time.sleep(0.02)
        return [(event["id"], event["state"]) for event in self.events[previous_count:]]


def test_first_contact_relays_only_what_is_active():
    link = SimulatedLink(clock_offset_s=-60)
    link.remote.raise_event("past")
    link.remote.raise_event("past", "end")
    link.remote.raise_event("active")
    link.remote.raise_event("beyond the page", is_stored=False)
    link.remote.clock_offset_s = 0
    assert link.sync_events() == [("beyond the page", "start"), ("active", "start")]
    assert link.sync_events() == []


@pytest.mark.parametrize("clock_offset_s", [-86_400, 86_400])
def test_restart_relays_missed_events_once_on_the_local_clock(clock_offset_s):
    link = SimulatedLink(clock_offset_s)
    link.remote.raise_event("long")
    assert link.sync_events() == [("long", "start")]
    link.remote.raise_event("missed")
    link.remote.raise_event("missed", "end")
    link.restart_daemon()
    assert link.sync_events() == [("missed", "start"), ("missed", "end")]
    link.remote.raise_event("long", "end")
    assert link.sync_events() == [("long", "end")]
    link.restart_daemon()
    assert link.sync_events() == []
    for event in link.events:
        assert abs(datetime.fromisoformat(event["time"]).timestamp() - time.time()) < 600
        assert (event["camera"], event["peer"]) == ("north:gate", "north")


def test_start_whose_end_is_lost_ends_after_a_timeout():
    link = SimulatedLink()
    link.remote.raise_event("a")
    link.sync_events()
    link.remote.raise_event("a", "end", is_stored=False)
    assert link.sync_events() == []
    link.now_s = 10
    assert link.sync_events() == [("a", "end")]
    assert link.events[-1]["interrupted"]


def test_expired_status_has_no_values_and_keeps_its_alerts():
    link = SimulatedLink()
    link.remote.raise_event("a")
    link.remote.cameras["gate"]["level"] = "warning"
    link.sync_events()
    link.now_s = 3.1
    status = link.peer.get_status()
    camera, zone = status["cameras"]["gate"], status["cameras"]["gate"]["zones"]["door"]
    assert (status["count"], camera["count"], zone["count"], zone["level"]) == (None,) * 4
    assert (camera["level"], len(camera["alerts"]), link.peer.is_silent) == ("warning", 1, False)
    link.now_s = 5.1
    assert link.peer.is_silent


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [True, True]),
        ({"relayed": False}, [False, True]),
        ({"cameras": ["north"]}, [True, True]),
        ({"cameras": ["north:gate"]}, [True, True]),
        ({"cameras": ["north:hall"]}, [False, True]),
        ({"cameras": ["gate", "south"]}, [False, False]),
    ],
)
def test_receiver_filter_matches_relayed_alerts_and_silence(settings, expected):
    alert = {"type": "alert", "name": "busy", "camera": "north:gate", "relayed": "time"}
    silence = {"type": "fault", "name": "offline", "camera": None}
    receiver = NotificationSettings(url="http://127.0.0.1:1", **settings)
    assert [matches_filter(receiver, e | {"peer": "north"}) for e in (alert, silence)] == expected


def test_alarm_list_has_every_gap_in_order_of_severity():
    remote = ScriptedPeer()
    for name in ("blind", "unarmed", "unmeasured"):
        remote.cameras[name] = build_camera_status(name)
    remote.cameras["blind"] |= {"count": None, "fault": {"kind": "covered", "message": "covered"}}
    remote.cameras["unarmed"]["zones"]["door"] |= {"level": None, "not_armed": "No level."}
    remote.cameras["unmeasured"]["zones"]["door"]["level"] = None
    remote.raise_event("superseded", name="busy")
    remote.raise_event("crowd", name="critical")
    remote.raise_event("stoppage", measure="stoppage")
    remote.raise_event("trend", type="forecast")
    status = remote.get_status() | {"health": {"notifications": "failing", "clock": "jumped"}}
    alarms = sort_alarms(DeviceAlarms("box", "", status, [], ()).list_alarms())
    assert [(alarm["severity"], alarm["message"]) for alarm in alarms] == [
        ("critical", "crowd text"),
        ("warning", "stoppage text"),
        ("fault", "covered"),
        ("fault", "failing"),
        ("unknown", "Door: the level cannot be evaluated now"),
        ("forecast", "trend text"),
        ("unarmed", "Door: No level."),
        ("notice", "jumped"),
    ]
