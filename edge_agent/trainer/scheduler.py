"""Trains each camera's head when it is due and the device has the resources."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import psutil

from edge_agent.common.ipc import WorkerProcessError
from edge_agent.errors import UserError
from edge_agent.profiling.board import BoardSensors
from edge_agent.trainer.camera_store import CameraTrainingStore, TrainingOutcome
from edge_agent.trainer.protocol import (
    LabelRequest,
    TrainerProcess,
    TrainRequest,
    WindowsReply,
    WorkerSetup,
)
from edge_agent.trainer.settings import LearningSettings

_TICK_S = 0.25
_RETRY_S = 30.0
"""The delay after an interruption, so that an intermittent alert cannot restart it in a loop."""
_FEATURE_PAUSE_S = 0.05
_LABEL_PASSES = 12
"""How often the large model runs in `train_every_h`, the age at which its labels join a fleet."""
_log = logging.getLogger(__name__)


class ResourceMonitor:
    """Decides whether alerts, temperature and memory allow the trainer to run."""

    def __init__(
        self,
        settings: LearningSettings,
        has_active_alert: Callable[[], bool],
        board: BoardSensors | None = None,
    ) -> None:
        self.settings, self._has_active_alert = settings, has_active_alert
        self._board = board or BoardSensors()

    def get_blocking_reason(self, *, running: bool = False) -> str | None:
        """Return why training must wait, or None. A `running` trainer needs less free memory."""
        return (
            "an alert is live" if self._has_active_alert() else self.get_shortage(running=running)
        )

    def get_shortage(self, *, running: bool = False) -> str | None:
        """Return why the hardware cannot train now, or None. It depends on no frame or label."""
        settings = self.settings
        temperature_c = self._board.read_temperature_c()
        if temperature_c is not None and temperature_c > settings.max_temperature_c:
            return f"the device is at {temperature_c:.0f} °C"
        free_mb = psutil.virtual_memory().available / 1e6
        if free_mb < settings.min_free_memory_mb / (4 if running else 1):
            return f"only {free_mb:.0f} MB of memory is free"
        return None


class TrainingScheduler:
    """Call `run` on its own thread. Any thread may call the other methods."""

    def __init__(
        self,
        stores: Mapping[str, CameraTrainingStore],
        setup: WorkerSetup,
        monitor: ResourceMonitor,
        stopping: threading.Event,
    ) -> None:
        self.problem: str | None = None
        self._stores, self._setup, self._monitor = stores, setup, monitor
        self._stopping = stopping
        self._activities: dict[str, str] = {}
        """The cameras that should train, and what each is doing."""
        self._not_before_s = self._due_s = self._label_due_s = 0.0
        self._trainer_lock, self._reserved_for_fleet = threading.Lock(), False

    def get_activity(self, camera: str) -> str | None:
        return self._activities.get(camera)

    def request_training(self, camera: str) -> None:
        """Train as soon as possible, even if nothing has changed."""
        self._activities.setdefault(camera, "starting")
        self._not_before_s = self._label_due_s = 0

    @contextmanager
    def reserve_trainer(self) -> Iterator[TrainerProcess]:
        """Preempt local training and start a worker that only shutdown interrupts."""
        self._reserved_for_fleet = True
        try:
            with self._trainer_lock, TrainerProcess(self._setup, self._get_stop_reason) as trainer:
                yield trainer
        finally:
            self._reserved_for_fleet = False

    def _get_stop_reason(self) -> str | None:
        return "the agent is stopping" if self._stopping.is_set() else None

    def _get_blocking_reason(self, *, running: bool = False) -> str | None:
        return self._get_preemption_reason() or self._monitor.get_blocking_reason(running=running)

    def _get_preemption_reason(self) -> str | None:
        fleet_reason = "the fleet is training" if self._reserved_for_fleet else None
        return self._get_stop_reason() or fleet_reason

    def run(self) -> None:
        while not self._stopping.wait(_TICK_S):
            if time.monotonic() >= self._label_due_s:
                self._label_samples()
            if time.monotonic() >= self._due_s:
                self._due_s = time.monotonic() + self._monitor.settings.train_every_h * 3600
                for camera in self._stores:
                    self._run_and_record_error(camera, self._enqueue_if_changed)
            for camera in list(self._activities):
                if reason := self._get_blocking_reason():
                    self._activities[camera] = f"waiting, because {reason}"
                elif time.monotonic() >= self._not_before_s:
                    self._run_and_record_error(camera, self._train_camera)

    def _get_label_blocking_reason(self, *, running: bool = False) -> str | None:
        # Not alerts: they come from the personal model, so one window could withhold other labels.
        return self._get_preemption_reason() or self._monitor.get_shortage(running=running)

    def _label_samples(self) -> None:
        """Run the large model on the unlabelled frames, in a worker that loads no torch."""
        settings = self._monitor.settings
        if not settings.self_label or self._get_label_blocking_reason():
            return
        self._label_due_s = time.monotonic() + settings.train_every_h * 3600 / _LABEL_PASSES
        trainer = TrainerProcess(self._setup, lambda: self._get_label_blocking_reason(running=True))
        try:
            if any(store.list_unlabelled_samples() for store in self._stores.values()):
                with self._trainer_lock, trainer:
                    trainer.send_request(LabelRequest(), WindowsReply)
        except (OSError, WorkerProcessError) as error:
            if trainer.interruption_reason:
                self._label_due_s = time.monotonic() + _RETRY_S
            else:
                self.problem = f"the large model did not label the kept frames: {error}"
                _log.warning("%s", self.problem)

    def _run_and_record_error(
        self, camera: str, work: Callable[[str, CameraTrainingStore], None]
    ) -> None:
        try:
            work(camera, self._stores[camera])
        except (UserError, OSError, WorkerProcessError) as error:
            self._activities.pop(camera, None)
            self.problem = f"{camera} did not train: {error}"
            _log.warning("%s", self.problem)

    def _enqueue_if_changed(self, camera: str, store: CameraTrainingStore) -> None:
        if store.is_training_due():
            self._activities.setdefault(camera, "starting")

    def _train_camera(self, camera: str, store: CameraTrainingStore) -> None:
        self._activities[camera] = "training"
        for sample in store.select_training_samples():
            if not sample.has_features(store.space.trunk_hash):
                # From the engine that serves, a frame at a time so that counting goes on.
                store.load_features(sample)
                if self._stopping.wait(_FEATURE_PAUSE_S) or self._get_blocking_reason():
                    return
        if not self._trainer_lock.acquire(blocking=False):
            return
        trainer = TrainerProcess(self._setup, lambda: self._get_blocking_reason(running=True))
        try:
            with trainer:
                outcome = trainer.send_request(TrainRequest(camera=camera), TrainingOutcome)
        except WorkerProcessError:
            if not trainer.interruption_reason:
                raise
            self._activities[camera] = f"paused, because {trainer.interruption_reason}"
            self._not_before_s = time.monotonic() + _RETRY_S
            return
        finally:
            self._trainer_lock.release()
        _log.info("%s: %s", camera, outcome.message)
        del self._activities[camera]
        self.problem = None
