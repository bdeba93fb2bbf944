"""Run one pipeline on the system's GStreamer, and write its frames to standard output.

`gst-launch-1.0` would show a camera's password in `ps`, so this script drives the library itself
and reads the pipeline from standard input. It needs only the standard library.

With `on_demand`, later messages carry packets for the element named `packets`, or request a frame.
An encoder's pipeline sets `sink` to other appsink properties, and then receives encoded frames.
"""

import ctypes
import os
import queue
import runpy
import threading
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, BinaryIO

_framing = runpy.run_path(str(Path(__file__).resolve().parents[1] / "common/framing.py"))
_read_message, _write_message = _framing["read_message"], _framing["write_message"]

_STATE_NULL, _STATE_PLAYING = 1, 4
_MESSAGE_ERROR = 2
_PARSE_FATAL_ERRORS = 1
_REQUEST_WAIT_NS = 20_000_000
_POLL_NS = 100_000_000
_SINK = "appsink name=edge_agent_sink sync=0"
_NEWEST_FRAME = "caps=video/x-raw,format=BGRx max-buffers=1 drop=1"

# Each function's result, then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "gst_init": (None, c_void_p, c_void_p),
    "gst_parse_launch_full": (c_void_p, c_char_p, c_void_p, c_int, c_void_p),
    "gst_bin_get_by_name": (c_void_p, c_void_p, c_char_p),
    "gst_element_get_bus": (c_void_p, c_void_p),
    "gst_element_set_state": (c_int, c_void_p, c_int),
    "gst_buffer_new_allocate": (c_void_p, c_void_p, c_size_t, c_void_p),
    "gst_buffer_fill": (c_size_t, c_void_p, c_size_t, c_char_p, c_size_t),
    "gst_app_src_push_buffer": (c_int, c_void_p, c_void_p),
    "gst_bus_pop_filtered": (c_void_p, c_void_p, c_int),
    "gst_message_parse_error": (None, c_void_p, c_void_p, c_void_p),
    "gst_app_sink_try_pull_sample": (c_void_p, c_void_p, c_uint64),
    "gst_app_sink_is_eos": (c_int, c_void_p),
    "gst_sample_get_caps": (c_void_p, c_void_p),
    "gst_sample_get_buffer": (c_void_p, c_void_p),
    "gst_caps_get_structure": (c_void_p, c_void_p, c_uint32),
    "gst_structure_get_int": (c_int, c_void_p, c_char_p, c_void_p),
    "gst_structure_get_fraction": (c_int, c_void_p, c_char_p, c_void_p, c_void_p),
    "gst_structure_get_string": (c_char_p, c_void_p, c_char_p),
    "gst_buffer_get_size": (c_size_t, c_void_p),
    "gst_buffer_extract": (c_size_t, c_void_p, c_size_t, c_void_p, c_size_t),
    "gst_mini_object_unref": (None, c_void_p),
}


class _GError(ctypes.Structure):
    _fields_ = (("domain", c_uint32), ("code", c_int), ("message", c_char_p))


class _GstBuffer(ctypes.Structure):
    """The start of a GstBuffer. Its timestamp has no accessor function."""

    _fields_ = (
        ("type", c_size_t),
        ("refcount", c_int),
        ("lockstate", c_int),
        ("flags", c_uint32),
        ("functions", c_void_p * 3),
        ("private_count", c_uint32),
        ("private_pointer", c_void_p),
        ("pool", c_void_p),
        ("pts", c_uint64),
    )


class _PipelineError(Exception):
    pass


def _load_gstreamer() -> Any:
    try:
        gst = ctypes.CDLL("libgstapp-1.0.so.0")
    except OSError:
        raise _PipelineError("not installed; install gstreamer1.0-plugins-base") from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(gst, name)
        function.restype, function.argtypes = result, arguments
    gst.gst_init(None, None)
    return gst


