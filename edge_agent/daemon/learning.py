"""Stores frames at a fixed interval, and activates heads that pass the reference check."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from weakref import WeakKeyDictionary

from edge_agent.analytics.camera import CameraPipeline
from edge_agent.common.arrays import Floats, Image
from edge_agent.daemon.config import Config
from edge_agent.daemon.sample_rotations import add_rotation, read_rotations
from edge_agent.engines.head_space import HeadSpace
from edge_agent.errors import UserError
from edge_agent.outputs.status import StatusProvider
from edge_agent.trainer.camera_store import CameraTrainingStore
from edge_agent.trainer.protocol import WorkerSetup
from edge_agent.trainer.samples import Sample, SampleStore
from edge_agent.trainer.scheduler import ResourceMonitor, TrainingScheduler

_TICK_S = 0.25
_EXPIRE_EVERY_S = 60.0
_STEADY_S = 3600.0
"""People's labels expire only by a clock that has run this long without a jump."""
_log = logging.getLogger(__name__)


class _StoreMap(Mapping[str, CameraTrainingStore]):
    """Iterates over the running cameras. A removed one still resolves, for its queued training."""

    def __init__(
        self, cameras: Mapping[str, object], create_store: Callable[[str], CameraTrainingStore]
    ) -> None:
        self._cameras, self._get_store = cameras, cache(create_store)

    def __getitem__(self, name: str) -> CameraTrainingStore:
        return self._get_store(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._cameras)

    def __len__(self) -> int:
        return len(self._cameras)


