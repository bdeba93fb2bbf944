"""The aggregator's learning rule. It sees only noised sums, so it cannot affect privacy."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import override

import numpy as np
from pydantic import Field, model_validator

from edge_agent.common.arrays import Floats
from edge_agent.common.schema import StrictModel, parse_settings
from edge_agent.errors import UserError
from edge_agent.federation.algorithms.base import AlgorithmConfig
from edge_agent.federation.protocol import ProtocolError
from edge_agent.federation.randomness import Integers
from edge_agent.federation.round_config import (
    COUNT_SCALE,
    MAX_MODEL_SIZE,
    MAX_ROUNDS,
    LocalStepConfig,
    ModelSpec,
    RoundConfig,
)
from edge_agent.federation.secure_aggregation.cohort import MIN_COHORT
from edge_agent.federation.settings import PrivacyBudget
from edge_agent.federation.update_strategies import (
    ErrorEstimate,
    EvaluationStrategy,
    LocalStepStrategy,
    select_strategy,
)
from edge_aggregator.secure_aggregation import CohortSum

# An idle fleet passes one test in 50 million, and makes at most 30 tests a count round.
_CERTAINTY_SIGMAS = 5.5
_MAX_COUNT_ROUNDS = 30
_MAX_COUNTED_WINDOWS = 1 << 24
# The noise in each element of the mean gradient at which half the step does best.
_HALF_STEP_NOISE = 0.1
# Leaves room for rounding between the aggregator's idea of a budget and a camera's.
_BUDGET_USED = 1 - 1e-9


class TrainingSettings(PrivacyBudget, AlgorithmConfig):
    rounds: int = Field(default=20, ge=1, le=MAX_ROUNDS)
    min_windows: int = Field(default=50, ge=1)
    """A run needs this many new windows, and also a count that noise cannot explain."""
    step: float = Field(default=0.2, gt=0)
    """Without noise. It shrinks as the noise grows against the number of windows."""
    momentum: float = Field(default=0.5, ge=0, lt=1)
    clip: float = Field(default=0.0, ge=0)
    """A longer gradient counts as if it had this length. At 0, all count the same."""
    layers: tuple[str, ...] = ()
    """The layers that train. Empty means all."""
    keep: float = Field(default=0.5, gt=0, le=1)
    """The fraction of those layers' parameters that a round sends."""
    max_values: int = Field(default=16_384, ge=1, le=MAX_MODEL_SIZE)
    value_bits: int = Field(default=8, ge=2, le=16)

    @model_validator(mode="after")
    def _check_rule(self) -> "TrainingSettings":
        self.check_privacy_support(private=self.epsilon < math.inf)
        if self.algorithm != "fedavg" and self.local_epochs == 1:
            raise ValueError(
                f"with one local step {self.algorithm} is fedavg; set local_epochs to 2 or more"
            )
        return self


@dataclass
class RunState:
    name: bytes
    settings: TrainingSettings
    weights: Floats
    """After the count round of a run with local steps, the algorithm's whole state."""
    velocity: Floats
    summed: Floats
    """The sum of the weights after each step in the run's second half."""
    steps_summed: int = 0
    round: int = 0
    """The next round. 0 is the count round."""
    windows: float = 0.0
    cameras: int = MIN_COHORT
    evaluates: bool = False
    """Whether an evaluation round follows the training rounds."""
    participants: list[str] = field(default_factory=list)
    """The hexadecimal keys of the devices whose uploads entered a training round's sum."""

    @property
    def round_count(self) -> int:
        return self.settings.rounds + self.evaluates

    @property
    def is_evaluating(self) -> bool:
        return self.round > self.settings.rounds


class RunReport(StrictModel):
    """What the aggregator knows of the run that made a version."""

    participants: list[str]
    epsilon: float | None
    """What the run asked of each window. None means no noise."""
    delta: float
    errors: ErrorEstimate | None


def _compute_step_size(settings: TrainingSettings, noise: float) -> float:
    return settings.step / (1 + noise / _HALF_STEP_NOISE)


