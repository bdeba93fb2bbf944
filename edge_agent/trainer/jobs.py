"""The trainer worker's handler for each request of `protocol`."""

import logging
import time
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from edge_agent.common.schema import StrictModel
from edge_agent.engines.bundle import Bundle
from edge_agent.engines.head_space import HeadSpace
from edge_agent.engines.model import CrowdModel
from edge_agent.engines.settings import ModelSettings
from edge_agent.errors import UserError
from edge_agent.federation.algorithms.base import AlignmentTerm
from edge_agent.trainer.camera_store import CameraTrainingStore
from edge_agent.trainer.personalization import train_camera
from edge_agent.trainer.protocol import (
    ArrayReply,
    ErrorsRequest,
    LabelRequest,
    PrototypesRequest,
    Request,
    TrainRequest,
    WarmUpRequest,
    WindowsReply,
    WindowsRequest,
    WorkerSetup,
)
from edge_agent.trainer.samples import Sample

if TYPE_CHECKING:
    from edge_agent.trainer.fit import Objective

_MAX_CACHED_CELLS = 600_000
"""Bounds memory. Frames beyond it are reloaded in each round, with the same result."""

logger = logging.getLogger(__name__)


def open_stores(setup: WorkerSetup, settings: ModelSettings) -> dict[str, CameraTrainingStore]:
    """Return each camera's store. The trunk loads only for features that are not cached."""
    space = HeadSpace(Bundle.open(settings.bundle))
    if space.trunk_hash != setup.trunk_hash:
        raise UserError("the model was replaced while the agent ran; restart the agent")
    load_model = cache(lambda: CrowdModel(settings.to_cpu_trunk_settings()))
    return {
        camera: CameraTrainingStore(
            setup.state_directory,
            directory,
            setup.learning,
            space,
            lambda image: load_model().compute_features(image),
        )
        for camera, directory in setup.camera_directories.items()
    }


class RequestHandler:
    """No window's data affects whether, or what, another window contributes."""

    def __init__(self, stores: Mapping[str, CameraTrainingStore], settings: ModelSettings) -> None:
        self._stores, self._model_settings = stores, settings
        self._windows: dict[str, tuple[CameraTrainingStore, list[Sample]]] = {}
        self._objectives: dict[tuple[Sample, int], Objective] = {}
        self._cached_cell_count = 0

    def handle_request(self, request: Request) -> StrictModel:
        if isinstance(request, TrainRequest):
            return train_camera(self._stores[request.camera])
        if isinstance(request, LabelRequest):
            for store in self._stores.values():
                store.label_with_model(self._model_settings.threads)
            return WindowsReply(windows=[])
        # Imported here, since a camera may train without torch.
        from edge_agent.trainer import fit

        if isinstance(request, WarmUpRequest):
            return WindowsReply(windows=[])
        if isinstance(request, WindowsRequest):
            return WindowsReply(windows=self._index_windows())
        if not (objectives := self._load_window(request.window)):
            return ArrayReply(values=np.empty(0, np.float32))
        if isinstance(request, PrototypesRequest):
            return ArrayReply(values=fit.compute_prototypes(objectives, request.weights))
        if isinstance(request, ErrorsRequest):
            return ArrayReply(values=fit.compute_count_errors(objectives, request.weights))
        alignment = AlignmentTerm(*request.alignment) if request.alignment else None
        return ArrayReply(values=fit.compute_gradient(objectives, request.weights, alignment))

    def _index_windows(self) -> list[str]:
        self._windows = {}
        for camera, store in self._stores.items():
            # Older frames are all labelled, so the labelling order cannot affect a round.
            cutoff_time_s = time.time() - store.settings.train_every_h * 3600
            for sample in store.list_trainable_samples():
                if sample.corrected or sample.kept_s <= cutoff_time_s:
                    window = f"{camera}/{sample.window}"
                    self._windows.setdefault(window, (store, []))[1].append(sample)
        return list(self._windows)

    def _load_window(self, window: str) -> list["Objective"]:
        if window not in self._windows:
            self._index_windows()
        try:
            store, samples = self._windows[window]
            return list(filter(None, (self._load_objective(store, sample) for sample in samples)))
        except (KeyError, UserError, OSError) as error:
            logger.warning("Window %s is left out of this round: %s", window, error)
            return []

    def _load_objective(self, store: CameraTrainingStore, sample: Sample) -> "Objective | None":
        from edge_agent.trainer.fit import Objective

        try:
            key = sample, sample.label_file.stat().st_mtime_ns
        except FileNotFoundError:
            return None
        if objective := self._objectives.get(key):
            return objective
        if not (example := store.load_example(sample)):
            return None
        objective = Objective(store.space, example)
        if self._cached_cell_count < _MAX_CACHED_CELLS:
            self._objectives[key] = objective
            self._cached_cell_count += example.features[..., 0].size
        return objective
