"""CSI cameras and hardware decoding, through the system's GStreamer.

The OpenCV and PyAV wheels reach neither. The pipeline runs in a child process, so a driver that
hangs or leaks costs one reconnection.
"""

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qsl

import cv2
import numpy as np
from pydantic import Field, field_validator

from edge_agent.capture.frame import Frame
from edge_agent.capture.geometry import (
    DEFAULT_GEOMETRY,
    GeometrySettings,
    StoredFormat,
    normalize_image,
)
from edge_agent.common.arrays import Image
from edge_agent.common.ipc import WorkerProcess, WorkerProcessError
from edge_agent.common.schema import StrictModel, parse_settings
from edge_agent.errors import UserError

SCHEMES = ("csi://", "gst://")
"""Sources that only GStreamer can read."""
WORKER_COMMAND = [sys.executable, "-I", "-S", str(Path(__file__).with_name("gstreamer_worker.py"))]
_PLUGINS = Path("/usr/lib/aarch64-linux-gnu/gstreamer-1.0")
HARDWARE_ELEMENTS = "nvv4l2decoder ! nvvidconv"
_STARTUP_TIMEOUT_S = 30.0
"""The first start scans the plugins, which takes many seconds on an SD card."""
_DECODER_TIMEOUT_S = 5.0
_MAX_PENDING_PACKETS = 1024
_FLIP_METHODS = {0: 0, 90: 3, 180: 2, 270: 1}
"""Degrees clockwise, and nvvidconv's number for each."""


class _CsiOptions(StrictModel):
    sensor: int = Field(ge=0, le=255)
    width: int = Field(1280, ge=16, le=8192)
    height: int = Field(720, ge=16, le=8192)
    fps: int = Field(30, ge=1, le=240)
    rotate: Literal[0, 90, 180, 270] = 0

    @field_validator("rotate", mode="before")
    @classmethod
    def _parse_degrees(cls, value: str) -> int | str:
        return int(value) if value.isdecimal() else value


@dataclass(frozen=True)
class Pipeline:
    """Elements, in gst-launch's syntax, whose last one can give BGRx frames."""

    description: str = field(repr=False)
    remedy: str


def has_hardware_decoder() -> bool:
    """Whether NVIDIA's decoder and converter for Jetson are installed."""
    return all((_PLUGINS / f"libgst{name}.so").exists() for name in ("nvvideo4linux2", "nvvidconv"))


def get_encoder_elements(bitrate_kbps: int, keyframe_interval: int) -> str | None:
    """Return a Jetson's elements from I420 to H.264, or None if their plugins are not installed.

    `keyframe_interval` is in frames. The elements fail on a board without an encoder.
    """
    if not has_hardware_decoder():
        return None
    return (
        "nvvidconv ! video/x-raw(memory:NVMM),format=NV12 ! nvv4l2h264enc insert-sps-pps=true "
        f"bitrate={1000 * bitrate_kbps} iframeinterval={keyframe_interval} "
        f"idrinterval={keyframe_interval} ! h264parse"
    )


def build_pipeline(source: str) -> Pipeline:
    """Return the pipeline for a `csi://` or `gst://` source. Raises `UserError`."""
    scheme, _, rest = source.partition("://")
    if scheme.lower() == "csi":
        return _build_csi_pipeline(rest)
    if not rest.strip() or re.search(r"!\s*\w*sink\b[^!]*$", rest):
        raise UserError("write a gst:// source without a sink, such as gst://videotestsrc")
    return Pipeline(f"{rest} ! videoconvert", "try the pipeline with gst-launch-1.0")


def _build_csi_pipeline(address: str) -> Pipeline:
    sensor, _, query = address.partition("?")
    values = {"sensor": sensor.rstrip("/") or "0", **dict(parse_qsl(query, keep_blank_values=True))}
    csi = parse_settings(_CsiOptions, values, f"csi://{address}")
    # nvvidconv keeps the width and the height through a quarter turn unless told otherwise.
    width, height = (csi.height, csi.width) if csi.rotate % 180 else (csi.width, csi.height)
    return Pipeline(
        f"nvarguscamerasrc sensor-id={csi.sensor} ! video/x-raw(memory:NVMM),format=NV12,"
        f"width={csi.width},height={csi.height},framerate={csi.fps}/1 ! "
        f"nvvidconv flip-method={_FLIP_METHODS[csi.rotate]} ! "
        f"video/x-raw,format=BGRx,width={width},height={height}",
        "a CSI camera needs a Jetson, a seated ribbon cable and a running nvargus-daemon",
    )


def read_pipeline(
    pipeline: Pipeline,
    stop: threading.Event,
    timeout_s: float = 10,
    geometry: GeometrySettings = DEFAULT_GEOMETRY,
) -> Generator[Frame]:
    """Yield frames, which the caller owns, until `stop` is set.

    Raises `UserError`, without credentials, when the pipeline fails, ends or gives no frame for
    `timeout_s`. Closing the generator releases the camera.
    """
    child = _start_worker(stop)
    try:
        child.send({"description": pipeline.description, "on_demand": False}, timeout_s)
        # The first start also scans the plugins, which takes many seconds on an SD card.
        wait_s = 3 * timeout_s
        while True:
            image, stored_aspect = _convert_frame(*child.receive(wait_s), geometry)
            yield Frame(image, time.monotonic(), stored_aspect=stored_aspect)
            wait_s = timeout_s
    except WorkerProcessError as error:
        if not stop.is_set():
            cause = re.sub(r"://\S*@", "://", str(error)).rstrip(".")
            raise UserError(f"GStreamer: {cause}; {pipeline.remedy}") from None
    finally:
        child.close()


