"""A report's period: whole days of a time zone, which may have 23 or 25 hours."""

import time
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from edge_agent.errors import UserError
from edge_agent.outputs.history.database import DAY_S, HOUR_S

MAX_DAYS = 366
QUARTER_HOUR_S = 900
_DEFAULT_DAYS = 7


@dataclass(frozen=True)
class Period:
    first_day: date
    last_day: date
    start_s: int
    end_s: int
    """Exclusive Unix time: the end of `last_day`, or the present if that is earlier."""
    timezone: tzinfo | None
    """None: this device's."""

    @property
    def file_stem(self) -> str:
        return f"report-{self.first_day}-{self.last_day}"

    @property
    def profile_step_s(self) -> int:
        """The longest step of UTC that never straddles a local hour."""
        times_s = (*range(self.start_s, self.end_s, DAY_S), self.end_s)
        return QUARTER_HOUR_S if any(self._is_offset_fractional(t) for t in times_s) else HOUR_S

    def to_local_time(self, time_s: float) -> datetime:
        """Return the Unix time `time_s` with the UTC offset that applied at that time."""
        return datetime.fromtimestamp(time_s, self.timezone).astimezone(self.timezone)

    def _is_offset_fractional(self, time_s: int) -> bool:
        return self.to_local_time(time_s // HOUR_S * HOUR_S).minute != 0


def parse_period(
    first_text: str | None, last_text: str | None, timezone_name: str | None
) -> Period:
    """Return the days from `first_text` to `last_text`, both included. Raises `UserError`.

    The last day defaults to today, and the first to six days before the last.
    """
    try:
        timezone = ZoneInfo(timezone_name.strip()) if timezone_name else None
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UserError(
            f"timezone={timezone_name!r} is unknown; write a name such as Europe/London"
        ) from None
    now_s = int(time.time())
    last_day = _parse_day(last_text) or datetime.fromtimestamp(now_s, timezone).date()
    first_day = _parse_day(first_text) or last_day - timedelta(_DEFAULT_DAYS - 1)
    if not 0 <= (last_day - first_day).days < MAX_DAYS:
        raise UserError(f"from {first_day} to {last_day} is not a period of 1 to {MAX_DAYS} days")
    start_s, end_s = (
        int(datetime.combine(day, datetime.min.time(), timezone).timestamp())
        for day in (first_day, last_day + timedelta(1))
    )
    if start_s > now_s:
        raise UserError(f"{first_day} is in the future; check the date and the clock")
    return Period(first_day, last_day, start_s, min(end_s, now_s + 1), timezone)


def _parse_day(text: str | None) -> date | None:
    if not text:
        return None
    try:
        if 1971 <= (day := date.fromisoformat(text.strip())).year <= 2999:
            return day
    except ValueError:
        pass
    raise UserError(f"{text!r} is not a date from 1971 to 2999; write YYYY-MM-DD")
