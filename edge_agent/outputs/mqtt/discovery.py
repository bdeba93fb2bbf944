"""Home Assistant discovery messages for a device's sensors."""

import json
from collections.abc import Iterator, Mapping

from edge_agent import __version__
from edge_agent.analytics.settings import SceneSettings
from edge_agent.outputs.settings import MqttSettings
from edge_agent.outputs.status import Json

_PEOPLE = {"unit_of_measurement": "people", "icon": "mdi:account-group"}
_COUNT = _PEOPLE | {"state_class": "measurement", "suggested_display_precision": 0}
_CROSSINGS = _PEOPLE | {"state_class": "total_increasing"}


def build_config_topic(settings: MqttSettings, device: str, entity: str) -> str:
    return f"{settings.discovery_prefix}/sensor/edge-agent-{device}/{entity}/config"


def build_announcements(
    settings: MqttSettings, device: str, scenes: Mapping[str, SceneSettings]
) -> dict[str, str]:
    """Return each retained topic's payload."""
    base, messages = f"{settings.prefix}/{device}", {}
    online = "{{ 'online' if value == 'online' else 'offline' }}"
    for camera, scene in scenes.items():
        for name, path, options in _list_entities(scene):
            # Ids hold only single underscores once their own are escaped, so no two collide.
            entity = "_".join(key.replace("-", "--").replace("_", "-u") for key in (camera, *path))
            value = "value_json" + "".join(f"['{key}']" for key in path)
            if path == ("fault",):
                value = f"{value}['kind'] if {value} else 'ok'"
            config = {
                "name": name,
                "unique_id": f"edge-agent-{device}_{entity}",
                "state_topic": f"{base}/{camera}/state",
                # A null renders as None, which Home Assistant shows as unknown.
                "value_template": f"{{{{ {value} }}}}",
                "expire_after": round(3 * settings.interval_s + 10),
                "availability": [{"topic": f"{base}/available", "value_template": online}],
                "device": {
                    "identifiers": [f"edge-agent/{device}/{camera}"],
                    "name": scene.label or f"{device} {camera}",
                    "model": "edge-agent",
                    "sw_version": __version__,
                },
            }
            messages[build_config_topic(settings, device, entity)] = json.dumps(config | options)
    return messages


def _list_entities(scene: SceneSettings) -> Iterator[tuple[str, tuple[str, ...], Json]]:
    yield "Fault", ("fault",), {"entity_category": "diagnostic"}
    regions: list[tuple[str, tuple[str, ...], bool]] = [("View", (), False)]
    regions += [(z.label or k, ("zones", k), bool(z.area_m2)) for k, z in scene.zones.items()]
    for label, path, has_area in regions:
        yield f"{label} people", (*path, "count"), _COUNT
        yield f"{label} level", (*path, "level"), {"icon": "mdi:alert"}
        if has_area or scene.calibration:
            yield f"{label} density", (*path, "density"), _define_measurement("people/m²")
        if scene.calibration:
            yield f"{label} densest spot", (*path, "peak_density"), _define_measurement("people/m²")
        if scene.measures_motion:
            yield f"{label} flow", (*path, "flow"), _define_measurement("people/min")
            yield f"{label} direction", (*path, "direction"), {"unit_of_measurement": "°"}
        if scene.measures_motion and scene.calibration:
            yield f"{label} speed", (*path, "speed"), _define_measurement("m/s")
            yield f"{label} pressure", (*path, "pressure"), _define_measurement("1/s²")
    for key, line in scene.lines.items():
        for direction in ("in", "out"):
            yield f"{line.label or key} {direction}", ("lines", key, direction), _CROSSINGS
        label, path = line.label or key, ("lines", key)
        yield f"{label} flow", (*path, "flow"), _define_measurement("people/min")
        if scene.calibration:
            yield f"{label} flow per m", (*path, "flow_per_m"), _define_measurement("people/min/m")


def _define_measurement(unit: str) -> Json:
    return {"unit_of_measurement": unit, "state_class": "measurement"}
