"""The status in Prometheus's text format. An unknown value is left out, never 0."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edge_agent.analytics.settings import LEVELS
from edge_agent.outputs.status import Json, StatusProvider

_ZONE_GAUGES = {
    "count": ("people", "People"),
    "density": ("people_per_square_meter", "Mean density"),
    "peak_density": ("peak_people_per_square_meter", "Density of the densest spot"),
    "level": ("alert_level", "0 normal, 1 busy, 2 warning, 3 critical"),
    "speed": ("speed_meters_per_second", "Mean speed"),
    "image_speed": ("speed_frame_widths_per_second", "Mean speed in the image"),
    "direction": ("direction_degrees", "Prevailing direction, clockwise from the image's top"),
    "flow": ("flow_people_per_minute", "People passing through"),
    "pressure": ("crowd_pressure", "Density times velocity variance, in 1/s²"),
}
_AREA_GAUGES = {key: _ZONE_GAUGES[key] for key in ("count", "density", "level")} | {
    "min_count": ("min_people", "People in the parts whose count is known")
}
_LINE_GAUGES = {
    "flow": ("flow_people_per_minute", "People across a line, in both directions"),
    "flow_per_m": ("flow_people_per_minute_per_meter", "The flow over the line's length"),
}


class Metrics(Collector):
    def __init__(self, device: StatusProvider) -> None:
        self._device = device
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render_text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._device.get_status()
        cameras = status["cameras"].items()
        zones = {(name, key): zone for name, c in cameras for key, zone in c["zones"].items()}
        yield from _collect_gauges(
            "", _ZONE_GAUGES, ["camera"], {(name,): c for name, c in cameras}
        )
        yield from _collect_gauges("zone_", _ZONE_GAUGES, ["camera", "zone"], zones)
        areas = {(name,): area for name, area in status.get("areas", {}).items()}
        yield from _collect_gauges("area_", _AREA_GAUGES, ["area"], areas)
        flows = {(name, key): line for name, c in cameras for key, line in c["lines"].items()}
        yield from _collect_gauges("line_", _LINE_GAUGES, ["camera", "line"], flows)
        up = _create_gauge("camera_up", "1 while the count is known", "camera")
        fault = _create_gauge("camera_fault", "1 for the present fault", "camera", "kind")
        fps = _create_gauge("frames_per_second", "Frames counted a second", "camera")
        age = _create_gauge("frame_age_seconds", "Since the counted frame arrived", "camera")
        frames = _create_counter("frames", "Frames captured, inferred or reused", "camera", "stage")
        lines = _create_counter(
            "line_crossings", "People across a line", "camera", "line", "direction"
        )
        for name, camera in cameras:
            up.add_metric([name], camera["count"] is not None)
            fps.add_metric([name], camera["fps"])
            if camera["fault"]:
                fault.add_metric([name, camera["fault"]["kind"]], 1)
            if camera["frame_age_ms"] is not None:
                age.add_metric([name], camera["frame_age_ms"] / 1000)
            for stage, number in camera["frames"].items():
                frames.add_metric([name, stage], number)
            for key, line in camera["lines"].items():
                for direction in ("in", "out"):
                    if line[direction] is not None:
                        lines.add_metric([name, key, direction], line[direction])
        engine = _create_gauge("engine_info", "The runtime that serves", "backend", "precision")
        if status["backend"]:
            engine.add_metric([status["backend"], status["precision"]], 1)
        parts = _create_gauge("part_ok", "0 while this part of the device has a problem", "part")
        for part, problem in status["health"].items():
            parts.add_metric([part], problem is None)
        yield from (up, fault, fps, age, frames, lines, engine, parts)


def _create_gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"edge_agent_{name}", text, labels=labels)


def _create_counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"edge_agent_{name}", text, labels=labels)


def _collect_gauges(
    prefix: str, gauges: dict[str, tuple[str, str]], labels: list[str], statuses: dict[Any, Json]
) -> Iterator[Metric]:
    for key, (name, text) in gauges.items():
        gauge = _create_gauge(prefix + name, text, *labels)
        for label_values, status in statuses.items():
            if (value := status[key]) is not None:
                gauge.add_metric(
                    label_values, ("normal", *LEVELS).index(value) if key == "level" else value
                )
        yield gauge
