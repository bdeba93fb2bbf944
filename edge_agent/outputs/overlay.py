"""Draw a prediction over its frame."""

import math
from datetime import datetime

import cv2
import numpy as np

from edge_agent.analytics.optical_flow import FlowField
from edge_agent.analytics.state import CameraState, IncompletePrediction
from edge_agent.common.arrays import Floats, Image
from edge_agent.engines.prediction import Prediction
from edge_agent.outputs.annotations import (
    WHITE,
    compute_line_scale,
    draw_annotations,
    draw_label,
    format_people,
)

_FULL_HEAT = 0.12
"""People per cell at which the colours end. It is fixed, so that frames can be compared."""
_ARROWS_PER_SIDE = 16
_MIN_ARROW_PEOPLE = 0.35
_BOX_BGR = (140, 235, 110)
_BACKDROP_BGR = (26, 19, 14)


def _build_palettes() -> tuple[Image, Image]:
    """Return, for each of 256 heats, the colour to add and the fraction of the image to keep."""
    heat = np.arange(256, dtype=np.uint8)[:, None]
    opacity = np.clip(heat / 255 * 2.6 - 0.2, 0, 0.72)[..., None].repeat(3, axis=2)
    colour = cv2.applyColorMap((40 + heat * (205 / 255)).astype(np.uint8), cv2.COLORMAP_TURBO)
    return (colour * opacity).astype(np.uint8), (255 - 255 * opacity).astype(np.uint8)


_PAINT, _KEPT = _build_palettes()


def draw_view(
    state: CameraState, view: str, max_side_px: int, *, camera_id: str | None = None
) -> Image:
    """Return a camera's `view`: "overlay", "heat" or "plain". Do not write to the result.

    With `camera_id`, the zones, levels, fault, camera name and local time are drawn as well,
    except on the plain view. A camera without an image gives a 640x360 notice.
    """
    if not (result := state.result):
        if not camera_id:
            return draw_notice(f"Count unknown: {state.fault.kind if state.fault else 'starting'}")
        return draw_annotations(backdrop((640, 360)), state, camera_id, datetime.now().astimezone())
    prediction = result.prediction
    scale = min(max_side_px / max(prediction.frame_wh), 1)
    width, height = (max(round(side * scale), 1) for side in prediction.frame_wh)
    if view == "heat" or state.scene.heat_only:
        canvas = draw_heat(backdrop((width, height)), prediction.density)
    else:
        image = result.image
        if scale < 1:
            image = np.asarray(cv2.resize(image, (width, height)), np.uint8)
        if view == "plain":
            return image
        canvas = draw_boxes(draw_heat(image, prediction.density), prediction)
    if result.walkers:
        _draw_walkers(canvas, result.walkers, prediction.frame_wh)
    if camera_id:
        draw_annotations(canvas, state, camera_id, datetime.now().astimezone())
    return canvas


def draw_heat(image: Image, density: Floats) -> Image:
    """Return a new image with the density map laid over it."""
    size = image.shape[1::-1]
    heat = np.sqrt(cv2.GaussianBlur(density, (5, 5), 1.0) / _FULL_HEAT)
    levels = cv2.convertScaleAbs(heat, alpha=255)
    # Colours are mixed on the small grid; only the blend runs on every pixel.
    paint, kept = (cv2.resize(palette[levels, 0], size) for palette in (_PAINT, _KEPT))
    cv2.multiply(image, kept, dst=kept, scale=1 / 255)
    return np.asarray(cv2.add(kept, paint, dst=kept))


def draw_overlay(image: Image, prediction: Prediction) -> Image:
    """Return a new image with the heat map, boxes and count. `image` may be a scaled copy."""
    return draw_count(draw_boxes(draw_heat(image, prediction.density), prediction), prediction)


def draw_boxes(canvas: Image, prediction: Prediction) -> Image:
    """Draw on `canvas` itself, and return it."""
    height, width = canvas.shape[:2]
    scale = np.tile(np.divide((width, height), prediction.frame_wh), 2)
    for box in np.round(prediction.detections.boxes_xyxy * scale).astype(int).tolist():
        cv2.rectangle(canvas, box[:2], box[2:], _BOX_BGR, max(round(compute_line_scale(canvas)), 1))
    return canvas


def draw_count(canvas: Image, prediction: Prediction) -> Image:
    """Draw on `canvas` itself, and return it."""
    if isinstance(prediction, IncompletePrediction):
        return _draw_caption(canvas, "Count unknown")
    return _draw_caption(canvas, format_people(prediction.count))


def draw_notice(text: str) -> Image:
    """Return what stands in for the picture of a camera that has none."""
    return _draw_caption(backdrop((640, 360)), text)


def backdrop(size_wh: tuple[int, int]) -> Image:
    """Return a plain ground, for a heat map without camera pixels."""
    row = np.full((1, size_wh[0], 3), _BACKDROP_BGR, np.uint8)
    return row.repeat(size_wh[1], axis=0)


def _draw_walkers(canvas: Image, walkers: FlowField, frame_wh: tuple[int, int]) -> None:
    """Draw one arrow, a second's movement long, for each square with people who walk."""
    scale = canvas.shape[1] / frame_wh[0]
    columns, rows = (walkers.points * _ARROWS_PER_SIDE / max(frame_wh)).astype(np.intp).T
    squares = rows * _ARROWS_PER_SIDE + columns
    people = np.bincount(squares, walkers.people)
    values = np.hstack([walkers.points, walkers.velocities]).T * walkers.people * scale
    sums = np.stack([np.bincount(squares, row) for row in values], axis=1)
    is_drawn, unit = people >= _MIN_ARROW_PEOPLE, compute_line_scale(canvas)
    for x, y, dx, dy in (sums[is_drawn] / people[is_drawn, None]).tolist():
        length = max(math.hypot(dx, dy), 1e-6)
        factor = min(max(length, 12 * unit), 50 * unit) / length
        ends = (round(x), round(y)), (round(x + dx * factor), round(y + dy * factor))
        tip = 7 * unit / (length * factor)
        for color, width in (((0, 0, 0), 4), (WHITE, 2)):
            cv2.arrowedLine(canvas, *ends, color, max(round(width * unit), 1), cv2.LINE_AA, 0, tip)


def _draw_caption(canvas: Image, text: str) -> Image:
    draw_label(canvas, text, (0, 0), size=0.8)
    return canvas
