"""Schedules training runs, one for each model spec with enough cameras online."""

import asyncio
import copy
import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from edge_agent.errors import UserError
from edge_agent.federation.protocol import ProtocolError, encode_weights, pb
from edge_agent.federation.round_config import ModelSpec
from edge_agent.federation.secure_aggregation.cohort import MIN_COHORT, split_into_cohorts
from edge_aggregator.registry import DeviceRegistry
from edge_aggregator.secure_aggregation import CohortSum, Phase, RoundAbortedError, run_secure_sum
from edge_aggregator.store import ModelTrainingState, RoundRecord
from edge_aggregator.strategy import ServerStrategy

logger = logging.getLogger(__name__)
_POLL_S = 0.1
_LAST_RETRY_S = 600


class RoundScheduler:
    """Starts, resumes and rolls back the runs of each model."""

    def __init__(self, registry: DeviceRegistry) -> None:
        self._registry, self._sessions = registry, registry.sessions
        self._settings, self._store = registry.settings, registry.store
        self._metrics = registry.metrics
        self.states = self._store.load_states()
        self._tasks: dict[ModelSpec, asyncio.Task[None]] = {}
        for state in self.states.values():
            self._broadcast_model(state)

    def build_model_message(self, shape: ModelSpec) -> pb.ToCamera:
        state = self.states.get(shape) or ModelTrainingState(ServerStrategy.create_untrained(shape))
        weights = encode_weights(state.training.weights)
        rollback = pb.Signed.FromString(state.rollback) if state.rollback else None
        return pb.ToCamera(
            model=pb.Model(version=state.version, weights=weights, rollback=rollback)
        )

    def get_next_run_time(self, state: ModelTrainingState) -> float:
        """Return the Unix time at which `state` is next due."""
        return state.start_time_s + 3600 * self._settings.every_h if state.start_time_s else 0

    def _list_ready_states(self) -> list[ModelTrainingState]:
        counts = Counter(session.shape for session in self._sessions.by_key.values())
        shapes = [shape for shape, count in counts.items() if count >= MIN_COHORT]
        for shape in set(shapes) - self.states.keys():
            self.states[shape] = ModelTrainingState(ServerStrategy.create_untrained(shape))
        return [self.states[shape] for shape in shapes]

    def start_due_runs(self) -> None:
        """Start or resume the runs that are due. Raises what stopped an earlier one."""
        for shape in [shape for shape, task in self._tasks.items() if task.done()]:
            self._tasks.pop(shape).result()
        for state in self._list_ready_states():
            shape = state.training.shape
            is_due = state.training.run or time.time() >= self.get_next_run_time(state)
            if is_due and shape not in self._tasks:
                self._tasks[shape] = asyncio.create_task(self._execute_run(state))

    def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def start_now(self) -> str:
        if not (states := self._list_ready_states()):
            raise ProtocolError(f"a run needs {MIN_COHORT} cameras online with the same trunk")
        if all(state.training.run for state in states):
            return "A run is already under way."
        for state in states:
            if not state.training.run:
                state.start_time_s = 0
                self._store.save_state(state)
        wait = f"after at most {self._settings.gather_s:g} s for cameras that are offline"
        return f"A run starts {wait}. It goes ahead if its census finds enough new labels."

    def roll_back(self, trunk: str, version: int | None, command: pb.Signed) -> str:
        """Serve `version`, or else the current one's parent, for the hash prefix `trunk`.

        Cameras receive the owner's signed `command` with every later model, and so withdraw the
        models that rest on other versions.
        """
        states = [state for shape, state in self.states.items() if shape.trunk.startswith(trunk)]
        if len(states) != 1:
            names = ", ".join(shape.trunk[:12] for shape in self.states)
            raise ProtocolError(
                f"name one of {names} with --trunk" if names else "no model is trained"
            )
        (state,) = states
        shape = state.training.shape
        versions = self._store.list_versions(shape)
        if version is None:
            if not state.version:
                raise ProtocolError("the shipped model is already the current version")
            version = versions[state.version].parent
        if version and version not in versions:
            raise ProtocolError(f"there is no version {version}; the latest is {len(versions)}")
        if task := self._tasks.pop(shape, None):
            task.cancel()
        window_counts = state.training.window_counts
        state.training, state.version = self._store.load_model(shape, version), version
        state.training.window_counts = window_counts
        state.rollback = command.SerializeToString()
        self._store.save_state(state)
        self._broadcast_model(state)
        return f"Version {version} is current. Each camera returns to it when it is next online."

    def _broadcast_model(self, state: ModelTrainingState) -> None:
        shape = state.training.shape
        self._metrics.model_version.labels(shape.trunk[:12]).set(state.version)
        message = self.build_model_message(shape)
        for session in self._sessions.list_online(shape):
            session.send(message)

    async def _execute_run(self, state: ModelTrainingState) -> None:
        shape = state.training.shape
        deadline_s = time.monotonic() + self._settings.gather_s
        while time.monotonic() < deadline_s and any(
            camera.trunk in (None, shape.trunk) and camera.device_key not in self._sessions.by_key
            for camera in self._registry.list_enrolled_devices()
        ):
            await asyncio.sleep(_POLL_S)
        if not state.training.run:
            state.start_time_s = time.time()
            try:
                state.training.start_run(self._settings.training, evaluates=True)
            except UserError as error:
                self._record_round(state, 0, [], [], time.monotonic(), f"not started: {error}")
                return
            self._store.save_state(state)
        retry_s = 1
        while state.training.run and len(self._sessions.list_online(shape)) >= MIN_COHORT:
            if await self._run_round_attempt(state):
                retry_s = 1
            else:
                await asyncio.sleep(retry_s)
                retry_s = min(2 * retry_s, _LAST_RETRY_S)

    async def _run_round_attempt(self, state: ModelTrainingState) -> bool:
        start_time_s, training, run = time.monotonic(), state.training, state.training.run
        assert run
        config = training.build_round_config(self._registry.roster.number)
        sessions = self._sessions.list_online(training.shape)
        device_keys = [session.device_key for session in sessions]
        random.shuffle(device_keys)
        spent = False

        def persist_spent_round() -> None:
            # Cameras are about to use up a release. After a crash, go on from the next round,
            # or repeat the last, so that its model is still made.
            nonlocal spent
            if not spent:
                spent, skipped = True, copy.deepcopy(state)
                if not skipped.training.apply_round_result(config, []):
                    self._store.save_state(skipped)

        weights, roster = encode_weights(training.get_round_state()), self._registry.roster
        cohorts = split_into_cohorts(device_keys)
        attempts = (run_secure_sum(config, weights, cohort, roster) for cohort in cohorts)
        results = await asyncio.gather(
            *(self._run_phases(a, persist_spent_round, config.pass_count) for a in attempts)
        )
        sums = [result for result in results if isinstance(result, CohortSum)]
        # An evaluation that the cameras decline must not withhold the model.
        new_model = (spent or config.evaluation) and training.apply_round_result(config, sums)
        if not sums:
            outcome = f"aborted: {results[0]}"
        elif config.is_count_round:
            outcome = f"about {run.windows:.0f} new windows" if training.run else "too few labels"
        else:
            outcome = "evaluated" if config.evaluation else "summed"
        windows = run.windows if new_model else None
        self._record_round(state, config.round, device_keys, sums, start_time_s, outcome, windows)
        return bool(sums)

    async def _run_phases(
        self, phases: Iterator[Phase], before_upload: Callable[[], None], pass_count: int
    ) -> CohortSum | RoundAbortedError:
        try:
            while True:
                phase, timeout_s = next(phases), self._settings.deadline_s
                if phase.name == "upload":
                    before_upload()
                    timeout_s = self._settings.upload_deadline_s * pass_count
                await self._sessions.run_phase(phase, timeout_s)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        except RoundAbortedError as error:
            return error

    def _record_round(
        self,
        state: ModelTrainingState,
        number: int,
        device_keys: Sequence[bytes],
        sums: Sequence[CohortSum],
        start_time_s: float,
        outcome: str,
        model_windows: float | None = None,
    ) -> None:
        trunk, seconds = state.training.shape.trunk, time.monotonic() - start_time_s
        survivors = sum(part.survivors for part in sums)
        record = RoundRecord(
            time.time(), trunk, number, len(device_keys), survivors, seconds, outcome
        )
        self._store.save_state(state, record, model_windows)
        self._metrics.rounds.labels("summed" if sums else "aborted").inc()
        self._metrics.round_seconds.observe(seconds)
        step = f"Round {number}" if number else "Census"
        logger.info("%s, %d of %d cameras: %s", step, survivors, len(device_keys), outcome)
        if model_windows is not None:
            logger.info("Model version %d goes to the cameras", state.version)
            self._broadcast_model(state)
