"""Estimate a pinhole camera above a flat floor from the people who walk on it.

Box heights give the horizon and the camera's height. They say little about the focal length, which
scales the floor's depth; that follows from people walking equally fast in every direction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_agent.analytics.body_scale import BODY_HEIGHT_M
from edge_agent.analytics.floor import Doubles, Floor
from edge_agent.analytics.settings import CalibrationSettings
from edge_agent.analytics.walks import Walk

MIN_WALKS, MIN_TRACKS = 60, 12
MAX_AREA_SIGMA = 0.14
"""An estimate with a larger standard deviation of log area is not offered."""
_BODY_DEPTH_M = 0.25
"""A box runs from the near edge of the feet to the far edge of the head."""
_HEIGHT_SIGMA, _SPEED_SIGMA = 0.08, 0.25
"""Of one walk's log height and log speed."""
_STATURE_AREA_SIGMA = 0.08
"""Mean stature and the detector's bias are uncertain by 4%, and area goes with their square."""
_MAX_HEIGHT_ERROR = 0.12
_MIN_SLOPE, _MIN_DEPTH_FRACTION = 0.3, 0.1
"""This fraction of the walks must be this steep in the image, to show the floor's depth."""
_UNKNOWN_DEPTH_SIGMA = 0.6
_MAX_GRID_M = 100
_MIN_DISAGREEMENT = math.log(1.5)
_PRIOR_MEANS, _PRIOR_SIGMAS = np.array(
    [
        (0, 1),  # Log focal length, in long sides of the frame.
        (0.5, 1),  # Tilt below the horizon, in radians.
        (0, 0.1),  # Roll, in radians.
        (math.log(6), 2),  # Log height, in metres.
        (math.log(1.25), 0.25),  # Log median walking speed, in metres a second.
        (0, 0.05),  # Log ratio of walking speeds across and along the view.
    ]
).T


@dataclass(frozen=True, eq=False)
class FloorEstimate:
    calibration: CalibrationSettings
    area_sigma: float
    """The standard deviation of log area, where people walk."""
    feet: Doubles
    """(N, 2): where they walked, in normalized image coordinates."""

    @property
    def is_precise(self) -> bool:
        return self.area_sigma <= MAX_AREA_SIGMA

    def compute_disagreement(self, floor: Floor) -> float | None:
        """Return the areas of `floor` over this estimate's, or None if the two are compatible."""
        floors = (replace(f, head_height_m=0) for f in (floor, self.calibration.fit_floor()))
        given, estimated = (f.project_heads_to_floor(*self.feet.T)[2] for f in floors)
        # People above the horizon of `floor` stand on an unbounded area.
        ratio = float(np.median(np.nan_to_num(given / estimated, nan=1e3)))
        return ratio if abs(math.log(ratio)) > max(_MIN_DISAGREEMENT, 3 * self.area_sigma) else None

    def list_grid_lines(self) -> list[list[list[float]]]:
        """Return the two ends in the image of each line of a one-metre grid under the walks."""
        floor = self.calibration.fit_floor()
        ground = np.stack(floor.project_feet_to_floor(*self.feet.T), axis=1)
        low, high = np.nanquantile(ground, (0.03, 0.97), axis=0)
        low, high = np.floor(low), np.ceil(np.minimum(high, low + _MAX_GRID_M))
        lines = [[(x, low[1]), (x, high[1])] for x in np.arange(low[0], high[0] + 1)]
        lines += [[(low[0], y), (high[0], y)] for y in np.arange(low[1], high[1] + 1)]
        ends = np.stack(floor.project_floor_to_image(*np.transpose(lines, (2, 0, 1))), axis=2)
        return list(ends[np.isfinite(ends).all(axis=(1, 2))].round(4).tolist())


