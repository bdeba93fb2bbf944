"""Count people across lines: by their tracks where boxes find them, and otherwise by flux."""

import math
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from edge_agent.analytics.body_scale import BodyScale
from edge_agent.analytics.floor import Doubles, Floor
from edge_agent.analytics.line_flux import LineFlux
from edge_agent.analytics.optical_flow import FlowField
from edge_agent.analytics.polygons import Corner, compute_cross_product
from edge_agent.analytics.settings import LineSettings
from edge_agent.analytics.tracking import Track, Tracker
from edge_agent.common.arrays import Floats

_DEAD_BAND = 0.1
"""Feet within this many body heights of a line are on neither side."""
_CONFIRM_FRAMES = 2
_MIN_TRAVEL, _MIN_RETURN_TRAVEL = 0.3, 0.5
"""A crossing spans this many body heights, or the person is only swaying."""
_MAX_UNBOXED_PEOPLE = 3.0
_MAX_UNBOXED_FRACTION = 0.2
"""With more than both of these near a line, tracks are unreliable, and flux counts everyone."""
_RELEASE_FRACTION = 0.5
_HEAD_REGION = (0.25, 0.3)
"""Density within this many body heights of a tracked head, in x and y, is that person's."""
_SMOOTHING_S = 1.0
_MODE_INTERVAL_S = 0.25
_REFIT_INTERVAL_S = 1.0
_RATE_WINDOW_S = 20.0
_MIN_RATE_SPAN_S = 5.0


@dataclass(frozen=True)
class LineFlow:
    flow: float
    """People a minute, in both directions together."""
    flow_per_m: float | None


@dataclass
class _Side:
    is_right: bool
    feet: Corner
    """Where the person last was on this side."""
    reach: float
    """The farthest that the person has been from the line on this side, in body heights."""
    min_travel: float = _MIN_TRAVEL
    frames_across: int = 0


@dataclass
class _Line:
    ends: list[Corner]
    flux: LineFlux
    length_m: float | None
    is_dense: bool = False
    nearby_people: float = 0.0
    nearby_boxes: float = 0.0
    recent_totals: deque[tuple[float, float]] = field(default_factory=deque)

    def update_mode(self, flow: FlowField, box_tops: Doubles, gain: float) -> None:
        people = self.flux.find_nearby(flow.points) @ flow.people
        self.nearby_people += gain * (people - self.nearby_people)
        self.nearby_boxes += gain * (self.flux.find_nearby(box_tops).sum() - self.nearby_boxes)
        limit = max(_MAX_UNBOXED_PEOPLE, _MAX_UNBOXED_FRACTION * self.nearby_people)
        limit *= _RELEASE_FRACTION if self.is_dense else 1
        self.is_dense = abs(self.nearby_people - self.nearby_boxes) > limit


