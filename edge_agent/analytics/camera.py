"""One camera's path from a frame to occupancy, alerts and faults."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from edge_agent.analytics.alerts import AlertMonitor
from edge_agent.analytics.arming import (
    find_setting_errors,
    find_unarmed_zones,
    format_sentence,
    list_zones_without_count_levels,
)
from edge_agent.analytics.camera_motion import CameraMotion
from edge_agent.analytics.events import Event
from edge_agent.analytics.fault_events import FaultEventTracker
from edge_agent.analytics.frame_rate import FrameRateMonitor, FrameSupply
from edge_agent.analytics.frozen import FreezeMonitor
from edge_agent.analytics.image_quality import CoverMonitor, has_changed, make_gray_thumbnail
from edge_agent.analytics.masks import apply_privacy_masks, drop_masked_boxes
from edge_agent.analytics.rotation import Predict
from edge_agent.analytics.self_calibration import CalibrationProgress, SelfCalibration
from edge_agent.analytics.settings import SceneSettings
from edge_agent.analytics.state import CameraState, FrameResult, IncompletePrediction
from edge_agent.analytics.view_check import ViewCheck, ViewFault
from edge_agent.analytics.viewpoint import RESHAPED, ViewpointMonitor, is_same_aspect
from edge_agent.analytics.zones import Occupancy, ZoneMeter
from edge_agent.capture.frame import Fault, Frame
from edge_agent.common.array_file import ArrayFile
from edge_agent.common.arrays import Image
from edge_agent.engines.head import Head
from edge_agent.engines.prediction import Prediction

MAX_REUSE_S = 1.0
"""An unchanged scene is still run through the engine at this interval."""
_RATE_WINDOW_S = 3.0
_LOCK_TIMEOUT_S = 0.25
_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class PreparedFrame:
    """A frame between `CameraPipeline.prepare_frame` and `complete_frame`."""

    image: Image
    """The engine's input, with the privacy masks of `scene` applied."""
    head: Head | None
    thumbnail: Image
    scene: SceneSettings
    fault: Fault | None
    """Why the image cannot be counted."""
    cached_prediction: Prediction | None
    """The previous prediction, if the image is unchanged."""
    time_s: float
    arrived_s: float
    prepared_s: float
    supply: FrameSupply
    stored_aspect: float | None

    @property
    def needs_inference(self) -> bool:
        return self.fault is None and self.cached_prediction is None


@dataclass(frozen=True, eq=False)
class _Inference:
    thumbnail: Image
    head: Head | None
    prediction: Prediction
    time_s: float


