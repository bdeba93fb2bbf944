"""How the people in each zone move."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge_agent.analytics.body_scale import BODY_HEIGHT_M, BodyScale
from edge_agent.analytics.floor import Doubles, Floor
from edge_agent.analytics.optical_flow import FlowField, compute_grid_size
from edge_agent.analytics.settings import SceneSettings
from edge_agent.common.arrays import Floats

MIN_WALKING_SPEED = 0.25
"""In metres a second. Slower people have no direction and add no flow."""
_MEMORIES_S = np.array([0.3, 1.0, 5.0])[:, None, None]
"""Of the three moving averages: instantaneous velocity, velocity without sway, and habitual."""
_MIN_BLOCK_PEOPLE = 0.01
_FULL_WEIGHT_PEOPLE = 0.4
"""A block with less weighs less in a mean: faint density is often a cone or a sign."""
_MIN_ZONE_WEIGHT = 0.4
_MIN_COHERENCE = 0.3
"""The mean velocity as a fraction of the mean speed, below which no direction prevails."""
_MAX_COUNTERFLOW_COSINE = -0.5
_MAX_BLOCK_M2 = 32.0
_AXIS_COUNT = 12
_LOCAL_M = 1.0


@dataclass(frozen=True)
class Motion:
    """One zone's motion. None: too few people, or no calibration for a value in metres."""

    flow: float = 0.0
    """People a minute through the zone."""
    image_speed: float | None = None
    """In frame widths a second."""
    speed: float | None = None
    """In metres a second."""
    direction: float | None = None
    """In degrees, clockwise from the top of the image."""
    velocity_variance: float | None = None
    """In m²/s²."""
    counterflow: float = 0.0
    """The people who walk against the zone's `alerts.direction`."""
    is_repeating: bool = False
    """The image repeats exactly, so the stream may be frozen."""


class MotionMeter:
    """Averages flow fields over time. It serves one scene and one frame size."""

    def __init__(
        self, scene: SceneSettings, zone_weights: Mapping[str, Floats], frame_wh: tuple[int, int]
    ) -> None:
        self._names, self._frame_wh = list(zone_weights), frame_wh
        weights = np.stack(list(zone_weights.values()))
        self._zone_weights = weights
        self._cells_per_px = np.divide(weights.shape[:0:-1], frame_wh)
        self._inverse_chords = np.stack([_compute_inverse_chords(w, frame_wh) for w in weights])
        arrows = [scene.alerts_by_zone[name].direction or [(0, 0)] * 2 for name in self._names]
        directions = np.diff(np.array(arrows, np.float64), axis=1)[:, 0] * frame_wh
        self._directions = directions / np.maximum(np.hypot(*directions.T), 1e-9)[:, None]
        columns, rows = compute_grid_size(frame_wh)
        x, y = np.meshgrid((np.arange(columns) + 0.5) / columns, (np.arange(rows) + 0.5) / rows)
        floor = scene.adapt_to_frame(frame_wh).floor
        self._floor = _FloorBlocks(floor, x.ravel(), y.ravel(), frame_wh) if floor else None
        self._points = np.zeros((x.size, 2))
        self._sums = np.zeros((len(_MEMORIES_S), x.size, 4))
        """For each memory and block: weight times velocity in x and y, weight, and people."""
        self._age_s = 0.0
        self.walkers: FlowField | None = None
        """The blocks that move at walking speed, without sway."""

    def reset_averages(self) -> None:
        self._age_s, self.walkers = 0.0, None

    def measure_zones(self, scale: BodyScale, *, is_repeating: bool) -> dict[str, Motion]:
        """Return the motion by zone id."""
        blocks = np.flatnonzero(self._sums[1, :, 3] > _MIN_BLOCK_PEOPLE)
        sums, points = self._sums[:, blocks], self._points[blocks]
        weights, people = sums[1, :, 2:].T
        velocities = sums[1, :, :2] / weights[:, None]
        speeds_px = np.hypot(*velocities.T)
        speeds = speeds_px * BODY_HEIGHT_M / scale.compute_heights(points[:, 1])
        columns, rows = (points * self._cells_per_px).astype(np.intp).T
        members = self._zone_weights[:, rows, columns]
        floor_values, variances = np.zeros((2, len(blocks))), np.zeros(len(members))
        if self._floor:
            floor_values, variances = self._floor.measure_blocks(blocks, sums, members)
            speeds = np.where(floor_values[0], floor_values[1], speeds)
        is_walking = speeds > MIN_WALKING_SPEED
        self.walkers = FlowField(
            blocks[is_walking],
            people[is_walking],
            points[is_walking],
            velocities[is_walking],
            _MEMORIES_S[1].item(),
        )
        axes = np.arctan2(velocities[:, 1], velocities[:, 0]) * (_AXIS_COUNT / np.pi)
        transits = self._inverse_chords[:, np.rint(axes).astype(np.intp) % _AXIS_COUNT]
        is_opposed = self._directions @ velocities.T < _MAX_COUNTERFLOW_COSINE * speeds_px
        walking_px = speeds_px * is_walking
        values = np.vstack(
            [np.ones(len(blocks)), speeds_px, walking_px, velocities.T * is_walking, floor_values]
        )
        totals = np.column_stack(
            [
                members * transits @ (people * walking_px),
                members * is_opposed @ (people * is_walking),
                members @ (values * weights).T,
                variances,
            ]
        )
        motions = (self._build_motion(row, is_repeating) for row in totals.tolist())
        return dict(zip(self._names, motions, strict=True))

    def add_flow(self, flow: FlowField) -> None:
        """Add one step to the moving averages."""
        self._age_s += flow.step_s
        # The divisor makes the first averages unbiased.
        gains = np.expm1(-flow.step_s / _MEMORIES_S) / np.expm1(-self._age_s / _MEMORIES_S)
        weights = flow.people * np.minimum(flow.people / _FULL_WEIGHT_PEOPLE, 1)
        moments = np.column_stack([flow.velocities * weights[:, None], weights, flow.people])
        self._sums *= 1 - gains
        self._sums[:, flow.blocks] += gains * moments
        self._points[flow.blocks] = flow.points

    def _build_motion(self, totals: list[float], is_repeating: bool) -> Motion:
        flow, counterflow, weight, speed_px, walking_px, x, y = totals[:7]
        floor_weight, speed, variance = totals[7:]
        if weight < _MIN_ZONE_WEIGHT:
            return Motion()
        has_direction = math.hypot(x, y) > _MIN_COHERENCE * speed_px and walking_px > 0
        is_on_floor = floor_weight >= max(_MIN_ZONE_WEIGHT, weight / 2)
        return Motion(
            flow=60 * flow,
            image_speed=speed_px / weight / self._frame_wh[0],
            speed=speed / floor_weight if is_on_floor else None,
            direction=math.degrees(math.atan2(x, -y)) % 360 if has_direction else None,
            velocity_variance=variance if is_on_floor else None,
            counterflow=counterflow,
            is_repeating=is_repeating,
        )