class _GradientRule:
    """The server's half of `GradientStrategy`: SGD with momentum on the noised mean gradient."""

    def __init__(self, run: RunState) -> None:
        self.run, self.keep_fraction = run, run.settings.keep

    def build_local_config(self) -> LocalStepConfig | None:
        return None

    def init_state(self, config: RoundConfig) -> None:
        """Turn `run.weights` into the state of the first training round, which is `config`."""

    def apply_sum(self, config: RoundConfig, total: Integers, variance: int) -> Floats:
        """Advance the run by the cohorts' `total`, and return the model's new weights."""
        run, codec, settings = self.run, config.codec, self.run.settings
        mean = codec.decode(total) / run.windows
        # A mean of clipped gradients has a norm of at most 1. Beyond that and the noise, the
        # window count was too low or a camera sent invalid values.
        noise_std = math.sqrt(variance) / codec.scale / run.windows
        max_norm = 1 + 2 * noise_std * math.sqrt(codec.values)
        mean *= max_norm / max(max_norm, float(np.linalg.norm(mean)))
        # A sparse round updates fewer parameters, so each must move further.
        mean *= math.sqrt(sum(stop - start for start, stop in codec.spans) / codec.values)
        run.velocity = (settings.momentum * run.velocity + mean).astype(np.float32)
        step_size = _compute_step_size(settings, noise_std)
        run.weights = (run.weights - step_size * run.velocity).astype(np.float32)
        return run.weights


class _LocalStepRule(_GradientRule):
    """The server's half of `LocalStepStrategy`."""

    def __init__(self, run: RunState) -> None:
        self.run, self.keep_fraction = run, 1

    @override
    def build_local_config(self) -> LocalStepConfig:
        run, settings = self.run, self.run.settings
        window_count = max(run.windows, run.cameras)
        noise_std = math.sqrt(run.cameras * run.round_count / (2 * settings.rho)) / window_count
        # A round moves as far as one gradient step with momentum would.
        distance = _compute_step_size(settings, noise_std) / (1 - settings.momentum)
        return LocalStepConfig(
            **settings.model_dump(include=set(AlgorithmConfig.model_fields)),
            learning_rate=distance / settings.local_epochs,
            mean_window_count=window_count / run.cameras,
        )

    @override
    def init_state(self, config: RoundConfig) -> None:
        self.run.weights = LocalStepStrategy(config).init_state(self.run.weights)

    @override
    def apply_sum(self, config: RoundConfig, total: Integers, variance: int) -> Floats:
        strategy = LocalStepStrategy(config)
        self.run.weights = strategy.aggregate_uploads(self.run.weights, total)
        return strategy.get_weights(self.run.weights)


def _select_rule(run: RunState) -> _GradientRule:
    return _LocalStepRule(run) if run.settings.local_epochs > 1 else _GradientRule(run)