class LearningService:
    """Run `run_maintenance_loop` and `schedule.run` on separate threads."""

    def __init__(
        self,
        config: Config,
        device: StatusProvider,
        features: Callable[[Image], Floats],
        stopping: threading.Event,
    ) -> None:
        self._config, self._device, self._stopping = config, device, stopping
        space = HeadSpace(device.model.bundle)
        self.stores = _StoreMap(
            device.cameras,
            lambda name: CameraTrainingStore(
                config.state_dir, config.camera_dir(name), config.learning, space, features
            ),
        )
        self._setup = setup = WorkerSetup(
            model=device.model.settings,
            learning=config.learning,
            trunk_hash=space.trunk_hash,
            state_directory=config.state_dir,
            camera_directories={},
        )
        self.resource_monitor = ResourceMonitor(config.learning, lambda: device.has_active_alert)
        self.schedule = TrainingScheduler(self.stores, setup, self.resource_monitor, stopping)
        self._errors: dict[tuple[str, str], str] = {}
        self._loaded = WeakKeyDictionary[CameraPipeline, object]()
        self._sampled_s: dict[str, float] = {}
        self._warned_s: dict[str, float] = {}
        self._is_clock_stable = False
        self._update_lock = threading.Lock()
        self.update_cameras()

    @property
    def problem(self) -> str | None:
        return next(iter(self._errors.copy().values()), self.schedule.problem)

    def update_cameras(self) -> None:
        """Follow added and removed cameras, and load each camera's head if it has changed."""
        with self._update_lock:
            names, directories = set(self._device.cameras), self._setup.camera_directories
            directories.update({name: self._config.camera_dir(name) for name in self.stores})
            for name in directories.keys() - names:
                if not self.schedule.get_activity(name):
                    del directories[name]
            for key in self._errors.copy():
                if key[0] not in names:
                    self._errors.pop(key, None)
            self._run_for_each_camera(self._load_head)

    def record_rotation(self, name: str, degrees: int) -> None:
        """Record that the camera was rotated clockwise by `degrees` after its stored frames."""
        try:
            sample_names = [sample.name for sample in self.stores[name].samples.list_samples()]
            add_rotation(self._config.camera_dir(name), sample_names, degrees)
        except (UserError, OSError) as error:
            message = f"{name}: masks may be misplaced on the frames stored so far ({error})"
            self._errors[name, "record_rotation"] = message
            _log.warning("%s", message)

    def read_rotation(self, name: str, sample: Sample) -> int:
        """Return the clockwise degrees from `sample`'s orientation to the camera's current one."""
        return read_rotations(self._config.camera_dir(name)).get(sample.name, 0)

    def save_frame(self, camera: CameraPipeline) -> Sample:
        """Store the newest frame, privacy masks applied. Raises `UserError`."""
        if not self._config.learning.keep_frames:
            raise UserError("frames are not kept; set keep_frames = true under [learning]")
        if camera.state.scene.heat_only:
            raise UserError("this camera keeps no pixels; switch off its heat_only")
        if not (result := camera.state.result):
            raise UserError("the camera has no image now; try again when it is back")
        samples, max_pixels = self.stores[camera.id].samples, self._config.model.max_pixels
        return samples.save_frame(result.image, max_pixels, self._device.clock.now())

    def run_maintenance_loop(self) -> None:
        expired_s, unsteady_s = -math.inf, time.monotonic()
        every_s = min(_EXPIRE_EVERY_S, self._config.learning.sample_every_s)
        while not self._stopping.wait(_TICK_S):
            self.update_cameras()
            if self._device.clock.problem:
                unsteady_s = time.monotonic()
                continue
            if self._config.learning.keep_frames:
                self._run_for_each_camera(self._sample_frame)
            if time.monotonic() - expired_s > every_s:
                expired_s = time.monotonic()
                self._is_clock_stable = expired_s - unsteady_s > _STEADY_S
                self._run_for_each_camera(self._expire_samples)
                self.expire_removed_cameras()

    def expire_removed_cameras(self) -> None:
        """Apply the retention to the directories of cameras that are no longer configured."""
        for directory in self._config.state_dir.glob("cameras/*/"):
            if directory.name not in self._device.cameras:
                try:
                    self._expire_store(
                        directory.name, SampleStore(directory, self._config.learning)
                    )
                except OSError as error:
                    _log.warning("%s: frames did not expire: %s", directory, error)

    def _run_for_each_camera(
        self, work: Callable[[CameraPipeline, CameraTrainingStore], bool]
    ) -> None:
        """Call `work`, which returns whether it acted. An error persists until it succeeds."""
        for name, camera in self._device.cameras.items():
            key = name, work.__name__
            try:
                if work(camera, self.stores[name]):
                    self._errors.pop(key, None)
            except (UserError, OSError) as error:
                if key not in self._errors:
                    _log.warning("%s: %s", name, error)
                self._errors[key] = f"{name}: {error}"

    def _load_head(self, camera: CameraPipeline, store: CameraTrainingStore) -> bool:
        path = store.heads.path
        status = path.stat() if path.exists() else None
        file_version = status and (status.st_ino, status.st_mtime_ns)
        if self._loaded.get(camera) == file_version:
            return False
        self._loaded[camera] = file_version
        camera.head = store.load_live_head()  # The frame loop reads it once a frame.
        if notice := store.get_retirement_notice():
            _log.warning("%s: %s", camera.id, notice)
        return True

    def _sample_frame(self, camera: CameraPipeline, store: CameraTrainingStore) -> bool:
        sampled_s = self._sampled_s.get(camera.id, -math.inf)
        due = time.monotonic() - sampled_s >= store.settings.sample_every_s
        result = camera.state.result
        if not (due and result and result.is_complete) or camera.state.scene.heat_only:
            return False
        self._sampled_s[camera.id] = time.monotonic()
        self.save_frame(camera)
        return True

    def _expire_samples(self, camera: CameraPipeline, store: CameraTrainingStore) -> bool:
        self._expire_store(camera.id, store.samples)
        return True

    def _expire_store(self, name: str, samples: SampleStore) -> None:
        now_s = self._device.clock.now()
        is_warning_due = now_s - self._warned_s.get(name, -math.inf) >= 86_400
        if is_warning_due and (warning := samples.describe_expiring_labels(now_s)):
            self._warned_s[name] = now_s
            _log.warning("%s: %s", name, warning)
        samples.delete_expired(now_s, corrected_too=self._is_clock_stable)