class HardwareDecoder:
    """A Jetson's video decoder. It decodes every packet, and copies out only requested frames.

    One thread may add packets while another requests frames. No method raises: after a failure,
    `error_message` is set and no more frames are returned.
    """

    def __init__(
        self,
        codec_name: str,
        extradata: bytes,
        stop: threading.Event,
        geometry: GeometrySettings,
        pixel_aspect: float | None,
    ) -> None:
        self._geometry, self._pixel_aspect = geometry, pixel_aspect
        self.error_message: str | None = None
        self._extradata = extradata
        self._send_lock, self._request_lock = threading.Lock(), threading.Lock()
        self._packet_times: dict[int, tuple[float, float]] = {}
        """Each pending packet's `time_s` and `arrived_s`, by its timestamp in milliseconds."""
        self._time_offset_s: float | None = None
        self._max_timestamp_ms = 0
        self._has_decoded = False
        self._starved_since_s: float | None = None
        self._child = _start_worker(stop)
        codec = {"h264": "h264", "hevc": "h265"}[codec_name]
        description = (
            f"appsrc name=packets format=time is-live=true caps=video/x-{codec},"
            f"stream-format=byte-stream,alignment=au ! {codec}parse ! {HARDWARE_ELEMENTS}"
        )
        self._send_message({"description": description, "on_demand": True})

    def add_packet(self, data: bytes, time_s: float, arrived_s: float, *, restart: bool) -> None:
        """Decode an Annex B packet. With `restart`, frames of earlier packets are discarded."""
        if restart:
            self._packet_times, self._starved_since_s = {}, None
            data = self._extradata + data
        # The pipeline's timestamps must not jump when the camera's do.
        offset_s = self._time_offset_s
        if offset_s is None or abs(time_s + offset_s - self._max_timestamp_ms / 1000) > 2:
            self._time_offset_s = offset_s = self._max_timestamp_ms / 1000 + 1 - time_s
        timestamp_ms = max(round(1000 * (time_s + offset_s)), 0)
        self._max_timestamp_ms = max(self._max_timestamp_ms, timestamp_ms)
        self._packet_times[timestamp_ms] = time_s, arrived_s
        if len(self._packet_times) > _MAX_PENDING_PACKETS:
            del self._packet_times[next(iter(self._packet_times))]
        self._send_message({"timestamp_ms": timestamp_ms}, data)

    def decode_newest(self) -> Frame | None:
        """Return the newest decoded frame, or None if there is no new one."""
        with self._request_lock:
            self._send_message({"request_frame": True})
            if self.error_message:
                return None
            try:
                header, pixels = self._child.receive(self._timeout_s)
            except WorkerProcessError as error:
                self.error_message = str(error).rstrip(".")
                return None
        if pixels and (times := self._packet_times.get(header["timestamp_ms"])):
            self._has_decoded, self._starved_since_s = True, None
            header["pixel_aspect"] = self._pixel_aspect or header["pixel_aspect"]
            image, stored_aspect = _convert_frame(header, pixels, self._geometry)
            return Frame(image, *times, stored_aspect=stored_aspect)
        self._starved_since_s = self._starved_since_s or time.monotonic()
        if time.monotonic() - self._starved_since_s > _DECODER_TIMEOUT_S:
            self.error_message = f"no frame within {_DECODER_TIMEOUT_S:g} s"
        return None

    def close(self) -> None:
        self.error_message = self.error_message or "closed"
        with self._request_lock:
            self._child.close()

    @property
    def _timeout_s(self) -> float:
        return _DECODER_TIMEOUT_S if self._has_decoded else _STARTUP_TIMEOUT_S

    def _send_message(self, message: dict[str, Any], payload: bytes = b"") -> None:
        with self._send_lock:
            try:
                if not self.error_message:
                    self._child.send(message, self._timeout_s, payload)
            except WorkerProcessError as error:
                self.error_message = str(error).rstrip(".")


def _start_worker(stop: threading.Event) -> WorkerProcess:
    # GStreamer's own messages repeat on every reconnection and may quote a password.
    stderr = None if "GST_DEBUG" in os.environ else subprocess.DEVNULL
    return WorkerProcess(WORKER_COMMAND, stop, stderr=stderr)


def _convert_frame(
    header: dict[str, Any], pixels: bytearray, geometry: GeometrySettings
) -> tuple[Image, float]:
    rows = np.frombuffer(pixels, np.uint8).reshape(header["height"], -1, 4)
    image = np.asarray(cv2.cvtColor(rows[:, : header["width"]], cv2.COLOR_BGRA2BGR), np.uint8)
    stored = StoredFormat(header["pixel_aspect"], is_interlaced=header["is_interlaced"])
    return normalize_image(image, geometry, stored)