@dataclass
class ServerStrategy:
    """One model and its run. A round is `build_round_config`, a sum, then `apply_round_result`."""

    shape: ModelSpec
    weights: Floats
    evidence: float = 0.0
    """Roughly how many windows stand behind `weights`, with older ones discounted."""
    window_counts: list[tuple[float, float]] = field(default_factory=list)
    """The count and variance of each count round since the last run or recount. None overlap."""
    run: RunState | None = None
    report: RunReport | None = None
    """Of the run that has just made `weights`."""

    @classmethod
    def create_untrained(cls, shape: ModelSpec) -> "ServerStrategy":
        return cls(shape, np.zeros(shape.size, np.float32))

    def start_run(self, settings: TrainingSettings, *, evaluates: bool = False) -> None:
        """Start a run at its count round. Raises `UserError` if `settings` do not fit the model."""
        zeros = np.zeros_like(self.weights)
        self.run = RunState(secrets.token_bytes(16), settings, self.weights, zeros, zeros)
        self.run.evaluates = evaluates and settings.rounds < MAX_ROUNDS
        try:
            changes = {"round": 1, "local": _select_rule(self.run).build_local_config()}
            values = self.build_round_config(0).model_dump() | changes
            config = parse_settings(RoundConfig, values, "training")
            select_strategy(config).compute_sigma(MIN_COHORT)
        except (UserError, ProtocolError) as error:
            self.run = None
            raise UserError(str(error)) from None

    def start_training_rounds(self, window_count: float, camera_count: int) -> None:
        """Advance the run from its count round to round 1."""
        assert self.run
        self.run.round, self.run.windows, self.run.cameras = 1, window_count, camera_count
        _select_rule(self.run).init_state(self.build_round_config(0))

    def build_round_config(self, roster_number: int, seed: bytes | None = None) -> RoundConfig:
        """Return the next round's config. `seed` selects its public mask and rotation."""
        assert self.run
        run, settings, rule = self.run, self.run.settings, _select_rule(self.run)
        spans = self._compute_spans(settings.layers)
        trainable_count = sum(spans[1::2]) - sum(spans[::2])
        return RoundConfig(
            run=run.name,
            round=run.round,
            rounds=run.round_count,
            rho=settings.rho * _BUDGET_USED,
            max_windows=math.ceil(4 * run.windows) if run.round else _MAX_COUNTED_WINDOWS,
            trunk=self.shape.trunk,
            size=self.shape.size,
            spans=spans,
            values=min(settings.max_values, math.ceil(rule.keep_fraction * trainable_count)),
            value_bits=settings.value_bits,
            clip=settings.clip,
            seed=seed or secrets.token_bytes(32),
            roster_number=roster_number,
            recount=self._needs_recount,
            local=rule.build_local_config() if run.round and not run.is_evaluating else None,
            evaluation=run.is_evaluating,
        )

    def get_round_state(self) -> Floats:
        """Return what the cameras receive with the next round's config."""
        assert self.run
        if self.run.is_evaluating:
            return np.concatenate([self.weights, self._compute_next_weights(self.run)])
        return self.run.weights

    @property
    def _needs_recount(self) -> bool:
        """The noise of many count rounds would permanently hide a low rate of new labels."""
        return len(self.window_counts) >= _MAX_COUNT_ROUNDS

    def _compute_spans(self, chosen: Sequence[str]) -> tuple[int, ...]:
        names = [name for name, _ in self.shape.layers]
        if unknown := set(chosen) - set(names):
            raise UserError(f"no layer is called `{min(unknown)}`; choose from {', '.join(names)}")
        edges = [0, *accumulate(size for _, size in self.shape.layers)]
        trained = (index for index, name in enumerate(names) if name in (chosen or names))
        return tuple(edge for index in trained for edge in edges[index : index + 2])

    def apply_round_result(self, config: RoundConfig, sums: Sequence[CohortSum]) -> bool:
        """Apply the cohorts' `sums`, and return whether that completed a new model.

        Without sums, a training round is skipped and a count round is repeated. `run` becomes None
        after the last round, or if the count round finds too few windows.
        """
        run = self.run
        assert run
        if config.is_count_round:
            if sums:
                self._evaluate_window_count(run, sums)
            return False
        total = np.sum([part.total for part in sums], axis=0)
        variance = sum(part.variance for part in sums)
        if config.evaluation:
            strategy = EvaluationStrategy(config)
            return self.finish_run(strategy.estimate_errors(total, variance) if sums else None)
        if sums:
            self.window_counts = []
            device_keys = {key.hex() for part in sums for key in part.device_keys}
            run.participants = sorted(device_keys.union(run.participants))
            weights = _select_rule(run).apply_sum(config, total, variance)
            if 2 * config.round > run.settings.rounds:
                run.summed = run.summed + weights
                run.steps_summed += 1
        run.round += 1
        has_evaluation = run.evaluates and run.steps_summed > 0
        return run.round > run.settings.rounds and not has_evaluation and self.finish_run()

    def _evaluate_window_count(self, run: RunState, sums: Sequence[CohortSum]) -> None:
        count = sum(int(part.total[0]) for part in sums) / COUNT_SCALE
        variance = sum(part.variance for part in sums) / COUNT_SCALE**2
        earlier_counts = () if self._needs_recount else self.window_counts
        self.window_counts = [*earlier_counts, (count, variance)]
        # Labels may span one day or many, so test every suffix of the counts.
        counts, variances = np.cumsum(np.reshape(self.window_counts[::-1], (-1, 2)), axis=0).T
        thresholds = np.maximum(run.settings.min_windows, _CERTAINTY_SIGMAS * np.sqrt(variances))
        if (counts >= thresholds).any():
            # Select the suffix with the highest lower confidence bound.
            lower_bounds = counts - 2 * np.sqrt(variances)
            best_index = np.where(counts >= thresholds, lower_bounds, -np.inf).argmax()
            camera_count = sum(part.survivors for part in sums)
            self.start_training_rounds(float(counts[best_index]), camera_count)
        else:
            self.run = None

    def _compute_next_weights(self, run: RunState) -> Floats:
        # Weight the run by its windows: a small run is mostly noise next to an established model.
        gain = run.windows / (self.evidence / 2 + run.windows)
        change = run.summed / run.steps_summed - self.weights
        return (self.weights + gain * change).astype(np.float32)

    def finish_run(self, errors: ErrorEstimate | None = None) -> bool:
        """End the run now. Return whether it got far enough to make a new model."""
        run, self.run = self.run, None
        if not run or not run.steps_summed:
            return False
        self.weights = self._compute_next_weights(run)
        self.evidence = self.evidence / 2 + run.windows
        epsilon = run.settings.epsilon
        self.report = RunReport(
            participants=run.participants,
            epsilon=epsilon if epsilon < math.inf else None,
            delta=run.settings.delta,
            errors=errors,
        )
        return True
