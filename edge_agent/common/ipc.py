"""A child process that exchanges the messages of `framing`."""

import contextlib
import fcntl
import os
import select
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from edge_agent.common.framing import encode_header, read_message

_PIPE_BYTES = 1 << 20
_STOP_POLL_S = 0.1
_EXIT_GRACE_S = 0.7


class WorkerProcessError(Exception):
    """The child failed, died or hung. The message says which."""


class WorkerProcess:
    """Every wait has a deadline, and ends early once `stop` is set.

    The child must exit when its standard input closes, so that it never outlives its parent.
    """

    def __init__(
        self,
        command: Sequence[str],
        stop: threading.Event,
        *,
        pass_fds: Sequence[int] = (),
        stderr: int | None = None,
    ) -> None:
        pipe = subprocess.PIPE
        try:
            # Its own session keeps Ctrl-C from it, so that the parent decides how it ends.
            self._process = subprocess.Popen(
                command, 0, None, pipe, pipe, stderr, pass_fds=pass_fds, start_new_session=True
            )
        except OSError as error:
            raise WorkerProcessError(f"cannot start {command[0]}: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        self._stop = stop
        self.pid = self._process.pid
        os.set_blocking(self._stdin.fileno(), False)
        with contextlib.suppress(OSError, AttributeError):
            fcntl.fcntl(self._stdout, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def send(self, message: dict[str, Any], timeout_s: float, payload: bytes = b"") -> None:
        """Write `message` and `payload` to the worker within `timeout_s`."""
        data = memoryview(encode_header(message, len(payload)) + payload)
        self._transfer_bytes(self._stdin.fileno(), select.POLLOUT, os.writev, data, timeout_s)

    def receive(self, timeout_s: float) -> tuple[dict[str, Any], bytearray]:
        """Return the next message and its payload. A message with an `error` is raised."""
        try:
            received = read_message(lambda count: self._read_bytes(count, timeout_s), _PIPE_BYTES)
        except ValueError:
            raise WorkerProcessError("the process wrote something other than a message") from None
        assert received  # `_read_bytes` raises at the end of the pipe.
        message, payload = received
        if "error" in message:
            raise WorkerProcessError(" ".join(message["error"].split()))
        return message, payload

    def _read_bytes(self, count: int, timeout_s: float) -> bytearray:
        data = bytearray(count)
        self._transfer_bytes(
            self._stdout.fileno(), select.POLLIN, os.readv, memoryview(data), timeout_s
        )
        return data

    def _transfer_bytes(
        self,
        descriptor: int,
        event: int,
        move: Callable[[int, list[memoryview]], int],
        remaining: memoryview,
        timeout_s: float,
    ) -> None:
        deadline = time.monotonic() + timeout_s
        poller = select.poll()
        poller.register(descriptor, event)
        while remaining:
            if self._stop.is_set():
                raise WorkerProcessError("stopped")
            if poller.poll(_STOP_POLL_S * 1000):
                try:
                    moved = move(descriptor, [remaining])
                except BrokenPipeError:
                    moved = 0
                if not moved:
                    self.close()
                    raise WorkerProcessError(
                        f"the process ended with status {self._process.returncode}"
                    )
                remaining = remaining[moved:]
            elif time.monotonic() > deadline:
                raise WorkerProcessError(f"no answer within {timeout_s:g} s")

    def close(self) -> None:
        self._stdin.close()
        self._stdout.close()
        try:
            self._process.wait(_EXIT_GRACE_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            # A process stuck inside a driver cannot be reaped, and must not hold its parent.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_GRACE_S)