class WalkModel:
    """The errors of `walks` under a camera. Parameters are in the order of `_PRIOR_MEANS`."""

    def __init__(self, walks: Sequence[Walk], frame_wh: tuple[int, int]) -> None:
        rows, self._frame_wh = np.array(walks), frame_wh
        self._size = np.divide(frame_wh, max(frame_wh))
        self._starts, self._ends = rows[:, :2], rows[:, 2:4]
        self._feet = (self._starts + self._ends) / 2
        self._heights, self._durations_s = rows[:, 4] * self._size[1], rows[:, 5]
        self._tracks = np.unique(rows[:, 6], return_inverse=True)[1]

    def fit_camera(self) -> tuple[Doubles, Doubles]:
        """Return the parameters and their covariance."""
        from scipy.optimize import least_squares  # At the top, it would slow every start.

        starts = [np.array([0, tilt, *_PRIOR_MEANS[2:]]) for tilt in (0.5, 1.0)]
        bounds = _PRIOR_MEANS - 3 * _PRIOR_SIGMAS, _PRIOR_MEANS + 3 * _PRIOR_SIGMAS
        fits = [
            least_squares(self._compute_residuals, x, bounds=bounds, max_nfev=50) for x in starts
        ]
        fit, count = min(fits, key=lambda fit: fit.cost), 2 * len(self._tracks)
        # A sandwich estimate, with one independent term for each track.
        scores = np.zeros((self._tracks.max() + 1, len(fit.x)))
        np.add.at(scores, np.tile(self._tracks, 2), (fit.jac * fit.fun[:, None])[:count])
        inverse = np.linalg.inv(fit.jac.T @ fit.jac)
        return fit.x, inverse @ (scores.T @ scores + np.diag(_PRIOR_SIGMAS**-2)) @ inverse

    def compute_height_error(self, parameters: Doubles, quantile: float = 0.5) -> float:
        """Return a quantile of the absolute log ratio of box heights to the predicted ones."""
        return float(np.quantile(np.abs(self._compute_height_errors(parameters)), quantile))

    def estimate_floor(self) -> FloorEstimate | None:
        """Return None if no camera above one flat floor explains the walks."""
        parameters, covariance = self.fit_camera()
        if self.compute_height_error(parameters) > _MAX_HEIGHT_ERROR:
            return None
        steps = 1e-4 * np.eye(len(parameters))
        areas = [self._compute_log_areas(parameters + step) for step in steps]
        gradients = (areas - self._compute_log_areas(parameters)) / 1e-4
        variance = np.quantile((gradients * (covariance @ gradients)).sum(axis=0), 0.9)
        top = min(float(np.quantile(self._feet[:, 1], 0.2)), 0.8)
        points = np.array([(0.1, top), (0.9, top), (0.9, 0.95), (0.1, 0.95)]).round(3)
        try:
            calibration = CalibrationSettings.model_validate(
                {
                    "points": points.tolist(),
                    "ground_m": self._project_to_floor(parameters, points).round(2).tolist(),
                    "frame_size": self._frame_wh,
                    "camera_height_m": round(math.exp(parameters[3]), 2),
                }
            )
        except ValueError:
            return None
        if calibration.get_implausibility():
            return None
        sigma = math.sqrt(variance + _STATURE_AREA_SIGMA**2)
        # If all walks run across the view, the fit takes the boxes' noise for depth.
        dx, dy = np.abs((self._ends - self._starts) * self._size).T
        if np.mean(dy > _MIN_SLOPE * np.maximum(dx, self._heights / 2)) < _MIN_DEPTH_FRACTION:
            sigma = max(sigma, _UNKNOWN_DEPTH_SIGMA)
        return FloorEstimate(calibration, sigma, self._feet)

    def _compute_residuals(self, parameters: Doubles) -> Doubles:
        starts, ends = (self._project_to_floor(parameters, p) for p in (self._starts, self._ends))
        distances_m = np.hypot(*((ends - starts) * (1, math.exp(parameters[5]))).T)
        speed_errors = np.log(distances_m / self._durations_s + 1e-6) - parameters[4]
        height_errors = self._compute_height_errors(parameters)
        errors = np.concatenate([height_errors / _HEIGHT_SIGMA, speed_errors / _SPEED_SIGMA])
        # The Cauchy loss, for children, merged boxes and runners. The priors stay quadratic.
        robust = np.sign(errors) * np.sqrt(3 * np.log1p(errors**2 / 2))
        return np.concatenate([robust, (parameters - _PRIOR_MEANS) / _PRIOR_SIGMAS])

    def _compute_height_errors(self, parameters: Doubles) -> Doubles:
        x, y = self._project_to_floor(parameters, self._feet).T
        drop_m = np.full_like(x, math.exp(parameters[3]) - BODY_HEIGHT_M)
        _, down, depth = _build_rotation(parameters) @ np.stack([x, y + _BODY_DEPTH_M, drop_m])
        tops = math.exp(parameters[0]) * down / np.maximum(depth, 1e-3)
        heights = (self._feet[:, 1] - 0.5) * self._size[1] - tops
        return np.asarray(np.log(self._heights / np.maximum(heights, 1e-4)))

    def _compute_log_areas(self, parameters: Doubles) -> Doubles:
        here, right, below = (
            self._project_to_floor(parameters, self._feet + step)
            for step in ((0, 0), (1e-3, 0), (0, 1e-3))
        )
        areas = np.abs(np.linalg.det(np.stack([right - here, below - here], axis=1)))
        return np.asarray(np.log(areas + 1e-12))

    def _project_to_floor(self, parameters: Doubles, points: Doubles) -> Doubles:
        """Return the (N, 2) metres, to the right and ahead, of normalized image `points`."""
        pixels = (points - 0.5) * self._size / math.exp(parameters[0])
        rays = np.column_stack([pixels, np.ones(len(pixels))]) @ _build_rotation(parameters)
        return np.asarray(math.exp(parameters[3]) * rays[:, :2] / np.maximum(rays[:, 2:], 1e-3))


def _build_rotation(parameters: Doubles) -> Doubles:
    """Return the rotation from (right, ahead, down) to the camera's (right, down, depth)."""
    (cos, roll_cos), (sin, roll_sin) = np.cos(parameters[1:3]), np.sin(parameters[1:3])
    roll = np.array([[roll_cos, -roll_sin, 0], [roll_sin, roll_cos, 0], [0, 0, 1]])
    return np.asarray(roll @ np.array([[1, 0, 0], [0, -sin, cos], [0, cos, sin]]))
