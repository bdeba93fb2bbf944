"""The one description of the device that the page, MQTT, the metrics and the history share."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from edge_agent import __version__
from edge_agent.analytics.camera import CameraPipeline
from edge_agent.analytics.events import Event
from edge_agent.analytics.state import CameraState
from edge_agent.analytics.zones import WHOLE_VIEW
from edge_agent.capture.source import Source
from edge_agent.engines.model import CrowdModel
from edge_agent.outputs.clock import WallClock, format_iso_time

SCHEMA_VERSION = 1
Json = dict[str, Any]


@dataclass(frozen=True, eq=False)
class StatusProvider:
    """Any thread may call these methods. None of them waits for the frame loop."""

    name: str
    loaded_model: CrowdModel | None
    """None on a device without cameras."""
    cameras: Mapping[str, CameraPipeline]
    sources: Mapping[str, Source]
    clock: WallClock = field(default_factory=WallClock)
    checks: dict[str, Callable[[], str | None]] = field(default_factory=dict)
    """For each part of the device, a call that says what is wrong with it, if anything."""
    extensions: list[Callable[[], Json]] = field(default_factory=list)
    """Calls that return more fields for the status."""

    @property
    def model(self) -> CrowdModel:
        if not self.loaded_model:
            raise RuntimeError("a device without cameras has no model")
        return self.loaded_model

    @property
    def has_active_alert(self) -> bool:
        return any(camera.state.alerts for camera in self.cameras.values())

    def build_envelope(self) -> Json:
        return {
            "version": SCHEMA_VERSION,
            "device": self.name,
            "time": format_iso_time(self.clock.now()),
            "clock_ok": self.clock.problem is None,
        }

    def serialize_event(self, event: Event) -> Json:
        return self.build_envelope() | asdict(event)

    def get_status(self) -> Json:
        cameras = {
            name: self._build_camera_status(name, camera, source)
            for name, camera in self.cameras.items()
            if (source := self.sources.get(name))  # None if it was removed during this call.
        }
        counts, rates, ages = (
            [camera[key] for camera in cameras.values()] for key in ("count", "fps", "frame_age_ms")
        )
        model = self.loaded_model
        engine, detector = (model.engine, model.detector) if model else (None, None)
        notices = [engine.notice if engine else None, detector.engine.notice if detector else None]
        notices += [f"{name}: {s.notice}" for name, s in self.sources.items() if s.notice]
        notices += [
            f"{name}: {text}" for name, c in cameras.items() if (text := c["calibration_warning"])
        ]
        status = self.build_envelope() | {
            "release": __version__,
            "model": _describe_model(model) if model else None,
            # A sum that silently left out a camera with a fault would be too low.
            "count": None if None in counts or not counts else round(sum(counts), 2),
            "fps": round(sum(rates), 1),
            "frame_age_ms": None if None in ages else max(ages, default=None),
            "backend": engine.backend if engine else None,
            "precision": engine.precision if engine else None,
            "notice": next(filter(None, notices), None),
            "health": {"clock": self.clock.problem}
            | self._summarize_camera_health()
            | {k: check() for k, check in self.checks.items()},
            "cameras": cameras,
        }
        for get_fields in self.extensions:
            status |= get_fields()
        return status

    def _summarize_camera_health(self) -> dict[str, str | None]:
        """Return the first camera's message for each part, and how many more cameras have one."""
        states = {name: camera.state for name, camera in self.cameras.items()}
        messages = {
            "overload": [
                f"{name}: {s.overload.message}" for name, s in states.items() if s.overload
            ],
            "settings": [
                f"{name}: {s.settings_error}" for name, s in states.items() if s.settings_error
            ],
        }
        return {
            part: f"{texts[0]} ({len(texts) - 1} more likewise)"
            if len(texts) > 1
            else next(iter(texts), None)
            for part, texts in messages.items()
        }

    def _build_camera_status(self, name: str, camera: CameraPipeline, source: Source) -> Json:
        state = camera.state
        age_s = time.monotonic() - state.result.arrived_s if state.result else None
        scene, result, progress = state.scene, state.result, camera.calibration_progress
        return {
            "label": scene.label or name,
            "source": source.settings.address,
            **_build_zone_status(state, WHOLE_VIEW),
            "fault": asdict(state.fault) if state.fault else None,
            "has_floor_estimate": progress.offer is not None,
            "calibration_warning": progress.describe_disagreement(scene.calibration),
            "boxes": len(result.prediction.detections) if result and result.is_complete else None,
            "frame_size": result.prediction.frame_wh if result else None,
            "fps": round(state.fps, 1),
            "frame_age_ms": None if age_s is None else round(1000 * age_s, 1),
            "frames": {
                "captured": source.captured_count,
                "inferred": camera.inferred_count,
                "reused": camera.reused_count,
            },
            "zones": {
                key: {"label": zone.label or key, **_build_zone_status(state, key)}
                for key, zone in scene.zones.items()
            },
            "lines": {
                key: {"label": line.label or key, **_build_line_status(state, key)}
                for key, line in scene.lines.items()
            },
            "alerts": [asdict(alert) for alert in state.alerts],
        }


def _describe_model(model: CrowdModel) -> str:
    return f"{model.bundle.manifest.network} {model.bundle.trunk_hash[:8]}"


def _build_zone_status(state: CameraState, zone: str) -> Json:
    occupancy = state.get_occupancy(zone)
    motion = occupancy.motion
    return {
        "count": _round_value(occupancy.count),
        "density": _round_value(occupancy.density),
        "peak_density": _round_value(occupancy.peak_density),
        "peak_at": [round(value, 3) for value in occupancy.peak_at] if occupancy.peak_at else None,
        "speed": _round_value(motion.speed if motion else None),
        "image_speed": _round_value(motion.image_speed if motion else None, 4),
        "direction": _round_value(motion.direction if motion else None, 0),
        "flow": _round_value(motion.flow if motion else None, 1),
        "pressure": _round_value(occupancy.pressure, 4),
        "level": state.get_level(zone),
        "not_armed": state.not_armed.get(zone),
    }


def _build_line_status(state: CameraState, line: str) -> Json:
    error_message = state.overload.message if state.overload else None
    rates = state.result.line_flows.get(line) if state.result and not error_message else None
    return {
        "not_counted": error_message,
        "in": None if error_message else state.crossings.get((line, "in"), 0),
        "out": None if error_message else state.crossings.get((line, "out"), 0),
        "flow": _round_value(rates.flow if rates else None, 1),
        "flow_per_m": _round_value(rates.flow_per_m if rates else None),
    }


def _round_value(value: float | None, digits: int = 2) -> float | None:
    return None if value is None else round(value, digits)
