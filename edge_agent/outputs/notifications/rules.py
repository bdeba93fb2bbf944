"""Which events a receiver gets, and when: the filter, escalation and the cooldown. No I/O.

An event stays in the history's outbox while it is held here, so a restart loses none.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from edge_agent.analytics.settings import LEVELS
from edge_agent.outputs.settings import NotificationSettings
from edge_agent.outputs.status import Json


@dataclass(eq=False)
class Message:
    text: str
    """The event as the outbox stores it."""
    event: Json
    """The event as it will be sent."""
    raised_s: float
    """The event's time on the monotonic clock."""

    @property
    def region(self) -> tuple[object, ...]:
        return tuple(self.event.get(key) for key in ("device", "peer", "area", "camera", "zone"))

    @property
    def condition(self) -> tuple[object, ...]:
        """Within a region, the starts and ends of one condition alternate."""
        return tuple(self.event.get(key) for key in ("type", "measure", "name"))

    @property
    def is_start(self) -> bool:
        return bool(self.event["state"] == "start")


def matches_filter(settings: NotificationSettings, event: Json) -> bool:
    """Return True if the receiver with `settings` subscribes to `event`."""
    subject, peer = event.get("area") or event.get("camera"), event.get("peer")
    # A silent peer concerns the receivers of any of its cameras.
    is_listed = any(
        entry in (subject, peer) or (not subject and entry.startswith(f"{peer}:"))
        for entry in settings.cameras
    )
    if (settings.cameras and not is_listed) or (event.get("relayed") and not settings.relayed):
        return False
    if event["type"] == "fault":
        faults = settings.faults
        return faults if isinstance(faults, bool) else event["name"] in faults
    if event["type"] == "forecast" and (not settings.forecasts or settings.escalate_after_s):
        return False
    return event["name"] not in LEVELS[: LEVELS.index(settings.min_level)]


class Escalation:
    """Holds each start for `delay_s`, and releases it only if nobody has acknowledged it."""

    def __init__(
        self,
        delay_s: float,
        is_acknowledged: Callable[[str], bool],
        discard: Callable[[Message], None],
    ) -> None:
        self._delay_s, self._is_acknowledged, self._discard = delay_s, is_acknowledged, discard
        self._held: list[Message] = []

    def release_messages(self, arrived: list[Message], now_s: float) -> list[Message]:
        """Add `arrived`, and return the messages that are due at monotonic time `now_s`."""
        if not self._delay_s:
            return arrived
        messages, self._held = self._held + arrived, []
        released: list[Message] = []
        ended_ids = {message.event["id"] for message in messages if not message.is_start}
        held_ids, discarded_ids, blocked_regions = set(), set(), set()
        for message in messages:
            event_id = message.event["id"]
            if message.is_start:
                is_acknowledged = self._is_acknowledged(event_id)
                if event_id in ended_ids and (is_acknowledged or message.event["type"] == "fault"):
                    discarded_ids.add(event_id)
                # An acknowledged start is held until its end, so that the end is discarded too.
                elif is_acknowledged or now_s < message.raised_s + self._delay_s:
                    held_ids.add(event_id)
                else:
                    message.event["escalated"] = True
            elif event_id in held_ids or message.region in blocked_regions:
                blocked_regions.add(message.region)  # A region's ends keep their order.
                held_ids.add(event_id)
            if event_id in discarded_ids:
                self._discard(message)
            else:
                (self._held if event_id in held_ids else released).append(message)
        return released


class Cooldown:
    """After a region's message, holds its ends and their repeated starts for `duration_s`.

    A start of a condition that the receiver regards as inactive is never held.
    """

    def __init__(self, duration_s: float, discard: Callable[[Message], None]) -> None:
        self._duration_s, self._discard = duration_s, discard
        self._held: dict[object, list[Message]] = defaultdict(list)
        self._deadlines_s: dict[object, float] = {}

    def release_messages(self, arrived: list[Message], now_s: float) -> list[Message]:
        """Add `arrived`, and return the messages that are due at monotonic time `now_s`."""
        if not self._duration_s:
            return arrived
        released = []
        for message in arrived:
            held = self._held[message.region]
            is_rise = message.is_start and all(m.condition != message.condition for m in held)
            held.append(message)
            if is_rise:
                released += self._release_region(message.region, now_s)
        for region in list(self._held):
            if now_s >= self._deadlines_s.get(region, -math.inf):
                released += self._release_region(region, now_s)
        return released

    def _release_region(self, region: object, now_s: float) -> list[Message]:
        """Reduce each condition's messages to its last end and, if it is active, its last start."""
        self._deadlines_s[region] = now_s + self._duration_s
        held = self._held.pop(region)
        ends: dict[object, list[Message]] = defaultdict(list)
        last_messages = {message.condition: message for message in held}
        for message in held:
            if not message.is_start:
                ends[message.condition].append(message)
        kept = set(last_messages.values())
        for first, *repeats in ends.values():
            kept.add(last := repeats[-1] if repeats else first)
            if repeats:
                # The receiver knows only the id of the start that it got.
                last.event |= {"id": first.event["id"], "suppressed": len(repeats)}
                # The outbox keeps the end with that id, in case of a restart before delivery.
                first.text, last.text = last.text, first.text
        for message in held:
            if message not in kept:
                self._discard(message)
        return [message for message in held if message in kept]
