"""Draw a camera's zones, levels, fault, name and time into its image, for walls and restreams."""

from datetime import datetime
from functools import cache

import cv2
import numpy as np

from edge_agent.analytics.settings import LEVELS
from edge_agent.analytics.state import CameraState
from edge_agent.analytics.zones import WHOLE_VIEW
from edge_agent.common.arrays import Image

Color = tuple[int, int, int]
WHITE = (255, 255, 255)
_FAULT_BGR = (255, 150, 200)
_LEVEL_BGR: dict[str | None, Color] = {
    None: (190, 190, 190),
    "normal": (160, 220, 80),
    "busy": (70, 210, 250),
    "warning": (50, 150, 255),
    "critical": (90, 80, 255),
}
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def compute_line_scale(canvas: Image) -> float:
    """Return the width in pixels of a thin line that suits the size of `canvas`."""
    return max(int(max(canvas.shape[:2])) / 900, 0.5)


def draw_label(
    canvas: Image, text: str, position: tuple[float, float], color: Color = WHITE, size: float = 0.6
) -> int:
    """Draw `text` on a dark box, centred on `position` in pixels but inside `canvas`.

    Return the row below the box.
    """
    unit = compute_line_scale(canvas)
    weight, margin = max(round(2 * size * unit), 1), round(10 * size * unit)
    text_width = cv2.getTextSize(text, _FONT, size * unit, weight)[0][0]
    font_scale = size * unit * min((canvas.shape[1] - 2 * margin) / max(text_width, 1), 1)
    font_scale = max(font_scale, 0.1)
    (width, height), _ = cv2.getTextSize(text, _FONT, font_scale, weight)
    box_wh = np.add((width, height), 2 * margin)
    corner = np.minimum(position - box_wh / 2, canvas.shape[1::-1] - box_wh)
    left, top = np.maximum(corner, 0).astype(int).tolist()
    canvas[top : top + box_wh[1], left : left + box_wh[0]] //= 4
    origin = left + margin, top + margin + round(0.9 * height)
    cv2.putText(canvas, text, origin, _FONT, font_scale, color, weight, cv2.LINE_AA)
    return int(top + box_wh[1])


def draw_annotations(canvas: Image, state: CameraState, camera_id: str, now: datetime) -> Image:
    """Draw on `canvas` itself, and return it. `now` needs a time zone."""
    height, width = canvas.shape[:2]
    thickness = max(round(2 * compute_line_scale(canvas)), 1)
    labels, notices = [], []
    for name, zone in state.scene.zones.items():
        label, level = _choose_name(zone.label, name), state.get_level(name)
        text = f"{label}: {_describe_zone(state, name)}"
        if state.result:
            corners = np.multiply(zone.points, (width, height)).astype(np.int32)
            weight = thickness * (2 if level in LEVELS else 1)
            cv2.polylines(canvas, [corners], True, _LEVEL_BGR[level], weight, cv2.LINE_AA)
            labels.append((text, corners.mean(axis=0), _LEVEL_BGR[level]))
        elif level:
            notices.append((text, _LEVEL_BGR[level]))
    for name, line in state.scene.lines.items() if state.result else ():
        ends = np.multiply(line.points, (width, height)).astype(np.int32)
        cv2.polylines(canvas, [ends], False, WHITE, thickness, cv2.LINE_AA)
        totals = ", ".join(f"{state.crossings.get((name, d), 0)} {d}" for d in ("in", "out"))
        text = f"{_choose_name(line.label, name)}: {'not counted' if state.overload else totals}"
        labels.append((text, ends[ends[:, 1].argmax()], WHITE))
    for text, position, color in labels:
        draw_label(canvas, text, tuple(position), color)
    if state.fault:
        notices.insert(0, (f"FAULT: {state.fault.kind}", _FAULT_BGR))
    title = f"{_choose_name(state.scene.label, camera_id)}: {_describe_view(state)}"
    row = draw_label(canvas, title, (0, 0), _LEVEL_BGR.get(_get_alert_level(state), WHITE), 0.8)
    row_height = row
    for text, color in notices:
        row = draw_label(canvas, text, (0, row + row_height / 2), color, 0.8)
    draw_label(canvas, now.isoformat(" ", "seconds"), (width, height))
    return canvas


def _get_alert_level(state: CameraState) -> str:
    return max((a.name for a in state.alerts if a.type == "alert"), key=LEVELS.index, default="")


def _describe_view(state: CameraState) -> str:
    count = state.get_occupancy(WHOLE_VIEW).count
    parts = ["count unknown" if count is None else format_people(count)]
    parts += [_get_alert_level(state).upper(), *_list_motion_alerts(state, WHOLE_VIEW)]
    return ", ".join(filter(None, parts))


def _describe_zone(state: CameraState, zone: str) -> str:
    count, level = state.get_occupancy(zone).count, state.get_level(zone)
    level = level or ("not armed" if zone in state.not_armed else "unknown")
    parts = [] if count is None else [f"{count:.0f}"]
    parts += [level.upper() if level in LEVELS else level, *_list_motion_alerts(state, zone)]
    return ", ".join(parts)


def _list_motion_alerts(state: CameraState, zone: str) -> list[str]:
    measures = [a.measure for a in state.alerts if (a.zone or WHOLE_VIEW) == zone]
    return [m for m in measures if m and m not in ("count", "density")]


def format_people(count: float) -> str:
    return f"{round(count)} {'person' if round(count) == 1 else 'people'}"


def _choose_name(label: str, fallback_id: str) -> str:
    return label if label and all(map(_has_glyph, label)) else fallback_id


@cache
def _has_glyph(character: str) -> bool:
    """OpenCV draws a missing glyph as a question mark; version 4 draws one for each byte."""

    def render_text(text: str) -> bytes:
        return cv2.putText(np.zeros((40, 90), np.uint8), text, (2, 28), _FONT, 0.8, WHITE).tobytes()

    return character.isascii() or render_text(character) not in (
        render_text("?" * count) for count in (1, len(character.encode()))
    )
