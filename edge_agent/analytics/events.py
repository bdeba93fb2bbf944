"""The start or the end of something that an operator should hear about."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

MotionMeasure = Literal["counterflow", "stoppage", "pressure"]


@dataclass(frozen=True)
class Event:
    type: Literal["alert", "forecast", "fault"]
    state: Literal["start", "end"]
    id: str
    """The same at the start and at the end."""
    camera: str
    name: str
    """An alert's level, or a fault's kind."""
    message: str
    zone: str | None = None
    measure: Literal["count", "density"] | MotionMeasure | None = None
    value: float | None = None
    threshold: float | None = None


@dataclass
class Latch:
    """One alert's state, which changes only after a hold time."""

    live: Event | None = None
    since_s: float | None = None

    def should_toggle(self, is_active: bool, now_s: float, hold_s: float) -> bool:
        """Return True once `is_active` has differed from the present state for the hold time."""
        if is_active == (self.live is not None):
            self.since_s = None
        elif self.since_s is None:
            self.since_s = now_s
        if self.since_s is None or now_s - self.since_s < hold_s:
            return False
        self.since_s = None
        return True

    def end_event(self, reason: str, value: float | None = None) -> Iterator[Event]:
        if live := self.live:
            self.live = None
            yield replace(live, state="end", value=value, message=reason)
