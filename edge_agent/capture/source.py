"""Keep a camera connected, and decode the frames that will be counted."""

import math
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace

from edge_agent.capture import gstreamer
from edge_agent.capture.frame import EncodedFrame, Fault, Frame
from edge_agent.capture.network import read_network
from edge_agent.capture.pacing import SilenceLimit
from edge_agent.capture.recording import read_recording
from edge_agent.capture.settings import SourceSettings
from edge_agent.capture.usb import read_usb
from edge_agent.common.arrays import Image
from edge_agent.errors import UserError

RETRY_S = 0.5
_LOGIN_RETRY_S = 15.0
"""Cameras lock an account after frequent failed logins."""
_MAX_STEP_S = 5.0
"""A longer gap between a recording's timestamps is shortened to this."""
_FIRST_FRAME_TIMEOUT_S = 15.0
"""Allows for a long keyframe interval."""
_MAX_KEYFRAME_WAIT_S = 2.0
_KEYFRAME_WINDOW_S = 0.25
_MAX_OVERLOAD_WAIT_S = 8.0
"""A camera that has waited this long decodes any frame, before the watchdog expires its count."""


def read_source(
    settings: SourceSettings, stop: threading.Event
) -> Generator[Frame | EncodedFrame | Fault]:
    """Yield the frames and faults of one connection, or of one pass over a recording."""
    settings.check()
    match settings.kind:
        case "recording":
            yield from read_recording(settings)
        case "usb":
            yield from read_usb(settings)
        case "network":
            yield from read_network(settings, stop)
        case "gstreamer":
            pipeline = gstreamer.build_pipeline(settings.source)
            yield from gstreamer.read_pipeline(pipeline, stop, settings.timeout_s, settings)


def read_first_image(settings: SourceSettings) -> Image:
    """Open a source once and return one image. Raises `UserError` with the fault's message."""
    error_message = f"{settings.address} gave no picture; check the camera"
    deadline_s = time.monotonic() + _FIRST_FRAME_TIMEOUT_S
    with closing(read_source(settings, threading.Event())) as items:
        for item in items:
            result = item.decode() if isinstance(item, EncodedFrame) else item
            if isinstance(result, Frame):
                return result.image
            error_message = result.message if result else error_message
            if time.monotonic() > deadline_s:
                break
    raise UserError(error_message)


class DecodeSchedule:
    """Decides when a camera's next frame is due: within `max_fps`, and preferably at a keyframe.

    A keyframe decodes alone. Any other frame needs every reference frame since the last keyframe.
    """

    def __init__(self, max_fps: float | None) -> None:
        self._interval_s = 1 / max_fps if max_fps else 0.0
        self._due_s = -math.inf
        self.last_taken_s = -math.inf

    def is_due(self, now_s: float, encoded: EncodedFrame | None = None) -> bool:
        """Return whether to decode at `now_s`. `encoded` is the newest undecoded frame."""
        if encoded and self._is_waiting_for_keyframe(now_s, encoded):
            return False
        if encoded and self._is_new_keyframe(encoded.last_keyframe_s):
            return True
        if now_s < self._due_s:
            return False
        max_wait_s = min((now_s - self.last_taken_s) / 2, _MAX_KEYFRAME_WAIT_S)
        # A keyframe that is slightly late is still worth the wait.
        return not (encoded and -max_wait_s / 4 < encoded.next_keyframe_s - now_s < max_wait_s)

    def record_take(self, now_s: float, last_keyframe_s: float = -math.inf) -> None:
        """Record that a frame was taken at `now_s`, and schedule the next."""
        # Lateness is made up, except at a keyframe, which the schedule then stays aligned with.
        credit_s = 0 if self._is_new_keyframe(last_keyframe_s) else self._interval_s / 2
        self._due_s = max(self._due_s, now_s - credit_s) + self._interval_s
        self.last_taken_s = now_s

    def reset(self) -> None:
        """Make the next frame due at once."""
        self._due_s = -math.inf

    def _is_waiting_for_keyframe(self, now_s: float, encoded: EncodedFrame) -> bool:
        """A camera that is served less often than it sends keyframes decodes only those."""
        keyframe_interval_s = encoded.next_keyframe_s - encoded.last_keyframe_s
        overdue_s = now_s - self._due_s
        is_overloaded = keyframe_interval_s < overdue_s < _MAX_OVERLOAD_WAIT_S
        return is_overloaded and encoded.arrived_s - encoded.last_keyframe_s > _KEYFRAME_WINDOW_S

    def _is_new_keyframe(self, arrived_s: float) -> bool:
        return arrived_s > max(self._due_s - self._interval_s / 2, self.last_taken_s)


