"""The daemon's `LocalDataSource`: stored labels, processed by the trainer worker."""

import importlib.util
import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from edge_agent.common.arrays import Floats
from edge_agent.common.ipc import WorkerProcessError
from edge_agent.common.schema import StrictModel
from edge_agent.daemon.learning import LearningService
from edge_agent.engines.bundle import Bundle
from edge_agent.engines.head_space import HeadSpace, project_onto_reference_constraints
from edge_agent.errors import UserError
from edge_agent.federation.algorithms.base import AlignmentTerm
from edge_agent.federation.round_config import build_model_spec
from edge_agent.trainer.camera_store import HeadFile, read_fleet_correction, write_fleet_correction
from edge_agent.trainer.protocol import (
    ArrayReply,
    ErrorsRequest,
    GradientRequest,
    PrototypesRequest,
    Request,
    TrainerProcess,
    WarmUpRequest,
    WindowsReply,
    WindowsRequest,
)

_BETWEEN_WINDOWS_S = 2.0
_BETWEEN_ROUNDS_S = 60.0
_log = logging.getLogger(__name__)


class TrainerDataSource:
    """The worker starts with or without labels, so its start-up time leaks nothing.

    It is stopped only between rounds. An interrupted round would keep only the first windows, so
    one window could displace another.
    """

    def __init__(self, state_dir: Path, bundle: Bundle, learning: LearningService) -> None:
        self._state_dir, self._learning, self._space = state_dir, learning, HeadSpace(bundle)
        self.shape = build_model_spec(bundle, self._space)
        self._lock, self._stack = threading.Lock(), ExitStack()
        self._trainer: TrainerProcess | None = None
        self._last_request_s = 0.0

    def is_busy(self) -> bool:
        # Not alerts: they come from the personal model, so one window could silence the others.
        reason = self._learning.resource_monitor.get_shortage(running=bool(self._trainer))
        return bool(reason) or not importlib.util.find_spec("torch")

    def start_worker(self) -> bool:
        self._last_request_s = time.monotonic()
        if self._trainer or self.is_busy():
            return False
        try:
            self._send_request(WarmUpRequest(), WindowsReply)
        except (WorkerProcessError, UserError, OSError) as error:
            _log.warning("Fleet: the trainer did not start: %s", error)
        return True

    def list_windows(self) -> Sequence[str]:
        return self._send_request(WindowsRequest(), WindowsReply).windows

    def compute_gradient(
        self, window: str, weights: Floats, alignment: AlignmentTerm | None = None
    ) -> Floats:
        term = (alignment.strength, alignment.prototypes) if alignment else None
        return self._request_array(GradientRequest(window=window, weights=weights, alignment=term))

    def compute_prototypes(self, window: str, weights: Floats) -> Floats:
        return self._request_array(PrototypesRequest(window=window, weights=weights))

    def compute_count_errors(self, window: str, weights: Floats) -> Floats:
        return self._request_array(ErrorsRequest(window=window, weights=weights))

    def _request_array(self, request: Request) -> Floats:
        values = self._send_request(request, ArrayReply).values
        if not values.size:
            raise LookupError("it has no usable label")
        return values

    def receive_global_model(self, version: int, weights: Floats) -> None:
        weights = project_onto_reference_constraints(self._space, weights)
        if not np.array_equal(weights, read_fleet_correction(self._state_dir, self._space)):
            write_fleet_correction(self._state_dir, self._space, weights)
            _log.info("Fleet: received model version %d; each camera now checks it", version)
            self._request_training()

    def withdraw_models(self) -> None:
        weights = read_fleet_correction(self._state_dir, self._space)
        for directory in self._state_dir.glob("cameras/*/"):
            try:
                HeadFile(directory).withdraw_heads(self._space, weights, time.time())
            except UserError as error:  # A damaged file serves no head.
                _log.warning("Fleet: %s", error)
        _log.info("Fleet: the owner rolled the fleet's model back")
        self._request_training()

    def _request_training(self) -> None:
        self._last_request_s = -math.inf  # The run is over, so the check can have the trainer.
        for camera in self._learning.stores:
            self._learning.schedule.request_training(camera)

    def stop_idle_trainer(self) -> None:
        """Stop the worker after the run, or between rounds if the device is busy."""
        if self._trainer and self._lock.acquire(blocking=False):
            try:
                idle_s = time.monotonic() - self._last_request_s
                if idle_s > _BETWEEN_ROUNDS_S or (idle_s > _BETWEEN_WINDOWS_S and self.is_busy()):
                    self.close()
            finally:
                self._lock.release()

    def close(self) -> None:
        self._trainer = None
        self._stack.close()

    def _send_request[Reply: StrictModel](self, request: Request, reply_type: type[Reply]) -> Reply:
        with self._lock:
            try:
                return self._ensure_trainer().send_request(request, reply_type)
            except WorkerProcessError:
                # A trainer that died must not exclude this window from the round.
                self.close()
                return self._ensure_trainer().send_request(request, reply_type)
            finally:
                self._last_request_s = time.monotonic()

    def _ensure_trainer(self) -> TrainerProcess:
        if not self._trainer:
            self._trainer = self._stack.enter_context(self._learning.schedule.reserve_trainer())
        return self._trainer