class _Pipeline:
    def __init__(self, description: str, sink_properties: str) -> None:
        self._gst = gst = _load_gstreamer()
        error = POINTER(_GError)()
        self._pipeline = gst.gst_parse_launch_full(
            f"{description} ! {_SINK} {sink_properties}".encode(),
            None,
            _PARSE_FATAL_ERRORS,
            byref(error),
        )
        if error:
            raise _PipelineError(error.contents.message.decode(errors="replace"))
        self._sink = gst.gst_bin_get_by_name(self._pipeline, b"edge_agent_sink")
        self._packet_source = gst.gst_bin_get_by_name(self._pipeline, b"packets")
        self._bus = gst.gst_element_get_bus(self._pipeline)
        self._pixels = ctypes.create_string_buffer(0)
        self.has_started = False

    def set_state(self, state: int) -> None:
        self._gst.gst_element_set_state(self._pipeline, state)

    def push_packet(self, data: bytes, timestamp_ms: int) -> None:
        buffer = self._gst.gst_buffer_new_allocate(None, len(data), None)
        self._gst.gst_buffer_fill(buffer, 0, data, len(data))
        _GstBuffer.from_address(buffer).pts = timestamp_ms * 1_000_000
        self._gst.gst_app_src_push_buffer(self._packet_source, buffer)

    def send_frame(self, output: BinaryIO, timeout_ns: int) -> bool:
        """Write the newest frame to `output`. Return False if none came within `timeout_ns`."""
        gst = self._gst
        sample = gst.gst_app_sink_try_pull_sample(self._sink, timeout_ns)
        if message := gst.gst_bus_pop_filtered(self._bus, _MESSAGE_ERROR):
            error = POINTER(_GError)()
            gst.gst_message_parse_error(message, byref(error), None)
            raise _PipelineError(error.contents.message.decode(errors="replace"))
        if not sample:
            # A sink that has not started also reports the end of the stream.
            if self.has_started and gst.gst_app_sink_is_eos(self._sink):
                raise _PipelineError("the stream ended")
            return False
        self.has_started = True
        caps = gst.gst_caps_get_structure(gst.gst_sample_get_caps(sample), 0)
        width, height = c_int(), c_int()
        gst.gst_structure_get_int(caps, b"width", byref(width))
        gst.gst_structure_get_int(caps, b"height", byref(height))
        numerator, denominator = c_int(1), c_int(1)
        gst.gst_structure_get_fraction(
            caps, b"pixel-aspect-ratio", byref(numerator), byref(denominator)
        )
        interlace_mode = gst.gst_structure_get_string(caps, b"interlace-mode")
        buffer = gst.gst_sample_get_buffer(sample)
        if len(self._pixels) != (size := gst.gst_buffer_get_size(buffer)):
            self._pixels = ctypes.create_string_buffer(size)
        gst.gst_buffer_extract(buffer, 0, self._pixels, size)
        timestamp_ms = round(_GstBuffer.from_address(buffer).pts / 1_000_000)
        gst.gst_mini_object_unref(sample)
        header = {
            "width": width.value,
            "height": height.value,
            "timestamp_ms": timestamp_ms,
            "pixel_aspect": numerator.value / denominator.value,
            "is_interlaced": interlace_mode in (b"interleaved", b"mixed"),
        }
        _write_message(output, header, self._pixels)
        return True


def _run_pipeline(request: dict[str, Any], commands: BinaryIO, output: BinaryIO) -> None:
    pipeline = _Pipeline(request["description"], request.get("sink", _NEWEST_FRAME))
    stop = threading.Event()
    frame_requests: queue.Queue[bool] = queue.Queue()

    def read_commands() -> None:
        while command := _read_message(commands.read):
            message, payload = command
            if "request_frame" in message:
                frame_requests.put(True)
            else:
                pipeline.push_packet(payload, message["timestamp_ms"])
        stop.set()
        frame_requests.put(False)

    try:
        pipeline.set_state(_STATE_PLAYING)
        threading.Thread(target=read_commands, daemon=True).start()
        while request["on_demand"] and frame_requests.get():
            if not pipeline.send_frame(output, _REQUEST_WAIT_NS):
                _write_message(output, {})
        while not stop.is_set():
            if not pipeline.send_frame(output, _POLL_NS) and not pipeline.has_started:
                stop.wait(0.01)
    finally:
        # A CSI camera that is not released stays busy until nvargus-daemon restarts.
        pipeline.set_state(_STATE_NULL)


def main() -> None:
    # NVIDIA's elements print to standard output, which would corrupt the frames.
    output = _framing["open_reply_stream"]()
    # Not sys.stdin, whose lock the interpreter needs at exit while a thread is still reading.
    commands = os.fdopen(os.dup(0), "rb")
    if not (first_command := _read_message(commands.read)):
        return
    try:
        _run_pipeline(first_command[0], commands, output)
    except _PipelineError as error:
        _write_message(output, {"error": str(error)})
        # Exiting now would fail the parent's next write before it has read this cause.
        while first_command[0]["on_demand"] and commands.read(1 << 16):
            pass


if __name__ == "__main__":
    main()
