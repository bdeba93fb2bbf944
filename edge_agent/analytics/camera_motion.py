"""Everything that one camera derives from consecutive frames: line totals and zone motion."""

from collections.abc import Mapping
from dataclasses import replace

from edge_agent.analytics.body_scale import BodyScale
from edge_agent.analytics.frame_rate import MIN_LINE_FPS
from edge_agent.analytics.lines import LineCounter
from edge_agent.analytics.motion import Motion, MotionMeter
from edge_agent.analytics.optical_flow import MIN_STEP_S, FlowEstimator
from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.state import FrameResult
from edge_agent.common.arrays import Floats

_MAX_MEAN_STEP_S = 1 / (0.8 * MIN_LINE_FPS)
_STEP_GAIN = 0.2
_REPORT_INTERVAL_S = 0.45
"""The figures are averages over a second, so they need not follow every frame."""


class CameraMotion:
    def __init__(self) -> None:
        self.lines = LineCounter()
        self._estimator = FlowEstimator((1, 1))
        self._scale = BodyScale(1)
        self._mean_step_s = 0.0
        self.apply_settings(SceneSettings())

    def apply_settings(self, scene: SceneSettings) -> None:
        self._scene, self._is_enabled = scene, scene.measures_motion
        self._meter: MotionMeter | None = None
        self._motion: dict[str, Motion] = {}
        self._unreported_s = 0.0
        self.lines.apply_settings(scene.lines, scene.floor)

    def record_gap(self) -> None:
        """Forget the averages and rates from before a fault."""
        self._reset_zones()
        self.lines.record_gap()

    def add_frame(
        self,
        result: FrameResult,
        zone_weights: Mapping[str, Floats],
        time_s: float,
        *,
        has_moved: bool,
    ) -> FrameResult:
        """Count crossings, and return `result` with its motion. `time_s` is the source's time.

        If the camera `has_moved`, drawn directions and metres are invalid, and motion is unknown.
        """
        if not self._is_enabled:
            return result
        prediction, flow = result.prediction, None
        frame_wh, boxes_xyxy = prediction.frame_wh, prediction.detections.boxes_xyxy
        if frame_wh != self._estimator.frame_wh:
            self._estimator, self._scale = FlowEstimator(frame_wh), BodyScale(frame_wh[1])
            self._meter = None
        self._meter = self._meter or MotionMeter(self._scene, zone_weights, frame_wh)
        if self._estimator.is_due(time_s):
            if flow := self._estimator.estimate_flow(result.image, prediction.density, time_s):
                gain = _STEP_GAIN if self._mean_step_s else 1
                self._mean_step_s += gain * (flow.step_s - self._mean_step_s)
            if flow and self._mean_step_s <= _MAX_MEAN_STEP_S:
                self._meter.add_flow(flow)
                self._unreported_s += flow.step_s
            else:
                self._reset_zones()
        if self._unreported_s >= (_REPORT_INTERVAL_S if self._motion else MIN_STEP_S):
            self._scale.add_boxes(boxes_xyxy, self._unreported_s)
            self._motion = self._meter.measure_zones(
                self._scale, is_repeating=self._estimator.is_repeating
            )
            self._unreported_s = 0.0
        if self._scene.lines:
            self.lines.update(boxes_xyxy, frame_wh, time_s, flow, self._scale)
        if has_moved or not result.is_complete:
            self.lines.record_gap()
        if has_moved:
            self._reset_zones()
        zones = {
            name: zone if zone.count is None else replace(zone, motion=self._motion.get(name))
            for name, zone in result.zones.items()
        }
        walkers = self._meter.walkers if result.is_complete else None
        return replace(result, zones=zones, walkers=walkers, line_flows=self.lines.compute_rates())

    def _reset_zones(self) -> None:
        self._motion, self._unreported_s = {}, 0.0
        if self._meter:
            self._meter.reset_averages()