class _FloorBlocks:
    """Converts the blocks' velocities to metres a second."""

    def __init__(self, floor: Floor, x: Doubles, y: Doubles, frame_wh: tuple[int, int]) -> None:
        floor_x, floor_y, area_m2 = floor.project_heads_to_floor(x, y)
        self._is_measurable = area_m2 / x.size < _MAX_BLOCK_M2
        position = np.stack([floor_x, floor_y])
        shifted = [
            floor.project_heads_to_floor(x + dx / frame_wh[0], y + dy / frame_wh[1])[:2]
            for dx, dy in np.eye(2)
        ]
        jacobians = np.nan_to_num(np.array(shifted) - position) * self._is_measurable
        self._jacobians = jacobians.transpose(2, 0, 1)
        """(blocks, image axis, floor axis), in metres a pixel."""
        squares = np.floor(np.nan_to_num(position) / _LOCAL_M)
        self._squares = np.unique(squares[0] + 1j * squares[1], return_inverse=True)[1]

    def measure_blocks(
        self, blocks: NDArray[np.intp], sums: Doubles, members: Floats
    ) -> tuple[Doubles, Doubles]:
        """Return (2, N), whether a block is on the floor and its speed; and the zones' variance.

        `members` is (zones, N). The variance is over square metres, and is the smaller of two: of
        the velocity, which a common stop leaves at 0, and of its change, which steady lanes do.
        """
        jacobians, squares, weights = self._jacobians[blocks], self._squares[blocks], sums[1, :, 2]
        pixels = sums[..., :2] / (sums[..., 2:3] + 1e-9)
        metres = pixels[..., :1] * jacobians[:, 0] + pixels[..., 1:] * jacobians[:, 1]
        rows = np.vstack([metres[0].T, (metres[0] - metres[2]).T]) * weights
        local = np.array([np.bincount(squares, row)[squares] for row in rows])
        local = (local[::2] + 1j * local[1::2]) / np.bincount(squares, weights)[squares]
        is_measurable = self._is_measurable[blocks]
        fractions = members * (weights * is_measurable)
        fractions /= fractions.sum(axis=1, keepdims=True) + 1e-9
        means = (local[:, None] * fractions).sum(axis=2, keepdims=True)
        # From the mean deviation, as for a 2-D Gaussian: mistracked blocks would dominate squares.
        deviations = (np.abs(local[:, None] - means) * fractions).sum(axis=2).min(axis=0)
        return np.array([is_measurable, np.hypot(*metres[1].T)]), 4 / np.pi * deviations**2


def _compute_inverse_chords(weights: Floats, frame_wh: tuple[int, int]) -> Doubles:
    """Return, for each axis, 1 over the mean length in pixels of a straight path through a zone."""
    rows, columns = np.nonzero(weights >= weights.max() / 2)
    cell_width, cell_height = np.divide(frame_wh, weights.shape[::-1])
    angles = np.arange(_AXIS_COUNT)[:, None] * np.pi / _AXIS_COUNT
    across = rows * cell_height * np.cos(angles) - columns * cell_width * np.sin(angles)
    area_px = max(float(weights.sum()), 1) * cell_width * cell_height
    return np.asarray((np.ptp(across, axis=1) + cell_width) / area_px)
