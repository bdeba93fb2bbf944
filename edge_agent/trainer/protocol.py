"""Typed requests to the trainer worker, and the daemon's handle on that process."""

import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, PlainSerializer, PlainValidator, TypeAdapter

from edge_agent.common.arrays import Floats
from edge_agent.common.ipc import WorkerProcess
from edge_agent.common.schema import StrictModel
from edge_agent.engines.settings import ModelSettings
from edge_agent.trainer.settings import LearningSettings

_SEND_TIMEOUT_S = 60.0
_JOB_TIMEOUT_S = 3600.0
_POLL_INTERVAL_S = 0.25

_Array = Annotated[
    Floats,
    PlainValidator(lambda values: np.array(values, np.float32)),
    PlainSerializer(lambda array: array.tolist()),
]


class WorkerSetup(StrictModel):
    """The first message to a worker."""

    model: ModelSettings
    learning: LearningSettings
    trunk_hash: str
    state_directory: Path
    camera_directories: dict[str, Path]


class WindowsReply(StrictModel):
    windows: list[str]


class ArrayReply(StrictModel):
    values: _Array
    """Empty if the window has no usable label."""


class TrainRequest(StrictModel):
    """Fit a camera's personal head. The reply is a `TrainingOutcome`."""

    kind: Literal["train"] = "train"
    camera: str


class LabelRequest(StrictModel):
    """Label every camera's frames with the large model. The reply is an empty `WindowsReply`."""

    kind: Literal["label"] = "label"


class WarmUpRequest(StrictModel):
    """Load the libraries, reading no sample. The reply is an empty `WindowsReply`."""

    kind: Literal["warm_up"] = "warm_up"


class WindowsRequest(StrictModel):
    kind: Literal["windows"] = "windows"


class PrototypesRequest(StrictModel):
    kind: Literal["prototypes"] = "prototypes"
    window: str
    weights: _Array


class GradientRequest(StrictModel):
    kind: Literal["gradient"] = "gradient"
    window: str
    weights: _Array
    alignment: tuple[float, _Array] | None = None
    """The fields of a `AlignmentTerm`."""


class ErrorsRequest(StrictModel):
    kind: Literal["errors"] = "errors"
    window: str
    weights: _Array
    """(models, size)."""


Request = (
    TrainRequest
    | LabelRequest
    | WarmUpRequest
    | WindowsRequest
    | PrototypesRequest
    | GradientRequest
    | ErrorsRequest
)
REQUEST_ADAPTER: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="kind")])


class TrainerProcess:
    """The worker runs inside `with`, and is killed once `get_blocking_reason` returns a reason."""

    def __init__(self, setup: WorkerSetup, get_blocking_reason: Callable[[], str | None]) -> None:
        self._unsent_setup: WorkerSetup | None = setup
        self._get_blocking_reason, self._stop = get_blocking_reason, threading.Event()
        self.interruption_reason: str | None = None

    def __enter__(self) -> Self:
        self._child = WorkerProcess([sys.executable, "-m", "edge_agent.trainer.worker"], self._stop)
        self._watcher = threading.Thread(target=self._watch_resources, name="trainer", daemon=True)
        self._watcher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._child.close()
        self._watcher.join()

    def send_request[Reply: StrictModel](self, request: Request, reply_type: type[Reply]) -> Reply:
        """Return the worker's reply. Raises `WorkerProcessError` if the worker fails."""
        setup, self._unsent_setup = self._unsent_setup, None
        if setup:
            self._child.send(setup.model_dump(mode="json"), _SEND_TIMEOUT_S)
        # Python mode keeps NaN, which marks a missing prototype.
        self._child.send(request.model_dump(), _SEND_TIMEOUT_S)
        return reply_type.model_validate(self._child.receive(_JOB_TIMEOUT_S)[0]["reply"])

    def _watch_resources(self) -> None:
        while not self._stop.wait(_POLL_INTERVAL_S):
            if reason := self._get_blocking_reason():
                self.interruption_reason = reason
                self._stop.set()
