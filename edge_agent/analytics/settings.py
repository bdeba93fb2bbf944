"""What is drawn on a camera's picture, and when it raises an alert."""

import re
from itertools import combinations, pairwise
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from edge_agent.analytics.events import MotionMeasure
from edge_agent.analytics.floor import Floor
from edge_agent.analytics.polygons import compute_cross_product, is_self_intersecting
from edge_agent.common.schema import StrictModel

MAX_SHAPES = 32
MAX_CORNERS = 64
MAX_FITTED_HEIGHT_M = 60.0
"""Lengths in centimetres or inches put even a ceiling camera above this."""
MAX_CAMERA_HEIGHT_M = 150.0
MAX_AREA_M2 = 20_000.0
DEFAULT_COUNTERFLOW = 3
LEVELS = ("busy", "warning", "critical")


def _check_id(name: str) -> str:
    # Ids become directory names, MQTT topics and Home Assistant ids.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", name):
        raise ValueError("use up to 40 letters, digits, - and _; other text can go in `label`")
    return name


def _check_point(point: tuple[float, float]) -> tuple[float, float]:
    if not all(0 <= value <= 1 for value in point):
        raise ValueError("x and y run from 0 to 1; divide pixels by the frame's width and height")
    return point


def _check_polygon(points: tuple[tuple[float, float], ...]) -> tuple[tuple[float, float], ...]:
    if not 3 <= len(points) <= MAX_CORNERS:
        raise ValueError(f"give 3 to {MAX_CORNERS} corners")
    if is_self_intersecting(points):
        raise ValueError("the outline crosses itself; list the corners in order around it")
    if abs(sum(compute_cross_product(points[0], a, b) for a, b in pairwise(points))) < 1e-6:
        raise ValueError("the corners enclose nothing; move them apart")
    return points


def _check_levels(levels: tuple[float, ...]) -> tuple[float, ...]:
    if len(levels) > len(LEVELS) or any(a >= b for a, b in pairwise((0, *levels))):
        raise ValueError("give up to three rising numbers above 0: busy, warning, critical")
    return levels


Id = Annotated[str, AfterValidator(_check_id)]
Label = Annotated[str, Field(max_length=80, pattern=r"^[^\x00-\x1f\x7f]*$")]
Point = Annotated[tuple[float, float], AfterValidator(_check_point)]
Polygon = Annotated[tuple[Point, ...], AfterValidator(_check_polygon)]
Levels = Annotated[tuple[float, ...], AfterValidator(_check_levels)]
_Metres = tuple[float, float]


class AlertSettings(StrictModel):
    density: Levels = (2, 4, 5)
    count: Levels = ()
    hold_s: float = Field(default=5, ge=0, le=3600)
    forecast_s: float = Field(default=60, ge=0, le=600)
    """Warn this long before the trend would cross a level. 0: never."""
    direction: tuple[Point, Point] | None = None
    """An arrow, from its tail to its tip, that people should follow. None: no counterflow alert."""
    counterflow: float = Field(default=DEFAULT_COUNTERFLOW, ge=1)
    """The number of people against `direction` that is an alert."""
    stoppage_density: float | None = Field(default=None, gt=0, le=10)
    """People per m² from which a halt is an alert."""
    pressure: float | None = Field(default=None, gt=0, le=10)
    """The crowd pressure, in 1/s², that is an alert."""

    @model_validator(mode="after")
    def _validate_direction(self) -> "AlertSettings":
        if self.direction and self.direction[0] == self.direction[1]:
            raise ValueError("both ends of `direction` are the same point; move one")
        if not self.direction and self.counterflow != DEFAULT_COUNTERFLOW:
            raise ValueError("`counterflow` needs a `direction`; give the two ends of an arrow")
        return self

    @property
    def motion_thresholds(self) -> dict[MotionMeasure, float]:
        """The threshold of each motion alert that is set."""
        thresholds: dict[MotionMeasure, float | None] = {
            "counterflow": self.counterflow if self.direction else None,
            "stoppage": self.stoppage_density,
            "pressure": self.pressure,
        }
        return {measure: value for measure, value in thresholds.items() if value}


class ZoneSettings(StrictModel):
    label: Label = ""
    points: Polygon
    area_m2: float | None = Field(default=None, ge=0.1)
    alerts: AlertSettings = AlertSettings()

    @property
    def usable_area_m2(self) -> float | None:
        """`area_m2`, unless it exceeds `MAX_AREA_M2`."""
        return self.area_m2 if self.area_m2 and self.area_m2 <= MAX_AREA_M2 else None


