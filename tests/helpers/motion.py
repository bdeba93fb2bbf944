"""A textured crowd that moves at known velocities, with an exact density map."""

import cv2
import numpy as np

from edge_agent.analytics.alerts import AlertMonitor
from edge_agent.analytics.camera_motion import CameraMotion
from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.state import CameraState, FrameResult
from edge_agent.analytics.zones import ZoneMeter
from edge_agent.engines.prediction import Detections, Prediction

WIDTH, HEIGHT = 512, 384
PX_PER_M = 64
"""At head height, under `OVERHEAD`: the image spans 8 m by 6 m."""
OVERHEAD = {
    "points": [[0, 0], [1, 0], [1, 1], [0, 1]],
    "ground_m": [[0, 0], [8, 0], [8, 6], [0, 6]],
    "frame_size": [WIDTH, HEIGHT],
    "camera_height_m": 10,
    "head_height_m": 0,
}
_NOISE = np.random.default_rng(0).uniform(0, 255, (HEIGHT // 8, WIDTH // 8)).astype(np.uint8)
_TEXTURE = cv2.resize(_NOISE, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)


class MovingCrowd:
    """A uniform crowd in horizontal lanes, seen by a camera's motion analytics and alerts."""

    def __init__(self, per_m2=4.0, lane_count=2, fps=5, **scene):
        self.per_m2, self.fps, self.time_s, self.events = per_m2, fps, 0.0, []
        self.scene = SceneSettings.model_validate({"calibration": OVERHEAD, "motion": True} | scene)
        self.motion, self.alerts = CameraMotion(), AlertMonitor("main")
        self.motion.apply_settings(self.scene)
        self.alerts.apply_settings(self.scene)
        self._meter = ZoneMeter(self.scene, (HEIGHT // 8, WIDTH // 8))
        self._offsets_m = np.zeros(lane_count)

    def advance_time(self, duration_s, speeds, *, has_moved=False):
        """Return the last state. `speeds` is m/s to the right: one, one a lane, or f(time_s)."""
        for _ in range(round(duration_s * self.fps)):
            self.time_s += 1 / self.fps
            self._offsets_m += np.divide(
                speeds(self.time_s) if callable(speeds) else speeds, self.fps
            )
            lanes = zip(np.split(_TEXTURE, len(self._offsets_m)), self._offsets_m, strict=True)
            gray = np.vstack([np.roll(lane, round(m * PX_PER_M), axis=1) for lane, m in lanes])
            density = np.full(self._meter.shape, self.per_m2 * (8 / PX_PER_M) ** 2, np.float32)
            zones = self._meter.measure(density, calibrated=not has_moved)
            prediction = Prediction(density, Detections.empty(), (WIDTH, HEIGHT))
            result = FrameResult(cv2.merge([gray] * 3), prediction, zones, 0)
            result = self.motion.add_frame(
                result, self._meter.zone_weights, self.time_s, has_moved=has_moved
            )
            self.events += self.alerts.update(result.zones, self.time_s)
        return CameraState(self.scene, result, alerts=tuple(self.alerts.live))

    def list_changes(self):
        return [(e.measure, e.state) for e in self.events if e.measure != "density"]
