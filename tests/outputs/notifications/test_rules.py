import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.outputs.notifications.rules import Cooldown, Escalation, Message, matches_filter
from edge_agent.outputs.settings import NotificationSettings


def build_message(event_id, state, name="warning", raised_s=0, **fields):
    event = {"type": "alert", "id": event_id, "state": state, "name": name, "camera": "a"} | fields
    return Message(f"{event_id} {state}", event, raised_s)


def list_keys(messages):
    return [f"{message.event['id']} {message.event['state']}" for message in messages]


@pytest.mark.parametrize(
    ("settings", "fields", "expected"),
    [
        ({}, {"name": "busy"}, True),
        ({}, {"type": "forecast"}, True),
        ({"forecasts": False}, {"type": "forecast"}, False),
        ({"escalate_after_s": 5}, {"type": "forecast"}, False),
        ({"min_level": "warning"}, {"name": "busy"}, False),
        ({"min_level": "warning"}, {"measure": "stoppage"}, True),
        ({"min_level": "critical"}, {"type": "fault", "name": "covered"}, True),
        ({"faults": False}, {"type": "fault", "name": "covered"}, False),
        ({"faults": ["offline"]}, {"type": "fault", "name": "covered"}, False),
        ({"faults": ["offline"]}, {"type": "fault", "name": "offline"}, True),
        ({"cameras": ["b"]}, {}, False),
        ({"cameras": ["b"]}, {"camera": None, "area": "b"}, True),
    ],
)
def test_filter_selects_by_camera_level_and_fault(settings, fields, expected):
    event = build_message("x", "start", **fields).event
    assert (
        matches_filter(NotificationSettings(url="json://127.0.0.1", **settings), event) is expected
    )


def test_cooldown_reduces_flapping_to_one_start_and_one_end():
    cooldown, sent = Cooldown(60, lambda message: None), []
    for index in range(10):
        for state in ("start", "end"):
            sent += cooldown.release_messages([build_message(index, state)], index)
    assert list_keys(sent) == ["0 start"]
    (end,) = cooldown.release_messages([], 60)
    assert (list_keys([end]), end.text, end.event["suppressed"]) == (["0 end"], "0 end", 9)


@given(st.lists(st.tuples(st.sampled_from(["busy", "warning", "critical"]), st.integers(0, 40))))
def test_cooldown_never_hides_an_active_level_and_converges(toggles):
    done, active_ids, believed_ids, texts, now_s = [], {}, {}, [], 0
    cooldown = Cooldown(60, done.append)

    def deliver_messages(messages):
        done.extend(messages)
        for event in (message.event for message in messages):
            if event["state"] == "start":
                assert event["name"] not in believed_ids
                believed_ids[event["name"]] = event["id"]
            else:
                assert believed_ids.pop(event["name"]) == event["id"]

    for index, (level, delay_s) in enumerate(toggles):
        now_s += delay_s
        if level in active_ids:
            message = build_message(active_ids.pop(level), "end", level)
        else:
            message = build_message(active_ids.setdefault(level, index), "start", level)
        texts.append(message.text)
        deliver_messages(cooldown.release_messages([message], now_s))
        assert active_ids.keys() <= believed_ids.keys()
    deliver_messages(cooldown.release_messages([], now_s + 60))
    assert believed_ids == active_ids
    assert sorted(message.text for message in done) == sorted(texts)


def test_escalation_releases_only_unacknowledged_incidents():
    discarded = []
    escalation = Escalation(30, {"seen"}.__contains__, discarded.append)
    messages = [
        *(build_message(name, "start", zone=name) for name in ("seen", "ignored", "brief")),
        *(build_message(name, "start", "offline", type="fault") for name in ("blind", "healed")),
        build_message("brief", "end", zone="brief"),
        build_message("healed", "end", "offline", type="fault"),
    ]
    assert escalation.release_messages(messages, 29) == []
    released = escalation.release_messages([], 30)
    assert list_keys(released) == ["ignored start", "brief start", "blind start", "brief end"]
    assert released[0].event["escalated"]
    ends = [build_message(name, "end", zone=name) for name in ("seen", "ignored")]
    assert list_keys(escalation.release_messages(ends, math.inf)) == ["ignored end"]
    assert list_keys(discarded) == ["healed start", "healed end", "seen start", "seen end"]
