"""Where people stand, given where their heads appear.

Four points give the floor's homography. A head is nearer the camera than the floor behind it, so
that map alone spreads a crowd over too much floor: 2.8 times too much from a camera at 4 m. The
correction needs the camera's position, which follows from the homography for a pinhole with
square pixels and a centred axis (Zhang, "A Flexible New Technique for Camera Calibration", 2000).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_agent.analytics.polygons import Corner

Doubles = NDArray[np.float64]

_FOCAL_LENGTHS = np.geomspace(0.25, 12, 1200)
"""In long sides of the frame: from 127 degrees of view down to 5."""
_CLICK_ERROR = 0.01
"""The skew that careful clicks leave in the floor's axes."""
_MAX_RESIDUAL = 0.25
_MAX_AREA_RATIO = 1.25


@dataclass(frozen=True, eq=False)
class Floor:
    """Image coordinates run from 0 to 1; floor coordinates are metres from below the camera."""

    floor_to_image: Doubles
    """The floor's homography, signed so that visible points have positive depth."""
    camera_height_m: float
    head_height_m: float

    @classmethod
    def fit(
        cls,
        points: Sequence[Corner],
        ground_m: Sequence[Corner],
        *,
        aspect: float,
        head_height_m: float,
        camera_height_m: float | None = None,
    ) -> "Floor":
        """Raises `ValueError`, with the remedy, if the points do not pin down a camera."""
        ground = np.subtract(ground_m, np.mean(ground_m, axis=0))
        homography = np.asarray(
            cv2.getPerspectiveTransform(ground.astype(np.float32), np.array(points, np.float32)),
            np.float64,
        )
        depths = ground @ homography[2, :2] + homography[2, 2]
        if np.any(depths <= 0) or np.linalg.matrix_rank(homography) < 3:
            raise ValueError("points and ground_m are in different orders; list both the same way")
        residual, positions = _estimate_camera_poses(homography, aspect)
        heights = np.abs(positions[:, 2])
        if camera_height_m:
            residual = np.hypot(residual, np.log(heights / camera_height_m))
        best = int(residual.argmin())
        if residual[best] > _MAX_RESIDUAL:
            raise ValueError("no camera sees the floor like this; check the points and the lengths")
        height_m = camera_height_m or float(heights[best])
        if not camera_height_m:
            plausible = heights[residual <= residual[best] + _CLICK_ERROR]
            areas = np.maximum(1 - head_height_m / plausible, 0) ** 2
            if areas.max() > _MAX_AREA_RATIO * areas.min():
                raise ValueError(
                    "these points do not reveal the camera's height; set camera_height_m"
                )
        if height_m < head_height_m + 0.3:
            raise ValueError(
                f"the camera is {height_m:.1f} m up, too near the heads to measure floor; "
                "check the lengths, or give zones an area_m2 instead"
            )
        from_nadir = np.array([[1, 0, positions[best, 0]], [0, 1, positions[best, 1]], [0, 0, 1]])
        return cls(homography @ from_nadir, height_m, head_height_m)

    def project_heads_to_floor(self, x: Doubles, y: Doubles) -> tuple[Doubles, Doubles, Doubles]:
        """Return each head's floor x and y, and the square metres per unit of image area there.

        All three are NaN above the horizon.
        """
        shrink = 1 - self.head_height_m / self.camera_height_m
        to_floor = np.diag([shrink, shrink, 1]) @ np.linalg.inv(self.floor_to_image)
        floor_x, floor_y, depth = _apply_homography(to_floor, x, y)
        return floor_x, floor_y, abs(np.linalg.det(to_floor)) / depth**3

    def project_floor_to_image(self, floor_x: Doubles, floor_y: Doubles) -> tuple[Doubles, Doubles]:
        return _apply_homography(self.floor_to_image, floor_x, floor_y)[:2]

    def project_feet_to_floor(self, x: Doubles, y: Doubles) -> tuple[Doubles, Doubles]:
        """Return the floor x and y of image points, or NaN above the horizon."""
        return _apply_homography(np.linalg.inv(self.floor_to_image), x, y)[:2]

    def project_feet_to_heads(self, x: Doubles, y: Doubles) -> tuple[Doubles, Doubles]:
        """Return where the head of a person who stands at each image point appears."""
        shrink = 1 - self.head_height_m / self.camera_height_m
        floor_x, floor_y = self.project_feet_to_floor(x, y)
        return self.project_floor_to_image(floor_x / shrink, floor_y / shrink)


def _apply_homography(matrix: Doubles, x: Doubles, y: Doubles) -> tuple[Doubles, Doubles, Doubles]:
    u, v, depth = (row[0] * x + row[1] * y + row[2] for row in matrix)
    depth = np.where(depth > 1e-12, depth, np.nan)
    return u / depth, v / depth, depth


def _estimate_camera_poses(homography: Doubles, aspect: float) -> tuple[Doubles, Doubles]:
    """For each focal length, return how far from square the floor's axes are, and the position."""
    width, height = min(aspect, 1), min(1 / aspect, 1)
    centred = np.array([[width, 0, -width / 2], [0, height, -height / 2], [0, 0, 1]]) @ homography
    poses = np.repeat(centred[None], len(_FOCAL_LENGTHS), axis=0)
    poses[:, :2] /= _FOCAL_LENGTHS[:, None, None]
    east, north, origin = np.moveaxis(poses, 2, 0)
    a, b = np.linalg.norm(east, axis=1), np.linalg.norm(north, axis=1)
    residual = np.hypot((east * north).sum(axis=1) / (a * b), np.log(a / b))
    up = np.cross(east, north) / np.sqrt(a * b)[:, None]
    positions = np.linalg.solve(np.stack([east, north, up], axis=2), -origin[..., None])
    return residual, positions[..., 0]