class MaskSettings(StrictModel):
    label: Label = ""
    kind: Literal["ignore", "privacy"]
    points: Polygon


class LineSettings(StrictModel):
    """Seen from the first point, facing the second, `in` is from left to right."""

    label: Label = ""
    points: tuple[Point, Point]

    @model_validator(mode="after")
    def _validate_length(self) -> "LineSettings":
        if self.points[0] == self.points[1]:
            raise ValueError("both ends are the same point; move one")
        return self


class CalibrationSettings(StrictModel):
    points: tuple[Point, Point, Point, Point]
    ground_m: tuple[_Metres, _Metres, _Metres, _Metres]
    """Where the four points lie on the floor."""
    frame_size: tuple[Annotated[int, Field(gt=0)], Annotated[int, Field(gt=0)]]
    camera_height_m: float | None = Field(default=None, gt=0)
    head_height_m: float = Field(1.6, ge=0, le=2.5)

    @model_validator(mode="after")
    def _validate_geometry(self) -> "CalibrationSettings":
        for corners in (self.points, self.ground_m):
            if any(abs(compute_cross_product(*three)) < 1e-4 for three in combinations(corners, 3)):
                raise ValueError("three of the points lie on one line; spread them out")
        self.fit_floor()
        return self

    @property
    def aspect(self) -> float:
        return self.frame_size[0] / self.frame_size[1]

    def get_implausibility(self) -> str | None:
        """Return why the fitted geometry cannot be real, with the remedy, or None.

        This is not a validator, since a stored config must load even with such a calibration.
        """
        height_m = self.fit_floor().camera_height_m
        if height_m <= (MAX_CAMERA_HEIGHT_M if self.camera_height_m else MAX_FITTED_HEIGHT_M):
            return None
        remedy = "enter the lengths in metres"
        if height_m <= MAX_CAMERA_HEIGHT_M:
            remedy += ", or confirm that height by entering it as the camera's height"
        return f"these lengths put the camera {height_m:.0f} m above the floor; {remedy}"

    def fit_floor(self) -> Floor:
        return Floor.fit(
            self.points,
            self.ground_m,
            aspect=self.aspect,
            head_height_m=self.head_height_m,
            camera_height_m=self.camera_height_m,
        )


class SceneSettings(StrictModel):
    """The keys of a `[cameras.NAME]` table that say what to make of its frames."""

    label: Label = ""
    heat_only: bool = False
    """Never send a pixel of this camera to a viewer."""
    frozen_after_s: float = Field(default=20, ge=0)
    """0: a picture that never changes is no fault."""
    zones: dict[Id, ZoneSettings] = Field(default={}, max_length=MAX_SHAPES)
    masks: dict[Id, MaskSettings] = Field(default={}, max_length=MAX_SHAPES)
    lines: dict[Id, LineSettings] = Field(default={}, max_length=MAX_SHAPES)
    calibration: CalibrationSettings | None = None
    alerts: AlertSettings = AlertSettings()
    """For the whole view."""
    motion: bool | None = None
    """Whether to measure motion where no line or alert needs it. None: if there is a zone."""
    self_calibration: bool = True
    """Estimate the floor from the people seen, to offer it and to check `calibration`."""

    @property
    def alerts_by_zone(self) -> dict[str, AlertSettings]:
        """By zone id; the whole view's is the empty string."""
        return {"": self.alerts} | {name: zone.alerts for name, zone in self.zones.items()}

    @property
    def has_motion_alerts(self) -> bool:
        return any(alerts.motion_thresholds for alerts in self.alerts_by_zone.values())

    @property
    def measures_motion(self) -> bool:
        is_requested = bool(self.zones) if self.motion is None else self.motion
        return is_requested or bool(self.lines) or self.has_motion_alerts

    def adapt_to_frame(self, frame_wh: tuple[int, int]) -> "SceneSettings":
        """Return the scene with its calibration refitted for square pixels of `frame_wh`.

        A calibration may have been made before the source's pixel aspect was corrected.
        """
        if not self.calibration:
            return self
        try:
            values = self.calibration.model_dump() | {"frame_size": frame_wh}
            calibration = CalibrationSettings.model_validate(values)
            return self.model_copy(update={"calibration": calibration})
        except ValueError:
            return self

    @property
    def floor(self) -> Floor | None:
        """The fitted floor. None without a calibration, or with an implausible one."""
        calibration = self.calibration
        is_usable = calibration and not calibration.get_implausibility()
        return calibration.fit_floor() if calibration and is_usable else None
