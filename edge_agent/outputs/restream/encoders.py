"""H.264 encoders for I420 frames. Each returns Annex B access units, without reordering."""

import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any, Protocol, cast

import av
import numpy as np

from edge_agent.common.ipc import WorkerProcess, WorkerProcessError

MILLISECOND = Fraction(1, 1000)
AccessUnit = tuple[int, bytes]
"""A timestamp in milliseconds, and one encoded frame."""
_FFMPEG_OPTIONS: dict[str, dict[str, str]] = {
    "h264_nvenc": {"preset": "p1", "tune": "ull", "zerolatency": "1", "delay": "0"},
    "h264_v4l2m2m": {},
    "libx264": {"preset": "ultrafast", "tune": "zerolatency"},
}
_BT601_MATRIX = 6
_GSTREAMER_SINK = "caps=video/x-h264,stream-format=byte-stream,alignment=au"
_GSTREAMER_TIMEOUT_S = 30.0
_MAX_PENDING_FRAMES = 30
_START_S = time.monotonic()


class Encoder(Protocol):
    def encode_frame(self, pixels: bytes, time_ms: int) -> list[AccessUnit]:
        """Add a frame, and return the units that are ready."""

    def close(self) -> None: ...


class _FfmpegEncoder:
    def __init__(self, name: str, request: dict[str, Any]) -> None:
        self._context = context = cast("av.VideoCodecContext", av.CodecContext.create(name, "w"))
        bit_rate = 1000 * request["bitrate_kbps"]
        context.width, context.height = request["width"], request["height"]
        context.pix_fmt, context.colorspace = "yuv420p", _BT601_MATRIX
        context.time_base, context.framerate = MILLISECOND, Fraction(request["fps"])
        context.gop_size, context.max_b_frames = request["fps"], 0
        context.bit_rate, context.thread_count = bit_rate, 1
        rate_options = dict.fromkeys(("maxrate", "bufsize"), str(bit_rate))
        context.options = {**_FFMPEG_OPTIONS[name], **rate_options}

    def encode_frame(self, pixels: bytes, time_ms: int) -> list[AccessUnit]:
        rows = np.frombuffer(pixels, np.uint8).reshape(-1, self._context.width)
        frame = av.VideoFrame.from_ndarray(rows, format="yuv420p")
        frame.pts, frame.time_base = time_ms, MILLISECOND
        return [(packet.pts or 0, bytes(packet)) for packet in self._context.encode(frame)]

    def close(self) -> None:
        del self._context


class _GstreamerEncoder:
    """A Jetson's encoder, which FFmpeg's V4L2 code cannot drive."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._pending_count = 0
        self._child = WorkerProcess(
            request["gstreamer_command"], threading.Event(), stderr=subprocess.DEVNULL
        )
        description = (
            "appsrc name=packets format=time is-live=true caps=video/x-raw,format=I420,"
            "colorimetry=bt601,width={width},height={height},framerate={fps}/1 ! "
            "{gstreamer_elements}"
        ).format_map(request)
        message = {"description": description, "on_demand": True, "sink": _GSTREAMER_SINK}
        self._child.send(message, _GSTREAMER_TIMEOUT_S)

    def encode_frame(self, pixels: bytes, time_ms: int) -> list[AccessUnit]:
        self._child.send({"timestamp_ms": time_ms}, _GSTREAMER_TIMEOUT_S, pixels)
        self._pending_count += 1
        units: list[AccessUnit] = []
        while len(units) < self._pending_count:
            self._child.send({"request_frame": True}, _GSTREAMER_TIMEOUT_S)
            header, data = self._child.receive(_GSTREAMER_TIMEOUT_S)
            if not data:
                break
            units.append((header["timestamp_ms"], bytes(data)))
        self._pending_count -= len(units)
        if self._pending_count > _MAX_PENDING_FRAMES:
            raise WorkerProcessError("the hardware encoder has stalled; set hardware = false")
        return units

    def close(self) -> None:
        self._child.close()


def open_encoder(request: dict[str, Any], pixels: bytes) -> tuple[str, Encoder, bytes]:
    """Return the name of the first encoder that works, the encoder, and a keyframe from it.

    `pixels` is a frame to try it with. Later timestamps must be from `get_time_ms`. A driver can
    be installed without its hardware, as on an Orin Nano, so only an encoded frame is evidence.
    """
    for name in _list_encoder_names(request):
        encoder: Encoder | None = None
        with suppress(av.FFmpegError, ValueError, WorkerProcessError):
            is_ffmpeg = name in _FFMPEG_OPTIONS
            encoder = _FfmpegEncoder(name, request) if is_ffmpeg else _GstreamerEncoder(request)
            for _ in range(_MAX_PENDING_FRAMES):
                if units := encoder.encode_frame(pixels, get_time_ms()):
                    return name, encoder, units[0][1]
                time.sleep(0.1)
        if encoder:
            encoder.close()
    raise WorkerProcessError("no H.264 encoder works; install PyAV from PyPI")


def get_time_ms() -> int:
    """Return the milliseconds since this module was imported."""
    return round(1000 * (time.monotonic() - _START_S))


def _list_encoder_names(request: dict[str, Any]) -> Iterator[str]:
    if request["hardware"]:
        if request["gstreamer_elements"]:
            yield "nvv4l2h264enc"
        yield from ("h264_nvenc", "h264_v4l2m2m")
    yield "libx264"
