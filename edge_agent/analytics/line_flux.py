"""Count people across one line as density times velocity, which needs no person boxes."""

import math

import numpy as np

from edge_agent.analytics.body_scale import BodyScale
from edge_agent.analytics.floor import Doubles, Floor
from edge_agent.analytics.optical_flow import FlowField, compute_grid_size
from edge_agent.analytics.settings import LineSettings

_HALF_BAND = 0.4
"""Flux is averaged over this many body heights on each side of the line."""
_SWAY = 0.25
"""Movement within this many body heights of one position crosses nothing."""
_SWAY_MEMORY_S = 10.0
_PENDING_MEMORY_S = 30.0
"""Without these decays, the flow's noise would add up to a crossing."""
_REVERSAL_GAIN = 2.0
"""Steps back weigh more, which separates a slow advance from the drift of swaying people."""
_EMPTY_PEOPLE = 0.02
"""A segment with this few people follows their movement at half its speed."""
_HEAD_HEIGHT = 0.9
_NEIGHBORHOOD_BLOCKS = 6
_EDGE = 0.98


class LineFlux:
    """The line is cut into segments with their own direction, so opposing streams do not cancel."""

    def __init__(self, line: LineSettings, frame_wh: tuple[int, int], floor: Floor | None) -> None:
        self._frame_wh, self._floor = frame_wh, floor
        self._feet: Doubles = np.multiply(line.points, frame_wh)
        self._block_px = frame_wh[0] / compute_grid_size(frame_wh)[0]
        self._segment_count = math.ceil(math.dist(*self._feet) / self._block_px)
        self._pending = np.zeros(self._segment_count)
        """Net people `in` that are not yet counted, since they may be swaying."""
        self._travel = np.zeros(self._segment_count)
        """Each segment's displacement, from -1 to 1 in units of `_SWAY`."""
        self._centers: Doubles | None = None
        self._shift_px = np.zeros(self._segment_count)
        """How far each segment itself has moved `in` since the last step."""
        self.fit_geometry(BodyScale(frame_wh[1]))

    def fit_geometry(self, scale: BodyScale) -> None:
        """Raise the line from the floor to the heads, which are what the density map holds."""
        feet = self._feet
        heights = scale.compute_heights(feet[:, 1])
        heads = feet - np.outer(heights, (0, _HEAD_HEIGHT))
        if self._floor:
            raised = np.stack(self._floor.project_feet_to_heads(*(feet / self._frame_wh).T), axis=1)
            heads = np.where(np.isnan(raised), feet, raised * self._frame_wh)
        # A line that runs out of the image also counts people whose feet are out of view.
        if np.ptp(feet[:, 1]) > heights.max():
            heads = np.where(feet[:, 1:] >= _EDGE * self._frame_wh[1], feet, heads)
        length_px = max(math.dist(*heads), 1)
        tangent = (heads[1] - heads[0]) / length_px
        self._origin, self._normal = heads[0], np.array([-tangent[1], tangent[0]])
        self._tangent, self._length_px = tangent, length_px
        fractions = (np.arange(self._segment_count) + 0.5) / self._segment_count
        body_px = heights[0] + fractions * (heights[1] - heights[0])
        self._sway_px = np.maximum(_SWAY * body_px, self._block_px)
        self._half_band_px = np.maximum(_HALF_BAND * body_px, 1.5 * self._block_px)
        centers = heads[0] + np.outer(fractions, heads[1] - heads[0])
        if self._centers is not None:
            self._shift_px = (centers - self._centers) @ self._normal
        self._centers = centers
        offsets = np.multiply.outer(np.linspace(-0.95, 0.95, 20), self._half_band_px)
        probes = centers + offsets[..., None] * self._normal
        visible = ((probes >= 0) & (probes <= self._frame_wh)).all(axis=2).mean(axis=0)
        self._band_px = 2 * self._half_band_px * np.maximum(visible, 0.5)

    def find_nearby(self, heads: Doubles) -> Doubles:
        """Return 1 for each of (N, 2) `heads` in the line's neighborhood, and 0 for the others."""
        offsets, radius_px = heads - self._origin, _NEIGHBORHOOD_BLOCKS * self._block_px
        along = np.abs(offsets @ self._tangent - self._length_px / 2) - self._length_px / 2
        return np.asarray(np.maximum(along, np.abs(offsets @ self._normal)) < radius_px, np.float64)

    def count_crossings(self, flow: FlowField, is_counted: Doubles) -> tuple[float, float]:
        """Return the people `in` and `out` that this step confirms.

        `is_counted` is 0 for each block of `flow` whose people are counted elsewhere, else 1.
        """
        offsets, count = flow.points - self._origin, self._segment_count
        along_px = offsets @ self._tangent
        segments = np.minimum(
            np.maximum(along_px, 0) * (count / self._length_px), count - 1
        ).astype(np.intp)
        people = flow.people * self._compute_overlap(
            offsets @ self._normal, self._half_band_px[segments]
        )
        people *= self._compute_overlap(along_px - self._length_px / 2, self._length_px / 2)
        steps_px = flow.velocities @ self._normal * flow.step_s
        relative_px = steps_px - self._shift_px[segments]
        self._shift_px[:] = 0
        pending, travel = self._pending, self._travel
        pending *= math.exp(-flow.step_s / _PENDING_MEMORY_S)
        pending += np.bincount(segments, people * is_counted * relative_px, count) / self._band_px
        band_people = np.bincount(segments, people, count) + _EMPTY_PEOPLE
        travel *= math.exp(-flow.step_s / _SWAY_MEMORY_S)
        steps = np.bincount(segments, people * steps_px, count) / (band_people * self._sway_px)
        travel += steps * np.where(steps * travel < 0, _REVERSAL_GAIN, 1)
        confirmed = pending * ((np.abs(travel) >= 1) & (travel * pending > 0))
        pending -= confirmed
        travel.clip(-1, 1, out=travel)
        net, total = float(confirmed.sum()), float(np.abs(confirmed).sum())
        return (total + net) / 2, (total - net) / 2

    def _compute_overlap(self, offsets_px: Doubles, half_width_px: Doubles | float) -> Doubles:
        """Return the fraction of a block, centred at each offset, within `half_width_px` of 0.

        In a dense crowd the centroids form a lattice, which a sharp boundary would alias with.
        """
        overlap_px = half_width_px + self._block_px / 2 - np.abs(offsets_px)
        limit_px = np.minimum(2 * half_width_px, self._block_px)
        return np.asarray(np.maximum(np.minimum(overlap_px, limit_px), 0) / self._block_px)
