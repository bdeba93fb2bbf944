"""Draw each camera's view at a fixed rate, and pass it to a process that encodes and sends it.

The threads here only read a camera's published state, so nothing waits for them. FFmpeg's RTSP
muxer has no timeout, and its log may quote a password, which is why it runs in a child.
"""

import logging
import subprocess
import sys
import threading
import time
from collections.abc import Container
from contextlib import closing
from typing import Self

import cv2
import numpy as np

from edge_agent.capture.gstreamer import WORKER_COMMAND, get_encoder_elements
from edge_agent.common.arrays import Image
from edge_agent.common.ipc import WorkerProcess, WorkerProcessError
from edge_agent.errors import UserError
from edge_agent.outputs.overlay import draw_notice, draw_view
from edge_agent.outputs.restream.settings import RestreamSettings
from edge_agent.outputs.status import Json, StatusProvider

_POLL_INTERVAL_S = 0.5
_STARTUP_TIMEOUT_S = 60.0
"""GStreamer's first start scans the plugins, which takes many seconds on an SD card."""
_FRAME_TIMEOUT_S = 5.0
_MIN_RETRY_S, _MAX_RETRY_S = 0.5, 8.0
_JOIN_TIMEOUT_S = 2.0
_log = logging.getLogger(__name__)


class Restreamer:
    """Publishes the cameras of `device`, also those added later, from `with` to its end."""

    def __init__(self, settings: RestreamSettings, device: StatusProvider) -> None:
        self._settings, self._device = settings, device
        self._streams: dict[str, _Stream] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run_update_loop, name="restream", daemon=True)

    def __enter__(self) -> Self:
        self._device.checks["restream"] = self._describe_problem
        self._device.extensions.append(self._get_status_fields)
        self._update_streams(self._settings.cameras or self._device.cameras)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()
        streams, deadline_s = self._streams.values(), time.monotonic() + _JOIN_TIMEOUT_S
        self._update_streams(())
        for stream in streams:
            stream.thread.join(max(deadline_s - time.monotonic(), 0))

    def _run_update_loop(self) -> None:
        while not self._stop.wait(_POLL_INTERVAL_S):
            self._update_streams(self._settings.cameras or self._device.cameras)

    def _update_streams(self, selected_ids: Container[str]) -> None:
        streams = {
            name: self._streams.get(name) or _Stream(name, self._settings, self._device)
            for name in self._device.cameras
            if name in selected_ids
        }
        for name in self._streams.keys() - streams.keys():
            self._streams[name].stop.set()
        self._streams = streams

    def _get_status_fields(self) -> Json:
        return {
            "restream": {
                name: {"encoder": stream.encoder_name, "problem": stream.problem}
                for name, stream in self._streams.items()
            }
        }

    def _describe_problem(self) -> str | None:
        messages = [f"{name}: {s.problem}" for name, s in self._streams.items() if s.problem]
        messages += [
            f"restream.cameras lists {name}, which is no camera; correct or remove that entry"
            for name in self._settings.cameras
            if name not in self._device.cameras
        ]
        if len(messages) > 1:
            return f"{messages[0]} (and {len(messages) - 1} more)"
        return next(iter(messages), None)


class _Stream:
    """One camera's thread, which starts at once and reconnects until `stop` is set."""

    def __init__(self, camera_id: str, settings: RestreamSettings, device: StatusProvider) -> None:
        self.encoder_name: str | None = None
        """None unless frames are being sent."""
        self.problem: str | None = None
        self.stop = threading.Event()
        self._camera_id, self._settings, self._device = camera_id, settings, device
        self._server = settings.build_server()
        self.thread = threading.Thread(target=self._run_retry_loop, name="restream", daemon=True)
        self.thread.start()

    def _run_retry_loop(self) -> None:
        retry_s = 0.0
        while not self.stop.wait(retry_s):
            try:
                self._publish_frames()
            except (WorkerProcessError, UserError) as error:
                self._report_problem(str(error))
            except Exception:
                _log.exception("restream of %s: unexpected error", self._camera_id)
                self._report_problem("unexpected error; see the log")
            retry_s = _MIN_RETRY_S if self.encoder_name else 2 * retry_s or _MIN_RETRY_S
            retry_s, self.encoder_name = min(retry_s, _MAX_RETRY_S), None

    def _report_problem(self, cause: str) -> None:
        problem = f"not publishing to {self._server.address} ({cause})"
        if problem != self.problem and not self.stop.is_set():
            _log.warning("restream of %s: %s", self._camera_id, problem)
            self.problem = problem

    def _publish_frames(self) -> None:
        settings, camera_id = self._settings, self._camera_id
        request = settings.model_dump(include={"width", "height", "fps", "bitrate_kbps"}) | {
            "url": f"{self._server.build_url()}/{self._device.name}/{camera_id}",
            "hardware": settings.hardware,
            "gstreamer_command": WORKER_COMMAND,
            "gstreamer_elements": get_encoder_elements(settings.bitrate_kbps, settings.fps),
        }
        notice = self._convert_image(draw_notice(f"{camera_id}: NO DATA, edge-agent has stopped"))
        command = [sys.executable, "-m", "edge_agent.outputs.restream.worker"]
        with closing(WorkerProcess(command, self.stop, stderr=subprocess.DEVNULL)) as worker:
            worker.send(request, _STARTUP_TIMEOUT_S, notice)
            encoder_name = worker.receive(_STARTUP_TIMEOUT_S)[0]["encoder"]
            drawn_key, pixels = None, notice
            while not self.stop.wait(-time.monotonic() % (1 / settings.fps)):
                # A rotation replaces the camera's pipeline.
                if not (camera := self._device.cameras.get(camera_id)):
                    return
                state = camera.state
                if drawn_key != (drawn_key := (state, int(time.time()))):
                    side_px = max(settings.width, settings.height)
                    if state.result:
                        frame_wh = state.result.prediction.frame_wh
                        side_px = round(max(frame_wh) * self._compute_scale(*frame_wh))
                    image = draw_view(state, settings.view, side_px, camera_id=camera_id)
                    pixels = self._convert_image(image)
                worker.send({}, _FRAME_TIMEOUT_S, pixels)
                worker.receive(_FRAME_TIMEOUT_S)
                if self.problem:
                    _log.info("restream of %s: publishing again", camera_id)
                self.encoder_name, self.problem = encoder_name, None

    def _compute_scale(self, width: int, height: int) -> float:
        return min(self._settings.width / width, self._settings.height / height)

    def _convert_image(self, image: Image) -> bytes:
        """Return a BGR `image` as I420 of the stream's size, with black bars where needed."""
        scale = self._compute_scale(image.shape[1], image.shape[0])
        height, width = (max(round(side * scale), 1) for side in image.shape[:2])
        canvas = np.zeros((self._settings.height, self._settings.width, 3), np.uint8)
        top, left = (self._settings.height - height) // 2, (self._settings.width - width) // 2
        canvas[top : top + height, left : left + width] = cv2.resize(image, (width, height))
        return cv2.cvtColor(canvas, cv2.COLOR_BGR2YUV_I420).tobytes()