class Source:
    """A live source overwrites a frame that was not taken; a recording waits until it is.

    One thread reads the source. A second decodes network streams, while decoding is enabled.
    `on_change` is called from both: after each frame or fault, and when decoding becomes due.
    """

    def __init__(self, settings: SourceSettings, on_change: Callable[[], None]) -> None:
        self.settings = settings
        self.is_live = settings.kind != "recording"
        self.schedule = DecodeSchedule(settings.max_fps)
        self.captured_count = 0
        self.notice: str | None = None
        """Why the CPU decodes this source on a board that has a hardware decoder."""
        self.replaces_waiting_frame = True
        """If False, a decoded frame that waits for the engine is replaced only at a keyframe."""
        self._on_change = on_change
        self._changed = threading.Condition()
        self._frame: Frame | None = None
        self._encoded: EncodedFrame | None = None
        self._was_due = False
        self._last_keyframe_s = -math.inf
        self._is_decoding_enabled, self._is_decoding = True, False
        self._fault: Fault | None = Fault("starting", f"connecting to {settings.address}")
        self._fault_count = 0
        self._deadline_s = time.monotonic() + max(_FIRST_FRAME_TIMEOUT_S, settings.timeout_s)
        self._silence_limit = SilenceLimit(settings.timeout_s)
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run_read_loop, name="capture", daemon=True)]
        if settings.kind == "network":
            self._threads.append(
                threading.Thread(target=self._run_decode_loop, name="decode", daemon=True)
            )

    def start(self) -> None:
        """Connect and read in the background."""
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Signal the threads to stop, without waiting for them."""
        self._stop.set()
        with self._changed:
            self._changed.notify_all()

    def join(self, timeout: float) -> None:
        """Wait at most `timeout` seconds in total for the threads to end."""
        deadline_s = time.monotonic() + timeout
        for thread in self._threads:
            if thread.is_alive():
                thread.join(max(deadline_s - time.monotonic(), 0))

    @property
    def fault(self) -> Fault | None:
        fault = self._fault
        # The reader may be blocked in a driver, or receive packets that hold no picture.
        is_silent = self.is_live and time.monotonic() > self._deadline_s
        if is_silent and (fault is None or fault.kind == "starting"):
            return Fault("offline", f"{self.settings.address} sends no frames; check the camera")
        return fault

    @property
    def has_frame(self) -> bool:
        """Whether `take_frame` would return a frame."""
        is_scheduled = self.settings.kind == "network"  # It was decoded because it was due.
        return self._frame is not None and (is_scheduled or self.schedule.is_due(time.monotonic()))

    @property
    def has_started_decoding(self) -> bool:
        """Whether decoding has started since the last frame was taken."""
        return self._is_decoding or self._frame is not None

    @property
    def is_decoding_due(self) -> bool:
        if not (encoded := self._encoded):
            return False
        if self._frame and not self.replaces_waiting_frame:
            return encoded.last_keyframe_s > self._last_keyframe_s
        return self.schedule.is_due(time.monotonic(), encoded)

    def set_decoding_enabled(self, is_enabled: bool) -> None:
        """While decoding is disabled, a network stream's packets are only checked and queued."""
        if is_enabled != self._is_decoding_enabled:
            with self._changed:
                self._is_decoding_enabled = is_enabled
                if not is_enabled:
                    self._frame = None  # Without further decoding it would become stale.
                self._changed.notify_all()

    def take_frame(self) -> Frame | None:
        """Return the newest decoded frame, once, without waiting. Disables further decoding."""
        with self._changed:
            if not self.has_frame:
                return None
            frame, self._frame, now_s = self._frame, None, time.monotonic()
            self.schedule.record_take(now_s, self._last_keyframe_s)
            self._is_decoding_enabled = self._is_decoding = False
            self._changed.notify_all()
        return frame if self.is_live or not frame else replace(frame, arrived_s=now_s)

    def _run_read_loop(self) -> None:
        while not self._stop.is_set():
            try:
                self._read_once()
            except Exception as error:
                self._store_item(self._build_fault(error))
            is_missing = self._fault is not None and self._fault.kind == "offline"
            if not self.is_live and not self.settings.loop and not is_missing:
                self._store_item(self._fault or Fault("ended", "the recording has ended"))
                return
            if self._fault:
                self._stop.wait(_LOGIN_RETRY_S if self._fault.kind == "login" else RETRY_S)

    def _read_once(self) -> None:
        due_s, previous_s, step_s = time.monotonic(), None, 1.0
        rate = self.settings.playback_fps
        with closing(read_source(self.settings, self._stop)) as items:
            for item in items:
                if isinstance(item, Frame) and not self.is_live:
                    if previous_s is not None:
                        step_s = (
                            1 / rate if rate else min(max(item.time_s - previous_s, 0), _MAX_STEP_S)
                        )
                        due_s = max(due_s + step_s, time.monotonic())
                    previous_s = item.time_s
                    self._stop.wait(due_s - time.monotonic())
                self._store_item(item)
                if self._stop.is_set():
                    return
        if previous_s is not None:
            self._stop.wait(due_s + (1 / rate if rate else step_s) - time.monotonic())

    def _store_item(self, item: Frame | EncodedFrame | Fault) -> None:
        with self._changed:
            if not self.is_live:
                self._changed.wait_for(lambda: self._frame is None or self._stop.is_set())
            if isinstance(item, Fault):
                self._set_fault(item)
            else:
                limit_s = self.settings.timeout_s
                if isinstance(item, EncodedFrame):
                    limit_s = max(
                        self._silence_limit.record_arrival(item.arrived_s), item.max_silence_s
                    )
                self._deadline_s = item.arrived_s + limit_s
                self.captured_count += 1
            if isinstance(item, Frame):
                self._frame, self._fault = item, None
            elif isinstance(item, EncodedFrame):
                was_due = self._was_due and self._encoded is not None
                self._encoded, self.notice = item, item.notice
                self._was_due = self.is_decoding_due
                if self._was_due and self._is_decoding_enabled:
                    self._changed.notify_all()
                if self._was_due == was_due:
                    return  # Most packets do not change which cameras should decode.
        self._on_change()

    def _set_fault(self, fault: Fault) -> None:
        self._frame, self._encoded, self._fault = None, None, fault
        self._fault_count += 1
        if self.is_live:
            self.schedule.reset()  # Recovery does not wait for `max_fps`.

    def _run_decode_loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: (
                        self._stop.is_set() or (self._is_decoding_enabled and self.is_decoding_due)
                    )
                )
                encoded, self._encoded = self._encoded, None
                if self._stop.is_set() or not encoded:
                    return
                self._is_decoding, fault_count = True, self._fault_count
                last_taken_s = self.schedule.last_taken_s
            try:
                result = encoded.decode()
            except Exception as error:
                result = self._build_fault(error)
            with self._changed:
                self._is_decoding = False
                # A frame from before a fault must not end that fault.
                is_current = fault_count == self._fault_count
                # If the frame that this one was to replace has been taken, a new turn is needed.
                is_due = self._is_decoding_enabled and (
                    last_taken_s == self.schedule.last_taken_s or not self.settings.max_fps
                )
                if is_current and isinstance(result, Fault):
                    self._set_fault(result)
                elif is_current and is_due and isinstance(result, Frame):
                    self._frame, self._fault = result, None
                    self._last_keyframe_s = encoded.last_keyframe_s
            self._on_change()

    def _build_fault(self, error: Exception) -> Fault:
        if isinstance(error, UserError):
            return Fault("offline", str(error))
        # An unexpected error must not end capture. Its text might hold the password.
        return Fault("offline", f"{self.settings.address} failed with {type(error).__name__}")
