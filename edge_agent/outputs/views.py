"""Encode a camera's state as JPEG, for a viewer, a notification or an incident."""

import cv2

from edge_agent.analytics.state import CameraState
from edge_agent.outputs.overlay import draw_view

VIEWS = ("overlay", "heat", "plain")
_JPEG_QUALITY = 78


def encode_view(
    state: CameraState, view: str, max_side_px: int, *, camera_id: str | None = None
) -> bytes:
    """Return the image of `draw_view`, which takes the same arguments, as a JPEG file."""
    image = draw_view(state, view, max_side_px, camera_id=camera_id)
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()
