"""Encode the I420 frames from standard input, and publish them over RTSP.

The first message holds the settings and a notice frame. The notice is sent whenever the daemon
hangs, stops or is killed, because a wall keeps showing the last frame that it received.
"""

import io
import os
import queue
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, BinaryIO

import av

from edge_agent.common.framing import open_reply_stream, read_message, write_message
from edge_agent.common.ipc import WorkerProcessError
from edge_agent.outputs.restream.encoders import MILLISECOND, get_time_ms, open_encoder

_NICENESS = 5
_SILENCE_TIMEOUT_S = 3.0
_NOTICE_INTERVAL_S = 0.05
_FINAL_NOTICE_COUNT = 6
"""A decoder may hold a few frames back. They fit the time that `WorkerProcess.close` allows."""
_HANG_TIMEOUT_S = 90
_LOGIN_ERRORS = (av.error.HTTPUnauthorizedError, av.error.HTTPForbiddenError)


def _read_frames(commands: BinaryIO, notice: bytes, fps: int) -> Iterator[bytes]:
    """Yield each frame of `commands`, and the object `notice` while there is none."""
    frames: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def read_commands() -> None:
        while command := read_message(commands.read):
            frames.put(command[1])
        frames.put(None)

    threading.Thread(target=read_commands, daemon=True).start()
    timeout_s = _SILENCE_TIMEOUT_S
    while True:
        try:
            pixels = frames.get(timeout=timeout_s)
            timeout_s = _SILENCE_TIMEOUT_S
        except queue.Empty:
            pixels, timeout_s = notice, 1 / fps
        if pixels is None:
            break
        yield pixels
    for _ in range(_FINAL_NOTICE_COUNT):
        yield notice
        time.sleep(_NOTICE_INTERVAL_S)


def _publish_frames(
    request: dict[str, Any], notice: bytes, commands: BinaryIO, replies: BinaryIO
) -> None:
    name, encoder, keyframe = open_encoder(request, notice)
    write_message(replies, {"encoder": name})
    with (
        closing(encoder),
        av.open(io.BytesIO(keyframe), "r", "h264") as template,
        av.open(request["url"], "w", "rtsp", options={"rtsp_transport": "tcp"}) as container,
    ):
        stream = container.add_stream_from_template(template.streams.video[0])
        time_ms = 0
        for pixels in _read_frames(commands, notice, request["fps"]):
            # SIGALRM ends this process if the server blocks it and no daemon is left to do so.
            signal.alarm(_HANG_TIMEOUT_S)
            time_ms = max(get_time_ms(), time_ms + 1)
            for unit_time_ms, data in encoder.encode_frame(pixels, time_ms):
                packet = av.Packet(data)
                packet.stream, packet.time_base = stream, MILLISECOND
                packet.pts = packet.dts = unit_time_ms
                container.mux(packet)
            if pixels is not notice:
                with suppress(BrokenPipeError):
                    write_message(replies, {})


def main() -> None:
    os.nice(_NICENESS)
    # Not sys.stdin, whose lock the interpreter needs at exit while a thread is still reading.
    replies, commands = open_reply_stream(), os.fdopen(os.dup(0), "rb")
    if not (command := read_message(commands.read)):
        return
    try:
        _publish_frames(*command, commands, replies)
        return
    except _LOGIN_ERRORS:
        message = "the server refuses the login; check username, password and its permissions"
    except av.FFmpegError as error:
        # Not `str(error)`, which quotes the URL.
        message = f"{error.strerror}; check the server and url"
    except WorkerProcessError as error:
        message = str(error)
    write_message(replies, {"error": message})
    # Exiting now would fail the parent's next write before it has read this cause.
    signal.alarm(_HANG_TIMEOUT_S)
    while commands.read(1 << 16):
        pass


if __name__ == "__main__":
    main()