class LineCounter:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], float] = {}
        self._settings: Mapping[str, LineSettings] = {}
        self._floor: Floor | None = None
        self._lines: dict[str, _Line] = {}
        self._frame_wh = (0, 0)
        self._tracker = Tracker()
        self._sides: dict[int, dict[str, _Side]] = {}
        self._refit_s, self._mode_age_s = -math.inf, 0.0

    @property
    def totals(self) -> Counter[tuple[str, str]]:
        """By line and direction, `in` or `out`."""
        return Counter({key: round(total) for key, total in self._totals.items()})

    def apply_settings(self, lines: Mapping[str, LineSettings], floor: Floor | None = None) -> None:
        """Follow new settings. A line that keeps its id keeps its totals."""
        if lines != self._settings:
            self._sides = {}
        self._settings, self._floor, self._lines = lines, floor, {}
        keys = [(name, direction) for name in lines for direction in ("in", "out")]
        self._totals = {key: self._totals.get(key, 0.0) for key in keys}

    def update(
        self,
        boxes_xyxy: Floats,
        frame_wh: tuple[int, int],
        time_s: float,
        flow: FlowField | None,
        scale: BodyScale,
    ) -> None:
        """Add one frame. Without `flow`, only tracks are counted in it."""
        if frame_wh != self._frame_wh:
            self._frame_wh, self._tracker, self._sides, self._lines = frame_wh, Tracker(), {}, {}
        if not self._lines:
            self._lines = {name: self._build_line(line) for name, line in self._settings.items()}
            self._refit_s = -math.inf
        if not 0 <= time_s - self._refit_s < _REFIT_INTERVAL_S:
            self._refit_s = time_s
            for name, line in self._lines.items():
                line.flux.fit_geometry(scale)
                self._record_total(name, time_s)
        if sparse_lines := [name for name, line in self._lines.items() if not line.is_dense]:
            visible_tracks = self._tracker.update(boxes_xyxy, time_s)
            self._sides = {t.id: self._sides.get(t.id, {}) for t in self._tracker.tracks}
            for name in sparse_lines:
                for track in visible_tracks:
                    self._update_side(track, name, *self._lines[name].ends)
        if flow and self._lines:
            is_untracked = self._find_untracked(flow, time_s) if sparse_lines else np.ones(1)
            for name, line in self._lines.items():
                is_counted = np.ones(1) if line.is_dense else is_untracked
                entered, left = line.flux.count_crossings(flow, is_counted)
                self._totals[name, "in"] += entered
                self._totals[name, "out"] += left
            self._mode_age_s += flow.step_s
            if self._mode_age_s >= _MODE_INTERVAL_S:
                self._update_modes(flow, boxes_xyxy)

    def record_gap(self) -> None:
        """Exclude the time of a fault from the rates."""
        for line in self._lines.values():
            line.recent_totals.clear()

    def compute_rates(self) -> dict[str, LineFlow]:
        """Return the recent flow of each line that has been watched for long enough."""
        rates = {}
        for name, line in self._lines.items():
            recent = line.recent_totals
            if recent and (span_s := recent[-1][0] - recent[0][0]) >= _MIN_RATE_SPAN_S:
                flow = 60 * (recent[-1][1] - recent[0][1]) / span_s
                rates[name] = LineFlow(flow, flow / line.length_m if line.length_m else None)
        return rates

    def _update_modes(self, flow: FlowField, boxes_xyxy: Floats) -> None:
        gain, self._mode_age_s = -math.expm1(-self._mode_age_s / _SMOOTHING_S), 0.0
        box_tops = np.stack([boxes_xyxy[:, ::2].mean(axis=1), boxes_xyxy[:, 1]], axis=1)
        for name, line in self._lines.items():
            line.update_mode(flow, box_tops, gain)
            for sides in self._sides.values() if line.is_dense else ():
                sides.pop(name, None)

    def _build_line(self, line: LineSettings) -> _Line:
        length_m = math.nan
        if self._floor:
            length_m = math.hypot(
                *map(np.ptp, self._floor.project_feet_to_floor(*np.array(line.points).T))
            )
        return _Line(
            [(x * self._frame_wh[0], y * self._frame_wh[1]) for x, y in line.points],
            LineFlux(line, self._frame_wh, self._floor),
            length_m if length_m > 0 else None,
        )

    def _record_total(self, name: str, time_s: float) -> None:
        recent = self._lines[name].recent_totals
        recent.append((time_s, self._totals[name, "in"] + self._totals[name, "out"]))
        while not 0 <= time_s - recent[0][0] <= _RATE_WINDOW_S:
            recent.popleft()

    def _find_untracked(self, flow: FlowField, time_s: float) -> Doubles:
        """Return 1 for each block of `flow` that is not near the head of a tracked person."""
        heads = [
            (t.x + t.vx * (time_s - t.seen_s), t.y + t.vy * (time_s - t.seen_s), t.height)
            for t in self._tracker.tracks
            if t.confirmed
        ]
        x, feet_y, height = np.array(heads).reshape(-1, 3).T[..., None]
        is_tracked = np.abs(flow.points[:, 0] - x) < _HEAD_REGION[0] * height
        is_tracked &= (
            np.abs(flow.points[:, 1] - (feet_y - 0.85 * height)) < _HEAD_REGION[1] * height
        )
        return np.asarray(~is_tracked.any(axis=0), np.float64)

    def _update_side(self, track: Track, name: str, start: Corner, end: Corner) -> None:
        feet = track.x, track.y
        distance = compute_cross_product(start, end, feet) / math.dist(start, end)
        reach = abs(distance) / track.height
        if reach < _DEAD_BAND:
            return
        sides, is_right = self._sides[track.id], distance > 0
        side = sides.setdefault(name, _Side(is_right, feet, reach))
        if side.is_right == is_right:
            side.feet, side.reach, side.frames_across = feet, max(side.reach, reach), 0
            return
        side.frames_across += 1
        is_confirmed = side.frames_across >= _CONFIRM_FRAMES and track.confirmed
        if not is_confirmed or side.reach + reach < side.min_travel:
            return
        # Walking around an end of the line changes sides without crossing it.
        start_side, end_side = (compute_cross_product(side.feet, feet, p) for p in (start, end))
        if start_side * end_side <= 0:
            self._totals[name, "in" if is_right else "out"] += 1
        sides[name] = _Side(is_right, feet, reach, _MIN_RETURN_TRAVEL)
