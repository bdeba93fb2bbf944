"""People, and people per square metre, in each zone of a density map."""

from dataclasses import dataclass

import cv2
import numpy as np

from edge_agent.analytics.floor import Doubles, Floor
from edge_agent.analytics.motion import Motion
from edge_agent.analytics.polygons import find_points_inside
from edge_agent.analytics.settings import SceneSettings
from edge_agent.common.arrays import Floats

WHOLE_VIEW = ""
"""Stands for the whole picture among zone ids."""
SPOT_M = 2.0
"""The densest spot is a square this wide. In a smaller one, three friends would be a crowd."""

_MIN_PRESSURE_DENSITY = 2.0
"""Below this many people per m², velocities vary because people choose their own paths."""
_SAMPLES = 3
"""Sample points along each side of a cell, for its overlap with a zone."""
_BINS_PER_SPOT = 5
_MAX_CELL_M2 = 2.0
_MAX_DISTANCE_M = 120.0
"""Towards the horizon a cell covers so much floor that it would dilute any crowd."""


@dataclass(frozen=True)
class Occupancy:
    count: float | None = None
    density: float | None = None
    """The mean, in people per square metre."""
    peak_density: float | None = None
    peak_at: tuple[float, float] | None = None
    """Where the heads of the densest spot are in the picture."""
    motion: Motion | None = None

    @property
    def alert_density(self) -> float | None:
        """The density that alerts apply to: the densest spot's where known, else the mean."""
        return self.peak_density or self.density

    @property
    def pressure(self) -> float | None:
        """Crowd pressure in 1/s²: density times velocity variance."""
        variance = self.motion.velocity_variance if self.motion else None
        density = self.alert_density
        if variance is None or density is None or density < _MIN_PRESSURE_DENSITY:
            return None
        return density * variance


class ZoneMeter:
    """Prepares a scene's geometry once for maps of one shape."""

    def __init__(self, scene: SceneSettings, shape: tuple[int, ...]) -> None:
        self.shape = rows, columns = shape
        x, y = _compute_cell_centers(rows * _SAMPLES, columns * _SAMPLES)
        is_visible = np.ones((len(y), x.size), bool)
        for mask in scene.masks.values():
            is_visible &= ~find_points_inside(mask.points, x, y)
        if floor := scene.floor:
            # Zones are drawn on the floor, so people belong where their feet are. Feet that are
            # out of view stay on the frame's edge: zones that tile it must add up to the total.
            feet = floor.project_floor_to_image(*floor.project_heads_to_floor(x, y)[:2])
            x, y = (
                np.clip(np.where(np.isnan(foot), head, foot), 1e-6, 1 - 1e-6)
                for foot, head in zip(feet, (x, y), strict=True)
            )
            # An ignore mask may outline a poster, which holds heads, or floor, which holds feet.
            for mask in scene.masks.values():
                if mask.kind == "ignore":
                    is_visible &= ~find_points_inside(mask.points, x, y)
        members = [
            is_visible,
            *(is_visible & find_points_inside(zone.points, x, y) for zone in scene.zones.values()),
        ]
        self._cell_weights: Floats = (
            np.stack(
                [
                    cv2.resize(m.astype(np.float32), (columns, rows), interpolation=cv2.INTER_AREA)
                    for m in members
                ]
            )
            .reshape(len(members), -1)
            .astype(np.float32, copy=False)
        )
        self.visible: Floats = self._cell_weights[0].reshape(shape)
        """The fraction of each cell that no mask covers."""
        self._areas_m2 = {WHOLE_VIEW: None} | {
            name: zone.usable_area_m2 for name, zone in scene.zones.items()
        }
        self.zone_weights: dict[str, Floats] = {
            name: weights.reshape(shape)
            for name, weights in zip(self._areas_m2, self._cell_weights, strict=True)
        }
        """By zone id, the fraction of each cell whose heads count towards the zone."""
        self._floor_grid = _FloorGrid(floor, self._cell_weights, shape) if floor else None

    def measure(self, density: Floats, *, calibrated: bool = True) -> dict[str, Occupancy]:
        """Return the occupancy by zone id, for a (rows, columns) map of people per cell.

        Without `calibrated`, every value in people per square metre is None.
        """
        cells = density.ravel()
        counts = (self._cell_weights @ cells).tolist()
        on_floor = self._floor_grid.measure_zones(cells) if self._floor_grid and calibrated else {}
        occupancy = {}
        for index, (name, area_m2) in enumerate(self._areas_m2.items()):
            mean, peak, peak_at = on_floor.get(index, (None, None, None))
            if mean is None and area_m2 and calibrated:
                mean = counts[index] / area_m2
            if peak is not None and mean is not None:
                peak = max(peak, mean)
            occupancy[name] = Occupancy(counts[index], mean, peak, peak_at)
        return occupancy


class _FloorGrid:
    """Sorts cells into square bins on the floor, where a spot has one size near and far."""

    def __init__(self, floor: Floor, cell_weights: Floats, shape: tuple[int, ...]) -> None:
        x, y = np.broadcast_arrays(*_compute_cell_centers(*shape))
        floor_x, floor_y, scale = (values.ravel() for values in floor.project_heads_to_floor(x, y))
        cell_m2 = scale / x.size
        near = (cell_m2 < _MAX_CELL_M2) & (np.hypot(floor_x, floor_y) < _MAX_DISTANCE_M)
        self._cells = cells = np.flatnonzero(near & (cell_weights[0] > 0))
        self._cell_weights = np.ascontiguousarray(cell_weights[:, cells])
        self._areas_m2 = self._cell_weights @ cell_m2[cells]
        self._cell_centers = np.stack([x.ravel()[cells], y.ravel()[cells]], axis=1)
        self._members = {
            i: np.flatnonzero(row) for i, row in enumerate(self._cell_weights) if row.any()
        }
        if not self._members:
            return
        column, row = (
            ((metres - metres.min()) * _BINS_PER_SPOT / SPOT_M).astype(np.intp)
            for metres in (floor_x[cells], floor_y[cells])
        )
        self._grid = int(row.max()) + 1, int(column.max()) + 1
        self._bins = row * self._grid[1] + column
        # At the edge of the view a spot is cut short, but one person must never fill it.
        self._spot_m2 = np.maximum(self._sum_per_spot(cell_m2[cells]), SPOT_M**2 / 2)

    def _sum_per_spot(self, values: Doubles | Floats) -> Doubles:
        binned = np.bincount(
            self._bins, values * self._cell_weights[0], self._grid[0] * self._grid[1]
        )
        sums = cv2.boxFilter(
            binned.reshape(self._grid),
            -1,
            (_BINS_PER_SPOT, _BINS_PER_SPOT),
            normalize=False,
            borderType=cv2.BORDER_CONSTANT,
        )
        return np.asarray(sums.ravel()[self._bins], np.float64)

    def measure_zones(self, density: Floats) -> dict[int, tuple[float, float, tuple[float, float]]]:
        if not self._members:
            return {}
        people = density[self._cells]
        counts, spots = self._cell_weights @ people, self._sum_per_spot(people) / self._spot_m2
        occupancy = {}
        for index, members in self._members.items():
            densest = members[spots[members].argmax()]
            x, y = self._cell_centers[densest].tolist()
            mean = float(counts[index] / self._areas_m2[index])
            occupancy[index] = mean, float(spots[densest]), (x, y)
        return occupancy


def _compute_cell_centers(rows: int, columns: int) -> tuple[Doubles, Doubles]:
    return (np.arange(columns)[None] + 0.5) / columns, (np.arange(rows)[:, None] + 0.5) / rows
