"""The composition root: connects sources, the engine, analytics and outputs."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import cv2

from edge_agent.analytics.events import Event
from edge_agent.capture.source import Source
from edge_agent.common.storage import lock_directory
from edge_agent.daemon.cameras import CameraManager
from edge_agent.daemon.config import ConfigFile
from edge_agent.daemon.copy_on_write import CopyOnWriteMap
from edge_agent.daemon.federation import FederationService
from edge_agent.daemon.frame_loop import FrameLoop
from edge_agent.daemon.inference import SingleModelRunner, open_runner
from edge_agent.daemon.learning import LearningService
from edge_agent.daemon.scenes import SceneManager
from edge_agent.daemon.systemd_notify import ServiceNotifier
from edge_agent.daemon.watchdog import run_watchdog_loop
from edge_agent.engines.head_space import HeadSpace
from edge_agent.engines.model import CrowdModel
from edge_agent.outputs.history.recorder import SAMPLE_INTERVAL_S, History
from edge_agent.outputs.incidents.recorder import IncidentRecorder
from edge_agent.outputs.mqtt.publisher import MqttPublisher
from edge_agent.outputs.notifications.receiver import Receiver, describe_problems, stop_receivers
from edge_agent.outputs.restream.publisher import Restreamer
from edge_agent.outputs.site.monitor import SiteMonitor
from edge_agent.outputs.status import StatusProvider
from edge_agent.web.camera_routes import build_camera_routes
from edge_agent.web.history_routes import build_history_routes
from edge_agent.web.incident_routes import build_incident_routes
from edge_agent.web.learning_routes import build_fleet_routes, build_learning_routes
from edge_agent.web.notification_routes import build_notification_routes
from edge_agent.web.peer_poller import PeerPoller
from edge_agent.web.report_routes import build_report_routes
from edge_agent.web.scene_routes import build_scene_routes
from edge_agent.web.server import WebServer
from edge_agent.web.site_routes import build_site_routes
from edge_agent.web.status_routes import build_status_routes
from edge_agent.web.stream_routes import StreamRoutes
from edge_agent.web.user_routes import build_session_routes, build_user_routes

_JOIN_TIMEOUT_S = 0.5
_log = logging.getLogger(__name__)


class Daemon:
    """Runs from `with` to its end. A `model` that is passed in stays the caller's to close."""

    def __init__(self, file: ConfigFile, model: CrowdModel | None = None) -> None:
        self.config = file.load_runnable()
        self.stopping = threading.Event()
        self.crashed = False
        self.learning: LearningService | None = None
        self._file, self._model = file, model
        self._wake = threading.Event()
        self._notifier = ServiceNotifier()

    def __enter__(self) -> "Daemon":
        with ExitStack() as stack:
            self._start_components(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._notifier.send_stopping()
        self._stack.close()

    def _start_components(self, stack: ExitStack) -> None:
        """Start each part after those that it needs. They stop in the opposite order."""
        config = self.config
        lock_error = (
            f"another edge-agent is using {config.state_dir}; stop it, or give this one its own "
            "state_dir in the config or STATE_DIRECTORY in the environment"
        )
        stack.enter_context(lock_directory(config.state_dir, lock_error))
        # OpenCV's helper threads gain little on these small jobs, and take the engine's cores.
        cv2.setNumThreads(1)
        sources = CopyOnWriteMap[Source]()
        create_source = partial(Source, on_change=self._wake.set)
        for name, settings in config.cameras.items():
            sources[name] = create_source(settings)
        scenes = SceneManager(self._file, config, self._emit_event)
        model = (self._model or stack.enter_context(CrowdModel(config.model))) if sources else None
        self.device = device = StatusProvider(config.device, model, scenes.cameras, sources)
        if model:
            runner = (
                SingleModelRunner(model)
                if self._model
                else open_runner(model, len(sources), self._wake, stack)
            )
            self.frame_loop = FrameLoop(model, runner, scenes.cameras, sources, self._wake)

        self.history = History(config.state_dir / "history.db", config.history)
        stack.callback(self.history.close)
        device.checks["storage"] = lambda: self.history.problem
        if config.mqtt:
            on_delivered = partial(self.history.mark_delivered, "mqtt")
            mqtt = MqttPublisher(config.mqtt, device, on_delivered, str(config.state_dir))
            self.history.add_consumer("mqtt", mqtt.send_event)
            device.checks["mqtt"] = lambda: mqtt.problem
        receivers = self._start_alarms(stack)
        for event in self.history.end_interrupted_events(device.build_envelope(), config.peers):
            _log.warning("%s", event["message"])

        self.server = server = WebServer(config.web, config.state_dir)
        stack.callback(server.close)
        self.streams = StreamRoutes(device, config.web)
        accounts, audit_log = server.authenticator.accounts, server.audit_log
        device.checks["users"] = lambda: accounts.problem or audit_log.problem
        server.add_routes(build_session_routes(server.authenticator))
        server.add_routes(build_user_routes(server.authenticator, audit_log))
        server.add_routes(build_status_routes(device, lambda: all(r.is_healthy for r in receivers)))
        server.add_routes(build_notification_routes(receivers))
        server.add_routes(build_incident_routes(device, self.incidents))
        server.add_routes(self.streams.routes)
        server.add_routes(build_history_routes(device, self.history))
        server.add_routes(
            build_report_routes(device, self.history, config.state_dir, config.peers, config.areas)
        )
        server.add_routes(build_scene_routes(device, scenes))
        pollers = {
            name: PeerPoller(peer, self.site.relays[name], device.clock.now)
            for name, peer in self.site.peers.items()
        }
        server.add_routes(build_site_routes(self.site, pollers))
        jobs: list[Callable[[], None]] = [
            self._run_sampling_loop,
            self._run_history_writer,
            self._run_history_checker,
            self._run_incident_recorder,
            self._run_site_monitor,
        ]
        if model:
            jobs += [self._run_frame_loop, self._run_watchdog]
            if HeadSpace.is_supported_by(model.bundle):
                self.learning = learning = LearningService(
                    config, device, self.frame_loop.compute_features, self.stopping
                )
                device.checks["learning"] = lambda: learning.problem
                server.add_routes(build_learning_routes(device, learning))
                fleet = FederationService(config, model.bundle, learning, self.stopping)
                server.add_routes(build_fleet_routes(fleet.get_status))
                jobs += [
                    learning.run_maintenance_loop,
                    learning.schedule.run,
                    fleet.run_client_loop,
                ]
            manager = CameraManager(
                self._file, scenes, sources, create_source, self.frame_loop, self.learning
            )
            server.add_routes(build_camera_routes(device, manager))
        if config.restream:
            stack.enter_context(Restreamer(config.restream, device))
        initial_sources = list(sources.values())  # `manager` starts those that requests add.
        server.start()
        self.url = server.url
        for poller in pollers.values():
            server.start_task(poller.run_polling_loops)
        if config.mqtt:
            mqtt.start()
            stack.callback(mqtt.close)

        threads = [self._create_thread(job) for job in jobs]
        stack.callback(self._stop_threads, threads)
        # Viewers leave first, or their threads would be left waiting for another frame.
        stack.callback(server.close)
        for source in initial_sources:
            source.start()
        for thread in threads:
            thread.start()
        self._notifier.send_ready()

    def _start_alarms(self, stack: ExitStack) -> list[Receiver]:
        """Attach the incidents, the site and the notifications to the history's outbox."""
        config, device = self.config, self.device
        self.incidents = incidents = IncidentRecorder(
            config.state_dir / "incidents.db", config.incidents, device, self.history
        )
        stack.callback(incidents.close)
        device.checks["incidents"] = lambda: incidents.problem
        self.site = site = SiteMonitor(config.peers, config.areas, device, self.history, incidents)
        device.extensions.append(site.get_status_fields)
        if config.peers:
            device.checks["peers"] = lambda: site.problem
        receivers = [
            Receiver(name, settings, device, self.history, site.is_acknowledged)
            for name, settings in config.notifications.items()
        ]
        for receiver in receivers:
            receiver.start()
        stack.callback(stop_receivers, receivers)
        if receivers:
            device.checks["notifications"] = partial(describe_problems, receivers)
        return receivers

    def _stop_threads(self, threads: list[threading.Thread]) -> None:
        self.stopping.set()
        self._wake.set()
        for source in self.device.sources.values():
            source.stop()
        deadline_s = time.monotonic() + _JOIN_TIMEOUT_S
        workers: list[threading.Thread | Source] = [*threads, *self.device.sources.values()]
        for worker in workers:
            worker.join(max(deadline_s - time.monotonic(), 0))
        for camera in self.device.cameras.values():
            camera.close()

    def _create_thread(self, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except Exception:
                # Showing the last count indefinitely would be worse than a restart.
                _log.exception("stopping after an unexpected error")
                self.crashed = True
                self.stopping.set()

        return threading.Thread(target=run, name=work.__name__.strip("_"), daemon=True)

    def _run_frame_loop(self) -> None:
        self.frame_loop.run(self.stopping, self._notifier.send_heartbeat)

    def _run_watchdog(self) -> None:
        run_watchdog_loop(self.device.cameras, self.device.sources, self.stopping)

    def _run_history_writer(self) -> None:
        self.history.run_writer_loop(self.stopping)

    def _run_history_checker(self) -> None:
        self.history.run_integrity_loop(self.stopping)

    def _run_incident_recorder(self) -> None:
        self.incidents.run_recording_loop(self.stopping)

    def _run_site_monitor(self) -> None:
        self.site.run_update_loop(self.stopping)

    def _run_sampling_loop(self) -> None:
        summary = ""
        while not self.stopping.wait(SAMPLE_INTERVAL_S - time.monotonic() % SAMPLE_INTERVAL_S):
            status = self.device.get_status()
            self.history.record_sample(status, self.device.clock.now())
            self.incidents.record_sample(status, self.device.clock.now())
            if not status["cameras"]:
                self._notifier.send_heartbeat()  # There is no frame loop to send it.
                continue
            known = [camera["count"] is not None for camera in status["cameras"].values()]
            if summary != (summary := f"counting on {sum(known)} of {len(known)} cameras"):
                self._notifier.send_status(summary)

    def _emit_event(self, event: Event) -> None:
        _log.log(logging.WARNING if event.state == "start" else logging.INFO, "%s", event.message)
        self.history.record_event(self.device.serialize_event(event))
