"""Deliver the history's outbox to one `[notifications.NAME]`, on a thread of its own."""

import json
import logging
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import cache
from threading import Event, Thread

from edge_agent.analytics.state import CameraState
from edge_agent.errors import UserError
from edge_agent.outputs.clock import format_iso_time
from edge_agent.outputs.history.database import MAX_EVENTS
from edge_agent.outputs.history.recorder import History
from edge_agent.outputs.notifications.rules import Cooldown, Escalation, Message, matches_filter
from edge_agent.outputs.notifications.senders import ContentRejectedError, create_sender
from edge_agent.outputs.settings import NotificationSettings
from edge_agent.outputs.status import Json, StatusProvider
from edge_agent.outputs.views import encode_view

_FIRST_RETRY_S, _MAX_RETRY_S = 0.5, 30.0
_FAILURES_BEFORE_PROBLEM = 3
_UNHEALTHY_AFTER_S = 60.0
_POLL_INTERVAL_S = 0.5
_STOP_TIMEOUT_S = 0.7
_MAX_IMAGE_COUNT = 8
_IMAGE_SIDE = 960
_MAX_IMAGE_DELAY_S = 5.0
"""An older event was restored from the outbox, and the current frame does not show it."""
_log = logging.getLogger(__name__)


class Receiver:
    """Thread-safe. Create it before `History.end_interrupted_events`, and then call `start`."""

    def __init__(
        self,
        name: str,
        settings: NotificationSettings,
        device: StatusProvider,
        history: History,
        is_acknowledged: Callable[[str], bool],
    ) -> None:
        """`is_acknowledged` takes an event's id."""
        self.name, self._settings, self._device, self._history = name, settings, device, history
        self._consumer = f"notifications.{name}"
        self._get_sender = cache(lambda: create_sender(settings))
        self._escalation = Escalation(settings.escalate_after_s, is_acknowledged, self._mark_done)
        self._cooldown = Cooldown(settings.cooldown_s, self._mark_done)
        self._arrived: deque[Message] = deque(maxlen=MAX_EVENTS)
        self._due: deque[Message] = deque(maxlen=MAX_EVENTS)
        self._camera_states: deque[tuple[Message, CameraState]] = deque(maxlen=_MAX_IMAGE_COUNT)
        self._failure_count, self._first_failure_s, self._retry_s = 0, math.inf, -math.inf
        self._error_message: str | None = None
        self._delivery_time: str | None = None
        self._wake, self._stop = Event(), Event()
        self._thread = Thread(target=self._run_delivery_loop, name=self._consumer, daemon=True)
        history.add_consumer(self._consumer, self._enqueue_event)

    @property
    def problem(self) -> str | None:
        return self._error_message if self._failure_count >= _FAILURES_BEFORE_PROBLEM else None

    @property
    def is_healthy(self) -> bool:
        return time.monotonic() - self._first_failure_s < _UNHEALTHY_AFTER_S

    def get_status(self) -> Json:
        """Return the settings without the URL, and the state of delivery."""
        return self._settings.model_dump(mode="json", exclude={"url", "url_file", "ca_file"}) | {
            "name": self.name,
            "waiting": len(self._due),
            "last_delivery": self._delivery_time,
            "problem": self.problem,
        }

    def send_test(self) -> None:
        """Send a test event past the filter and the queue. Raises `UserError` if it fails."""
        event = self._device.build_envelope() | {
            "type": "test",
            "state": "start",
            "id": uuid.uuid4().hex,
            "name": "test",
            "message": f"This is a test of the receiver {self.name}.",
        }
        camera_id = next(iter(self._settings.cameras or self._device.cameras), "")
        camera = self._device.cameras.get(camera_id)
        event |= dict.fromkeys(("camera", "zone", "measure", "value", "threshold"))
        jpeg = self._render_image(camera.state, camera_id) if camera else None
        self._get_sender().send_event(event, jpeg)
        self._delivery_time, self._retry_s = event["time"], -math.inf
        self._wake.set()

    def start(self) -> None:
        self._thread.start()

    def _enqueue_event(self, text: str) -> None:
        event = json.loads(text)
        age_s = self._device.clock.now() - datetime.fromisoformat(event["time"]).timestamp()
        message = Message(text, event, time.monotonic() - max(age_s, 0))
        camera = self._device.cameras.get(event.get("camera"))
        is_current = message.is_start and age_s < _MAX_IMAGE_DELAY_S
        if self._settings.image and camera and is_current and matches_filter(self._settings, event):
            self._camera_states.append((message, camera.state))
        self._arrived.append(message)
        self._wake.set()

    def _mark_done(self, message: Message) -> None:
        self._history.mark_delivered(self._consumer, message.text)

    def _run_delivery_loop(self) -> None:
        while True:
            self._wake.clear()
            is_stopping = self._stop.is_set()
            self._collect_due_messages(is_stopping=is_stopping)
            if time.monotonic() >= self._retry_s and self._attempt_delivery():
                continue
            if is_stopping:
                return
            self._wake.wait(_POLL_INTERVAL_S)

    def _collect_due_messages(self, *, is_stopping: bool) -> None:
        now_s, messages = time.monotonic(), []
        while self._arrived:
            if matches_filter(self._settings, (message := self._arrived.popleft()).event):
                messages.append(message)
            else:
                self._mark_done(message)
        messages = self._escalation.release_messages(messages, now_s)
        if messages := self._cooldown.release_messages(
            messages, math.inf if is_stopping else now_s
        ):
            self._due += messages
            self._retry_s = -math.inf  # A new alarm never waits for the backoff of an older one.

    def _attempt_delivery(self) -> bool:
        """Return True if a message was delivered. Without one, only load the sender."""
        try:
            sender = self._get_sender()
            if message := self._due[0] if self._due else None:
                sender.send_event(message.event, self._find_image(message))
        except Exception as error:
            if isinstance(error, ContentRejectedError):
                # Other regions go first, so that one refused event does not block their alarms.
                region = self._due[0].region
                self._due = deque(sorted(self._due, key=lambda m: m.region == region), MAX_EVENTS)
            # A library's own message may quote the URL.
            self._record_failure(str(error) if isinstance(error, UserError) else repr(type(error)))
            return False
        if self.problem:
            _log.info("%s: delivery has resumed", self._consumer)
        self._failure_count, self._first_failure_s = 0, math.inf
        if message:
            self._mark_done(self._due.popleft())
            self._delivery_time = format_iso_time(self._device.clock.now())
        return message is not None

    def _record_failure(self, cause: str) -> None:
        now_s = time.monotonic()
        self._error_message = f"alarms are not reaching {self.name}: {cause}"
        self._retry_s = now_s + min(_FIRST_RETRY_S * 2 ** min(self._failure_count, 8), _MAX_RETRY_S)
        self._first_failure_s = min(self._first_failure_s, now_s)
        self._failure_count += 1
        if self._failure_count == _FAILURES_BEFORE_PROBLEM:
            _log.warning("%s", self._error_message)

    def _find_image(self, message: Message) -> bytes | None:
        if self._failure_count % 3 == 2:
            return None  # The image may be what the receiver refuses.
        camera = self._device.cameras.get(message.event.get("camera", ""))
        state = dict(self._camera_states.copy()).get(message)
        # After an edit, the frame may show what a new privacy mask covers.
        is_usable = camera and state and state.scene is camera.state.scene
        return self._render_image(state, message.event["camera"]) if state and is_usable else None

    def _render_image(self, state: CameraState, camera_id: str) -> bytes | None:
        if not (view := self._settings.image) or not state.result:
            return None
        return encode_view(state, view, _IMAGE_SIDE, camera_id=camera_id)


def describe_problems(receivers: Iterable[Receiver]) -> str | None:
    """Return the problems of all `receivers` as one line, or None."""
    return "; ".join(filter(None, (receiver.problem for receiver in receivers))) or None


def stop_receivers(receivers: Iterable[Receiver]) -> None:
    """Give `receivers` a shared timeout for their last events. The rest stay in the outbox."""
    deadline_s = time.monotonic() + _STOP_TIMEOUT_S
    for receiver in receivers:
        receiver._stop.set()
        receiver._wake.set()
    for receiver in receivers:
        receiver._thread.join(max(deadline_s - time.monotonic(), 0))
