"""Which alert levels can be evaluated, and what the operator must change for the others."""

from collections.abc import Mapping, Sequence
from typing import Any

from edge_agent.analytics.events import MotionMeasure
from edge_agent.analytics.settings import MAX_AREA_M2, SceneSettings
from edge_agent.analytics.zones import WHOLE_VIEW, ZoneMeter
from edge_agent.common.schema import parse_settings
from edge_agent.errors import UserError

_GRID_SHAPE = (96, 128)
"""The rows and columns on which a scene's geometry is checked before any frame has arrived."""
_AREA_ERROR = f"the floor area is over {MAX_AREA_M2:,.0f} m²; enter it in square metres"
_SPEED_ERROR = (
    "stoppage and pressure alerts need speeds on a measured floor; "
    "calibrate the camera, or remove these alerts"
)


def list_measured_zones(scene: SceneSettings) -> set[str]:
    """Return the ids of the zones that have a calibration or an area."""
    if scene.floor:
        return {WHOLE_VIEW, *scene.zones}
    return {name for name, zone in scene.zones.items() if zone.usable_area_m2}


def list_motion_measures(scene: SceneSettings, zone: str) -> list[MotionMeasure]:
    """Return the motion alerts of `zone` that can be evaluated. Speeds need a calibration."""
    measures = scene.alerts_by_zone[zone].motion_thresholds
    return [measure for measure in measures if measure == "counterflow" or scene.floor]


def list_zones_without_count_levels(scene: SceneSettings) -> list[str]:
    return [name for name, alerts in scene.alerts_by_zone.items() if not alerts.count]


def find_unarmed_zones(scene: SceneSettings) -> dict[str, str]:
    """Return a sentence with the cause and the remedy for each zone that can raise no alert."""
    meter = ZoneMeter(scene, _GRID_SHAPE)
    density_errors = _find_density_errors(scene, meter)
    reasons = {}
    for name, alerts in scene.alerts_by_zone.items():
        if not meter.zone_weights[name].any():
            reasons[name] = "Nobody can be counted here; redraw it on floor outside the masks."
        elif alerts.count or alerts.direction:
            continue
        elif not alerts.density and not list_motion_measures(scene, name):
            reasons[name] = "No alert level is set; set levels for people, or for people per m²."
        elif name in density_errors:
            reasons[name] = format_sentence(density_errors[name])
    return reasons


def find_setting_errors(scene: SceneSettings) -> dict[tuple[str, ...], str]:
    """Return a message, by the keys of its table, for each written setting that has no effect.

    The daemon runs in spite of these, since an earlier release may have stored them.
    """
    errors: dict[tuple[str, ...], str] = {}
    if scene.calibration and (message := scene.calibration.get_implausibility()):
        errors["calibration",] = message
    density_errors = _find_density_errors(scene, ZoneMeter(scene, _GRID_SHAPE))
    for name, alerts in scene.alerts_by_zone.items():
        keys = ("zones", name) if name else ("alerts",)
        is_written = alerts.density and "density" in alerts.model_fields_set
        if name and scene.zones[name].area_m2 != scene.zones[name].usable_area_m2:
            errors[keys] = _AREA_ERROR
        elif is_written and name in density_errors and ("calibration",) not in errors:
            errors[keys] = density_errors[name]
        elif (alerts.stoppage_density or alerts.pressure) and (
            not scene.floor or name in density_errors
        ):
            errors[keys] = _SPEED_ERROR
    return errors


def check_scene_edit(
    scene: SceneSettings, keys: Sequence[str], table: Mapping[str, Any] | None
) -> None:
    """Raise `UserError` if `table`, saved at `keys` of `scene`, could not take effect."""
    if table is None:
        return
    values = scene.model_dump(include=set(SceneSettings.model_fields), exclude_unset=True)
    parent = values
    for key in keys[:-1]:
        parent = parent.setdefault(key, {})
    parent[keys[-1]] = table
    edited = parse_settings(SceneSettings, values, "not saved")
    # A client that reads a table and saves it again sends the default levels without intent.
    edited = SceneSettings.model_validate(edited.model_dump(exclude_defaults=True))
    if message := find_setting_errors(edited).get(tuple(keys)):
        raise UserError(f"not saved: {message}")


def format_sentence(message: str) -> str:
    return f"{message[0].upper()}{message[1:]}."


def _find_density_errors(scene: SceneSettings, meter: ZoneMeter) -> dict[str, str]:
    """Return why people per square metre are unknown, for each zone where they always are."""
    implausibility = scene.calibration.get_implausibility() if scene.calibration else None
    errors = {}
    for name, occupancy in meter.measure(meter.visible).items():
        if occupancy.density is not None:
            continue
        area_remedy = "enter the zone's floor area, " if name else ""
        if implausibility:
            errors[name] = f"the calibration is not used: {implausibility}"
        elif name and scene.zones[name].area_m2:
            errors[name] = _AREA_ERROR
        elif scene.calibration:
            errors[name] = (
                "levels per m² cannot be evaluated, since no measurable floor is here; "
                f"redraw it nearer the camera, {area_remedy}or use levels for people instead"
            )
        else:
            errors[name] = (
                "levels per m² cannot be evaluated without a measured floor; "
                f"calibrate the camera, {area_remedy}or use levels for people instead"
            )
    return errors