class CameraPipeline:
    """Any thread may read `state` and replace `head`. `emit` must never block."""

    def __init__(
        self,
        id: str,
        scene: SceneSettings,
        emit: Callable[[Event], None],
        viewpoint: ViewpointMonitor | None = None,
        *,
        self_calibration: SelfCalibration | None = None,
        visibility_file: ArrayFile | None = None,
        live: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.id = id
        """Stable, and safe as a directory name."""
        self.head: Head | None = None
        """This camera's own weights. None: the bundle's."""
        self.state = CameraState(scene, fault=Fault("starting", "waiting for the first frame"))
        self.inferred_count = self.reused_count = 0
        self._self_calibration = self_calibration or SelfCalibration()
        self._emit, self._is_live, self._clock = emit, live, clock
        self._lock = threading.Lock()
        self._published = threading.Condition()
        self._cover, self._freeze = CoverMonitor(), FreezeMonitor()
        self._visibility_file, self._view = visibility_file, ViewCheck(visibility_file)
        self._frame_rate, self._fault_events = FrameRateMonitor(is_live=live), FaultEventTracker(id)
        self._alerts, self._motion = AlertMonitor(id), CameraMotion()
        self._view_fault: ViewFault | None = None
        self._calibration_fault: Fault | None = None
        self._overload: Fault | None = None
        self._times_s: deque[float] = deque()
        self.apply_settings(scene, viewpoint)

    @property
    def calibration_progress(self) -> CalibrationProgress:
        """The state of self-calibration. Any thread may read it."""
        if self.state.scene.self_calibration:
            return self._self_calibration.progress
        return CalibrationProgress("off, since self_calibration is false")

    def wait_for_change(self, previous_state: CameraState | None, timeout_s: float) -> CameraState:
        """Return the state as soon as it is no longer `previous_state`, or at the timeout."""
        with self._published:
            self._published.wait_for(lambda: self.state is not previous_state, timeout_s)
        return self.state

    def apply_settings(
        self, scene: SceneSettings, viewpoint: ViewpointMonitor | None = None
    ) -> None:
        """Apply new settings. Once this returns, `state` shows nothing that they hide."""
        not_armed, errors = find_unarmed_zones(scene), find_setting_errors(scene)
        with self._lock:
            self._viewpoint, self._not_armed = viewpoint, not_armed
            self._settings_error = next(
                (f"{'.'.join(k)}: {text}" for k, text in errors.items()), None
            )
            self._meter: ZoneMeter | None = None
            self._last_inference: _Inference | None = None
            self._motion.apply_settings(scene)
            self._emit_events(self._alerts.apply_settings(scene))
            if result := self.state.result:
                image = apply_privacy_masks(result.image, scene)
                result = self._build_result(scene, image, result.prediction, result.arrived_s)
            self._publish_state(scene, result, self.state.fault)

    def reset_references(self) -> None:
        """Take the next frame as upright and clear, on the operator's word."""
        self._view = ViewCheck(self._visibility_file, is_confirmed=True)

    def prepare_frame(self, frame: Frame, supply: FrameSupply | None = None) -> PreparedFrame:
        """Check the image and mask it. Frames must be completed in the order of preparation."""
        with self._lock:
            scene, now_s, head = self.state.scene, self._clock(), self.head
            thumbnail = make_gray_thumbnail(frame.image)
            last = self._last_inference
            fault = self._cover.detect_fault(thumbnail) or self._freeze.detect_fault(
                frame.image,
                thumbnail,
                now_s,
                timeout_s=scene.frozen_after_s if self._is_live else 0,
                person_count=last.prediction.count if last else 0,
            )
            is_unchanged = (
                last
                and now_s - last.time_s < MAX_REUSE_S
                and last.head is head
                and last.prediction.frame_wh == frame.image.shape[1::-1]
                and not has_changed(thumbnail, last.thumbnail)
            )
            return PreparedFrame(
                image=apply_privacy_masks(frame.image, scene),
                head=head,
                thumbnail=thumbnail,
                scene=scene,
                fault=fault,
                cached_prediction=last.prediction if last and is_unchanged else None,
                time_s=frame.time_s,
                arrived_s=frame.arrived_s,
                prepared_s=now_s,
                supply=supply or FrameSupply(),
                stored_aspect=frame.stored_aspect,
            )

    def complete_frame(
        self, frame: PreparedFrame, prediction: Prediction | None, predict: Predict | None = None
    ) -> None:
        """Publish a frame's result. `prediction` is None unless `frame.needs_inference`.

        `predict` runs the model on altered frames, occasionally. Without it, no rotation is
        detected, and every loss of detail that lowers the count is a fault.
        """
        if frame.fault:
            self.report_fault(frame.fault)
            return
        raw = prediction or frame.cached_prediction
        if raw is None or not math.isfinite(raw.count):
            self.report_inference_error(ValueError("the model's count is not a number"))
            return
        now_s, image = frame.prepared_s, frame.image
        with self._lock:
            zone_weights = self._get_meter(self.state.scene, raw).zone_weights
        try:
            # Outside the lock: these checks may wait for the engine.
            view_fault = self._view.detect_fault(
                image, frame.scene, raw, zone_weights, predict, now_s
            )
        except Exception as error:
            self.report_inference_error(error)
            return
        with self._lock:
            scene = self.state.scene
            if scene is not frame.scene:
                # A mask may have been added during inference.
                image = apply_privacy_masks(image, scene)
            elif prediction:
                self._last_inference = _Inference(frame.thumbnail, frame.head, prediction, now_s)
            self.inferred_count += prediction is not None
            self.reused_count += prediction is None
            self._view_fault = view_fault
            calibration_fault = self._check_calibration(image, now_s, frame.stored_aspect)
            if calibration_fault and not self._calibration_fault:
                self._self_calibration.discard_walks()
            self._calibration_fault = calibration_fault
            self._overload = self._frame_rate.detect_fault(
                now_s,
                frame.time_s,
                frame.supply,
                has_lines=bool(scene.lines),
                has_motion_alerts=scene.has_motion_alerts,
            )
            result = self._build_result(scene, image, raw, frame.arrived_s)
            if not self._overload or not self._is_live:  # A recording never skips a frame.
                result = self._motion.add_frame(
                    result,
                    self._get_meter(scene, raw).zone_weights,
                    frame.time_s,
                    has_moved=self._calibration_fault is not None,
                )
            else:
                self._motion.record_gap()
            if scene.self_calibration and not view_fault:
                self._self_calibration.add_frame(result.prediction, frame.time_s, now_s)
            self._emit_events(self._alerts.update(result.zones, now_s))
            self._times_s.append(now_s)
            while len(self._times_s) > 2 and self._times_s[0] < now_s - _RATE_WINDOW_S:
                self._times_s.popleft()
            fault = view_fault.fault if view_fault else self._calibration_fault or self._overload
            self._publish_state(scene, result, fault)

    def report_fault(self, fault: Fault) -> None:
        """Make the count unknown until a frame is completed."""
        if fault != self.state.fault:
            with self._lock:
                self._publish_fault(fault)

    def report_inference_error(self, error: Exception) -> None:
        if not self.state.fault or self.state.fault.kind != "engine":
            _log.error("%s: inference failed", self.id, exc_info=error)
        self.report_fault(Fault("engine", f"inference failed ({error}); see the log"))

    def withdraw_result(self, result: FrameResult, fault: Fault) -> None:
        """Replace `result` with `fault` if it is still current, even if the frame loop hangs."""
        if self._lock.acquire(timeout=_LOCK_TIMEOUT_S):
            try:
                if self.state.result is result:
                    self._publish_fault(fault)
            finally:
                self._lock.release()
            return
        with self._published:
            if self.state.result is result:
                self.state = replace(self.state, result=None, fault=fault, fps=0.0)
                self._published.notify_all()

    def close(self) -> None:
        """End every live alert and fault, so that no listener waits for ever."""
        with self._lock:
            self._emit_events(self._alerts.close())
            self._emit_events(self._fault_events.close(self.state.scene.label or self.id))
            self._publish_state(self.state.scene, None, None)

    def _get_meter(self, scene: SceneSettings, raw: Prediction) -> ZoneMeter:
        if self._meter is None or self._meter.shape != raw.density.shape:
            self._meter = ZoneMeter(scene.adapt_to_frame(raw.frame_wh), raw.density.shape)
        return self._meter

    def _build_result(
        self, scene: SceneSettings, image: Image, raw: Prediction, arrived_s: float
    ) -> FrameResult:
        meter = self._get_meter(scene, raw)
        zones = meter.measure(raw.density, calibrated=self._calibration_fault is None)
        if self._view_fault:
            zones |= {
                name: Occupancy() for name in zones if name not in self._view_fault.clear_zones
            }
        boxes = drop_masked_boxes(raw.detections, scene, raw.frame_wh)
        prediction_class = IncompletePrediction if self._view_fault else Prediction
        masked = prediction_class(raw.density * meter.visible, boxes, raw.frame_wh)
        return FrameResult(image, masked, zones, arrived_s)

    def _check_calibration(
        self, image: Image, now_s: float, stored_aspect: float | None
    ) -> Fault | None:
        scene = self.state.scene
        aspect = image.shape[1] / image.shape[0]
        if scene.calibration and not is_same_aspect(
            scene.calibration.aspect, aspect, stored_aspect
        ):
            return RESHAPED
        if not self._viewpoint:
            return None
        masks = [mask.points for mask in scene.masks.values()]
        return self._viewpoint.detect_fault(image, now_s, masks, stored_aspect)

    def _publish_fault(self, fault: Fault) -> None:
        if self.state.result or fault != self.state.fault:
            self._times_s.clear()
            self._frame_rate.record_gap()
            self._motion.record_gap()
            self._alerts.update({}, self._clock())
            self._publish_state(self.state.scene, None, fault)

    def _publish_state(
        self, scene: SceneSettings, result: FrameResult | None, fault: Fault | None
    ) -> None:
        span_s = self._times_s[-1] - self._times_s[0] if self._times_s else 0
        not_armed = self._not_armed
        if result and self._calibration_fault:
            reason = format_sentence(self._calibration_fault.message)
            not_armed = dict.fromkeys(list_zones_without_count_levels(scene), reason) | not_armed
        state = CameraState(
            scene,
            result,
            fault,
            alerts=tuple(self._alerts.live),
            crossings=dict(self._motion.lines.totals),
            fps=(len(self._times_s) - 1) / span_s if span_s else 0.0,
            overload=self._overload,
            not_armed=not_armed,
            settings_error=self._settings_error,
        )
        with self._published:
            self.state = state
            self._published.notify_all()
        self._emit_events(self._fault_events.update(fault, scene.label or self.id, self._clock()))

    def _emit_events(self, events: Iterable[Event]) -> None:
        for event in events:
            self._emit(event)
