"""Publish states and events, and reconnect after broker outages."""

import hashlib
import json
import logging
import math
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import MQTTErrorCode
from paho.mqtt.reasoncodes import ReasonCode

from edge_agent.analytics.settings import SceneSettings
from edge_agent.outputs.history.database import MAX_EVENTS
from edge_agent.outputs.mqtt.connection import (
    ConnectionLostError,
    create_client,
    describe_failure,
    disconnect_client,
)
from edge_agent.outputs.mqtt.discovery import build_announcements, build_config_topic
from edge_agent.outputs.settings import MqttSettings
from edge_agent.outputs.status import StatusProvider

_MAX_UNACKNOWLEDGED = 20
_KEEPALIVE_S = 15
_STOP_TIMEOUT_S = 0.7
_CLAIM_TIMEOUT_S = 0.5
"""States wait this long after the first connection, for an older device to claim the name."""
_log = logging.getLogger(__name__)


class MqttPublisher:
    """paho's thread only queues work; the publisher's own thread does it."""

    def __init__(
        self,
        settings: MqttSettings,
        device: StatusProvider,
        on_delivered: Callable[[str], None],
        installation_id: str,
    ) -> None:
        """`on_delivered` receives each event that the broker has acknowledged.

        `installation_id` tells this daemon from others on the same host, across restarts.
        """
        self._settings, self._device, self._on_delivered = settings, device, on_delivered
        self._installation_id = installation_id
        self._connection_error: str | None = f"connecting to {settings.host}:{settings.broker_port}"
        self._name = device.name
        """The device's level in state topics. It differs from `device.name` after a conflict."""
        self._claim = f"{max(time.time_ns(), 0):020d}-{uuid.uuid4().hex}"
        """Sorts by start time."""
        # paho's own queue drops the newest when full. After an outage those matter most.
        self._events: deque[str] = deque(maxlen=MAX_EVENTS)
        self._in_flight_events: dict[int, str] = {}
        self._acknowledged_ids: deque[int] = deque()
        self._other_claims: deque[str] = deque(maxlen=100)
        self._retained_payloads: dict[str, str] = {}
        self._scenes: dict[str, SceneSettings] = {}
        self._announcements: dict[str, str] = {}
        self._announced_topics: deque[str] = deque(maxlen=10_000)
        self._wake, self._resend, self._stop = (threading.Event() for _ in range(3))
        self._thread = threading.Thread(target=self._run_publish_loop, name="mqtt", daemon=True)
        self._was_refused = False
        self._first_state_s = math.inf
        self._client = self._create_client()

    @property
    def problem(self) -> str | None:
        if self._connection_error or self._name == self._device.name:
            return self._connection_error
        return (
            f"another device on the broker is named {self._device.name}, so this one's states are "
            f"under {self._base_topic}; set a unique `device` in the config and restart"
        )

    @property
    def _base_topic(self) -> str:
        return f"{self._settings.prefix}/{self._name}"

    def start(self) -> None:
        self._connect_client()
        self._thread.start()

    def send_event(self, event_text: str) -> None:
        """Never blocks. Past `MAX_EVENTS`, the oldest waiting event is dropped."""
        self._events.append(event_text)
        self._wake.set()

    def close(self) -> None:
        self._stop.set()
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(_STOP_TIMEOUT_S + 0.1)
        disconnect_client(self._client, 0.2)

    def _create_client(self) -> Client:
        # A broker disconnects the previous holder of a client id, and cloned devices share every
        # stored identifier, so the id is random.
        client = create_client(self._settings, f"edge-agent-{uuid.uuid4().hex[:12]}")
        client.will_set(f"{self._base_topic}/available", "offline", qos=1, retain=True)
        client.reconnect_delay_set(1, 4)
        client.on_connect = lambda _c, _u, _f, code, _p: self._handle_connect(code)
        client.on_connect_fail = lambda *_: self._report_failure(sys.exc_info()[1])
        client.on_disconnect = lambda *_: self._handle_disconnect()
        client.on_publish = lambda _c, _u, message_id, *_: self._handle_publish(message_id)
        client.on_message = lambda _c, _u, message: self._handle_message(message)
        return client

    def _connect_client(self) -> None:
        self._client.connect_async(self._settings.host, self._settings.broker_port, _KEEPALIVE_S)
        self._client.loop_start()

    def _handle_connect(self, code: ReasonCode) -> None:
        self._was_refused = code.is_failure
        if self._was_refused:
            self._report_failure(code)
            return
        _log.info("mqtt: connected to %s", self._settings.host)
        self._connection_error = None
        # A restarted broker has lost its subscriptions and retained messages.
        for suffix in ("refresh", "claim", "available"):
            self._client.subscribe(f"{self._base_topic}/{suffix}")
        if self._settings.home_assistant:
            self._client.subscribe(f"{self._settings.discovery_prefix}/status")
            self._client.subscribe(build_config_topic(self._settings, self._name, "+"))
        self._client.publish(f"{self._base_topic}/claim", self._claim)
        self._first_state_s = min(self._first_state_s, time.monotonic() + _CLAIM_TIMEOUT_S)
        self._resend.set()
        self._wake.set()

    def _handle_disconnect(self) -> None:
        if not self._was_refused and not self._stop.is_set():
            self._report_failure(ConnectionLostError("the connection was lost"))

    def _report_failure(self, cause: object) -> None:
        if (error_message := describe_failure(self._settings, cause)) != self._connection_error:
            _log.warning("mqtt: %s", error_message)
        self._connection_error = error_message

    def _handle_publish(self, message_id: int) -> None:
        self._acknowledged_ids.append(message_id)
        self._wake.set()

    def _handle_message(self, message: MQTTMessage) -> None:
        payload = message.payload.decode(errors="replace")
        match message.topic.rpartition("/")[2]:
            case "config":
                if payload and message.retain:
                    self._announced_topics.append(message.topic)
            case "claim":
                if payload != self._claim and not message.retain:
                    self._other_claims.append(payload)
            case "available":
                # The last will of a previous run can arrive after this run has connected.
                if payload != "online":
                    self._resend.set()
            case _:
                self._resend.set()
        self._wake.set()

    def _run_publish_loop(self) -> None:
        due_s = -math.inf
        while not self._stop.is_set():
            self._wake.clear()
            self._resolve_name_conflict()
            is_connected, now_s = self._client.is_connected(), time.monotonic()
            if is_connected and self._resend.is_set():
                self._resend.clear()
                # Keep the topics, so that those no longer in use are still cleared.
                self._retained_payloads = dict.fromkeys(self._retained_payloads, "?")
                due_s = -math.inf
            if self._publish_events() or now_s >= due_s:
                due_s = now_s + self._settings.interval_s
                # A broker that has stopped reading must not make states accumulate in memory.
                if is_connected and (self._client.want_write() or now_s < self._first_state_s):
                    due_s = now_s + 0.05
                elif is_connected:
                    self._publish_states()
            self._wake.wait(due_s - time.monotonic())
        self._publish_stopped_status()

    def _resolve_name_conflict(self) -> None:
        """Of two devices with one name, the one that started later moves to other topics."""
        claims = [self._other_claims.popleft() for _ in range(len(self._other_claims))]
        if not claims:
            return
        if self._claim < min(claims):
            _log.warning("mqtt: another device is also named %s; set a unique `device`", self._name)
            self._client.publish(f"{self._base_topic}/claim", self._claim)
            self._resend.set()
            return
        # The last will belongs to the connection, so a new topic needs a new client.
        self._client.on_disconnect = self._client.on_message = None
        disconnect_client(self._client, _STOP_TIMEOUT_S)
        self._client.on_publish = None
        self._collect_acknowledgements()
        self._events.extendleft(reversed(self._in_flight_events.values()))
        self._in_flight_events, self._retained_payloads, self._scenes = {}, {}, {}
        self._announced_topics.clear()
        self._other_claims.clear()
        digest = hashlib.sha256(f"{uuid.getnode()} {self._installation_id}".encode()).hexdigest()
        self._name += f"-{digest[:6]}"
        _log.warning("mqtt: %s", self.problem)
        self._client = self._create_client()
        self._connect_client()

    def _publish_stopped_status(self) -> None:
        """Wait for the last acknowledgement: closing with any unread would reset the connection."""
        deadline_s, stopped_message = time.monotonic() + _STOP_TIMEOUT_S, None
        while self._client.is_connected() and time.monotonic() < deadline_s:
            self._publish_events()
            if stopped_message is None or stopped_message.rc != MQTTErrorCode.MQTT_ERR_SUCCESS:
                if not self._events:
                    topic = f"{self._base_topic}/available"
                    stopped_message = self._client.publish(topic, "stopped", qos=1, retain=True)
            elif stopped_message.is_published():
                break
            time.sleep(0.005)
        self._collect_acknowledgements()

    def _collect_acknowledgements(self) -> None:
        while self._acknowledged_ids:
            if event_text := self._in_flight_events.pop(self._acknowledged_ids.popleft(), None):
                self._on_delivered(event_text)

    def _publish_events(self) -> bool:
        """Pass events to paho, which resends each until it is acknowledged. True if any was."""
        self._collect_acknowledgements()
        # Events keep the configured name even in a conflict: that is where subscribers listen.
        topic = f"{self._settings.prefix}/{self._device.name}/events"
        free_count = _MAX_UNACKNOWLEDGED - len(self._in_flight_events)
        count = min(len(self._events), free_count) if self._client.is_connected() else 0
        for _ in range(count):
            event_text = self._events.popleft()
            self._in_flight_events[self._client.publish(topic, event_text, qos=1).mid] = event_text
        return count > 0

    def _publish_states(self) -> None:
        status, envelope = self._device.get_status(), self._device.build_envelope()
        payloads = {f"{self._base_topic}/available": "online"} | self._get_announcements()
        for name, camera in status["cameras"].items():
            fault = camera["fault"]
            payloads[f"{self._base_topic}/{name}/health"] = fault["kind"] if fault else "ok"
        announced = {self._announced_topics.popleft() for _ in range(len(self._announced_topics))}
        deletions = dict.fromkeys(announced | self._retained_payloads.keys(), "")
        for topic, payload in (deletions | payloads).items():
            if self._retained_payloads.get(topic) != payload:
                self._client.publish(topic, payload, retain=True)
        self._retained_payloads = payloads
        for name, camera in status["cameras"].items():
            # Not retained: a subscriber must never take an old count for the current one.
            state = json.dumps(envelope | {"camera": name} | camera)
            self._client.publish(f"{self._base_topic}/{name}/state", state)
        for name, area in status.get("areas", {}).items():
            state = json.dumps(envelope | {"area": name} | area)
            self._client.publish(f"{self._base_topic}/areas/{name}/state", state)

    def _get_announcements(self) -> dict[str, str]:
        scenes = {name: camera.state.scene for name, camera in self._device.cameras.items()}
        if self._settings.home_assistant and scenes != self._scenes:
            self._scenes = scenes
            self._announcements = build_announcements(self._settings, self._name, scenes)
        return self._announcements
