"""Choose the next camera, run its frame through the engine, and pass the result to analytics."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from edge_agent.analytics.camera import CameraPipeline, PreparedFrame
from edge_agent.analytics.frame_rate import FrameSupply
from edge_agent.capture.source import Source
from edge_agent.common.arrays import Floats, Image
from edge_agent.daemon.inference import InferenceRunner, InferenceTask
from edge_agent.daemon.watchdog import ENGINE_HUNG, is_expired
from edge_agent.engines.model import CrowdModel
from edge_agent.engines.prediction import Prediction
from edge_agent.errors import UserError

PRIORITY_WEIGHT = 8
"""How many times as often a camera with a line, a motion rule or a live alert is counted."""
MAX_YIELD_S = 2.0
"""A camera that has waited this long goes before every priority camera that has not."""
DECODE_AHEAD_COUNT = 3
"""Cameras that decode ahead of the engine. The others only queue their packets."""
_IDLE_TIMEOUT_S = 0.05
_PAUSE_TIMEOUT_S = 10.0


@dataclass(frozen=True, eq=False)
class _Job:
    name: str
    frame: PreparedFrame
    task: InferenceTask | None
    """None if the frame needs no inference."""


def compute_urgency(waited_s: float, *, has_priority: bool) -> float:
    """Return a camera's rank in the queue for the engine: the highest goes first."""
    if waited_s > MAX_YIELD_S:
        return PRIORITY_WEIGHT * waited_s
    return (PRIORITY_WEIGHT if has_priority else 1) * waited_s


class FrameLoop:
    """Owns the engine. `wake` must be set whenever a source has a new frame or fault."""

    def __init__(
        self,
        model: CrowdModel,
        runner: InferenceRunner,
        cameras: Mapping[str, CameraPipeline],
        sources: Mapping[str, Source],
        wake: threading.Event,
    ) -> None:
        self._model, self._cameras, self._sources, self._wake = model, cameras, sources, wake
        self._runner = runner
        self._jobs: deque[_Job] = deque()
        self._engine_lock = threading.Lock()
        """The loop holds it while `_jobs` is not empty."""
        self._turnstile = threading.Lock()
        """Held while waiting for `_engine_lock`, so that the loop cannot starve another thread."""
        self._run_lock = threading.Lock()
        """The loop holds it except while it is paused."""
        self._pause_lock = threading.Lock()
        """Held by the thread that requests a pause, until the pause ends."""

    def run(self, stop: threading.Event, on_progress: Callable[[], None]) -> None:
        """Count frames until `stop` is set. `on_progress` is not called while the engine hangs."""
        self._run_lock.acquire()
        try:
            while not stop.is_set():
                if not self._jobs:
                    on_progress()
                    self._wait_while_paused()
                self._wake.clear()
                self._report_source_faults()
                if self._start_next_job():
                    continue
                if self._jobs and not ((task := self._jobs[0].task) and task.is_running()):
                    self._finish_oldest_job()
                    on_progress()
                else:
                    self._wake.wait(_IDLE_TIMEOUT_S)
        finally:
            self._run_lock.release()
            if self._jobs:
                self._engine_lock.release()

    @contextmanager
    def pause_counting(self) -> Iterator[None]:
        """Finish the frames in flight and block the loop, so that its cameras can be changed."""
        with self._pause_lock:
            self._wake.set()
            if not self._run_lock.acquire(timeout=_PAUSE_TIMEOUT_S):
                raise UserError(f"nothing was changed: {ENGINE_HUNG.message}")
            try:
                yield
            finally:
                self._run_lock.release()

    def compute_features(self, image: Image) -> Floats:
        """Return the trunk's features for `image`, between two frames. Any thread may call it."""
        with self._turnstile, self._engine_lock:
            return self._model.compute_features(image)

    def _wait_while_paused(self) -> None:
        if self._pause_lock.locked():
            self._run_lock.release()
            with self._pause_lock:
                self._run_lock.acquire()

    def _report_source_faults(self) -> None:
        for name, source in self._sources.items():
            # A frame in flight precedes the fault, and would otherwise end it.
            if (fault := source.fault) and all(job.name != name for job in self._jobs):
                self._cameras[name].report_fault(fault)

    def _start_next_job(self) -> bool:
        """Return False if no camera has a frame, or the engine can take no more."""
        names = self._sort_cameras_by_urgency()
        name = next((name for name in names if self._sources[name].has_frame), None)
        is_engine_requested = self._jobs and (self._turnstile.locked() or self._pause_lock.locked())
        if not name or is_engine_requested or len(self._jobs) >= self._runner.max_in_flight:
            self._schedule_decoding(names)
            return False
        if not (frame := self._sources[name].take_frame()):
            return False
        self._schedule_decoding(self._sort_cameras_by_urgency())
        supply = FrameSupply(
            self._sources[name].captured_count, self._sources[name].settings.max_fps
        )
        prepared, task = self._cameras[name].prepare_frame(frame, supply), None
        if not self._jobs:
            with self._turnstile:
                self._engine_lock.acquire()
        if prepared.needs_inference:
            try:
                task = self._runner.start_inference(prepared.image, prepared.head)
            except Exception as error:
                task = InferenceTask.from_error(error)
        self._jobs.append(_Job(name, prepared, task))
        return True

    def _finish_oldest_job(self) -> None:
        job = self._jobs.popleft()
        try:
            self._complete_job(job)
        finally:
            if not self._jobs:
                self._engine_lock.release()

    def _complete_job(self, job: _Job) -> None:
        camera = self._cameras[job.name]

        def predict(image: Image) -> Prediction:
            return self._runner.start_inference(image, job.frame.head).get_result()

        try:
            prediction = job.task.get_result() if job.task else None
        except Exception as error:
            # The other cameras, and the page that reports this, must keep running.
            camera.report_inference_error(error)
            return
        if is_expired(job.frame.arrived_s, self._sources[job.name]):
            camera.report_fault(ENGINE_HUNG)
        else:
            camera.complete_frame(job.frame, prediction, predict)

    def _sort_cameras_by_urgency(self) -> list[str]:
        """Return the names of the cameras, most urgent first."""
        now_s = time.monotonic()

        def get_urgency(name: str) -> float:
            state = self._cameras[name].state
            waited_s = now_s - self._sources[name].schedule.last_taken_s
            has_priority = bool(state.scene.lines or state.alerts or state.scene.has_motion_alerts)
            return compute_urgency(waited_s, has_priority=has_priority)

        return sorted(self._sources, key=get_urgency, reverse=True)

    def _schedule_decoding(self, ranked_names: list[str]) -> None:
        """Enable decoding for the network cameras that the engine will count next."""
        sources = [self._sources[name] for name in ranked_names]
        sources = [source for source in sources if source.settings.kind == "network"]
        sources.sort(key=lambda s: (not s.has_started_decoding, not s.is_decoding_due))
        for index, source in enumerate(sources):
            # With many cameras, the frames after the waiting one may never need decoding.
            source.replaces_waiting_frame = len(sources) <= DECODE_AHEAD_COUNT
            source.set_decoding_enabled(index < DECODE_AHEAD_COUNT)
