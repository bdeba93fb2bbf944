"""A camera's view as JPEG, rendered on demand and shared between viewers."""

import asyncio
import math
import time
from dataclasses import dataclass

from edge_agent.analytics.camera import CameraPipeline
from edge_agent.analytics.state import CameraState
from edge_agent.outputs.views import encode_view

_REPEAT_INTERVAL_S = 1.0
"""An unchanged image is sent again, since only a write shows that a viewer has left."""


@dataclass(frozen=True, eq=False)
class EncodedView:
    jpeg: bytes
    state: CameraState


class Feed:
    """Use it from the event loop."""

    def __init__(
        self, camera: CameraPipeline, view: str, caption: bool, max_side_px: int, fps: float
    ) -> None:
        self.rendered_count = 0
        self._camera, self._view, self._caption = camera, view, caption
        self._max_side_px, self._fps = max_side_px, fps
        self._encoded: EncodedView | None = None
        self._due_s = -math.inf
        self._render_task: asyncio.Task[EncodedView] | None = None

    async def get_current_view(self) -> EncodedView:
        encoded = self._encoded
        return (
            encoded
            if encoded and encoded.state is self._camera.state
            else await self.wait_for_next_view()
        )

    async def wait_for_next_view(self) -> EncodedView:
        """Wait for the next image. Concurrent callers share it."""
        while True:
            if not self._render_task or self._render_task.done():
                self._render_task = asyncio.create_task(self._render_when_due())
            encoded = await asyncio.shield(self._render_task)
            # A privacy mask may have been added while this was being drawn.
            if encoded.state.scene is self._camera.state.scene:
                return encoded

    async def _render_when_due(self) -> EncodedView:
        await asyncio.sleep(max(self._due_s - time.monotonic(), 0))
        self._encoded = await asyncio.to_thread(self._render_next, self._encoded)
        return self._encoded

    def _render_next(self, previous: EncodedView | None) -> EncodedView:
        state = self._camera.wait_for_change(
            previous.state if previous else None, _REPEAT_INTERVAL_S
        )
        if previous and state is previous.state:
            return previous
        step_s = 1 / self._fps
        self._due_s = max(self._due_s, time.monotonic() - step_s / 2) + step_s
        self.rendered_count += 1
        camera_id = self._camera.id if self._caption else None
        jpeg = encode_view(state, self._view, self._max_side_px, camera_id=camera_id)
        return EncodedView(jpeg, state)
