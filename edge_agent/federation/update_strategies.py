"""What a camera uploads in a round. `select_strategy` is the only branch on the kind of round."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from edge_agent.common.arrays import Floats
from edge_agent.federation.algorithms import ALGORITHMS
from edge_agent.federation.algorithms.base import (
    Arrays,
    GradientFunction,
    OptimizerConfig,
    flatten_arrays,
    unflatten_arrays,
)
from edge_agent.federation.local_steps import (
    GradientSource,
    WindowClient,
    compute_local_sigma,
    map_windows,
)
from edge_agent.federation.privacy.accountant import compute_noise_sigma
from edge_agent.federation.privacy.ledger import Ledger
from edge_agent.federation.privacy.noise import MAX_SIGMA, NoiseSource
from edge_agent.federation.protocol import ProtocolError
from edge_agent.federation.randomness import Integers
from edge_agent.federation.round_config import COUNT_SCALE, RoundConfig
from edge_agent.federation.secure_aggregation.cohort import MAX_COHORT, compute_threshold
from edge_agent.federation.secure_aggregation.packing import MAX_BITS

PROTOTYPE_SHAPE = (3, 1)
"""A camera's head is linear, so its prototypes are the mean logits at three density levels."""
_NOISE_HEADROOM_SIGMAS = 8
_FIXED_POINT_SCALE = 2.0**16
_FIXED_POINT_LIMIT = (1 << MAX_BITS - 1) // MAX_COHORT - 1
_MAX_WEIGHT_CHANGE = 1.0
"""A round of valid messages moves the weights by less than this norm."""


@dataclass(frozen=True)
class UpdateInputs:
    source: GradientSource
    windows: Sequence[str]
    """The windows that the ledger has charged for this round."""
    state: Floats
    """(state_size,): the server's state."""
    cohort_size: int
    memory: Arrays
    """The camera's state between the rounds of one run. A strategy may modify it."""
    noise: NoiseSource


class UpdateStrategy(ABC):
    """Size, cost and content of one round's upload. By default, a cohort shares the noise."""

    upload_length: int
    """The number of integers in an upload."""

    def __init__(self, config: RoundConfig) -> None:
        self.config, self.state_size = config, config.size
        self.sensitivity = math.sqrt(config.codec.max_square)
        """The largest L2 change of the integer sum when one window is added or removed."""
        self._max_window_value = config.codec.limit

    def charge_windows(self, ledger: Ledger, windows: Sequence[str]) -> list[str]:
        """Charge `windows` for this round, and return those that may contribute."""
        config = self.config
        # A window that is new late in a run keeps its budget for the whole of the next run.
        admit = 2 * (config.round - 1) < config.rounds
        return ledger.charge_round(
            windows, run=config.run, rho=config.release_rho, rounds=config.rounds, admit=admit
        )

    @abstractmethod
    def compute_update(self, inputs: UpdateInputs) -> Integers:
        """Return the (upload_length,) noised integers that secure aggregation masks."""

    def compute_sigma(self, cohort_size: int) -> int:
        """Return each camera's noise scale. Raises `ProtocolError` above `MAX_SIGMA`."""
        if (sigma := self._compute_required_sigma(cohort_size)) > MAX_SIGMA:
            raise ProtocolError(
                f"sigma={sigma} exceeds MAX_SIGMA={MAX_SIGMA}; "
                "lower value_bits, max_values or rounds"
            )
        return sigma

    def _compute_required_sigma(self, cohort_size: int) -> int:
        # Sufficient with the minimum number of survivors, one of which adds no noise.
        return compute_noise_sigma(
            rho=self.config.release_rho,
            sensitivity=self.sensitivity,
            cameras=compute_threshold(cohort_size) - 1,
            values=self.upload_length,
        )

    def compute_modulus_bits(self, cohort_size: int) -> int:
        """Return the bit width of each masked integer."""
        noise = _NOISE_HEADROOM_SIGMAS * self.compute_sigma(cohort_size) * math.sqrt(cohort_size)
        max_sum = self.config.max_windows * self._max_window_value + noise
        return min(MAX_BITS, math.ceil(max_sum).bit_length() + 1)


class WindowCountStrategy(UpdateStrategy):
    """Round 0: the noised number of new windows."""

    def __init__(self, config: RoundConfig) -> None:
        super().__init__(config)
        self.upload_length = 1
        self.sensitivity = self._max_window_value = COUNT_SCALE

    @override
    def charge_windows(self, ledger: Ledger, windows: Sequence[str]) -> list[str]:
        config = self.config
        # Repeated count rounds must leave a window most of its training rounds.
        reserve = 0.75 * config.training_rho
        return ledger.charge_count_round(
            windows, run=config.run, rho=config.release_rho, reserve=reserve, recount=config.recount
        )

    @override
    def compute_update(self, inputs: UpdateInputs) -> Integers:
        total = np.array([COUNT_SCALE * len(inputs.windows)], np.int64)
        return inputs.noise.add_noise(total, self.compute_sigma(inputs.cohort_size))


class GradientStrategy(UpdateStrategy):
    """The default: the sum of each window's clipped gradient at the global weights."""

    def __init__(self, config: RoundConfig) -> None:
        super().__init__(config)
        self.upload_length = config.values

    @override
    def compute_update(self, inputs: UpdateInputs) -> Integers:
        gradients = map_windows(
            inputs.windows,
            lambda window: inputs.source.compute_gradient(window, inputs.state),
            self.config.size,
        )
        total = self.config.codec.encode(gradients, inputs.noise.stream)
        return inputs.noise.add_noise(total, self.compute_sigma(inputs.cohort_size))


@dataclass(frozen=True)
class ErrorEstimate:
    """Noised means over a run's windows, in people. A margin is half of a 95% interval."""

    before: float
    after: float
    margin: float
    change_margin: float
    """Of `after` minus `before`, whose noise is smaller than that of either."""


class EvaluationStrategy(UpdateStrategy):
    """The sum of each window's count error with the previous weights and with the new ones.

    A window adds its presence, the mean of its two errors, and their difference. The difference
    is small, so it can have a tighter bound, and so less noise, than either error.
    """

    _BOUNDS = np.array([32, 64, 64])
    _CENTER = 4.0
    """The mean of the two errors is clipped to twice this, in people."""
    _MAX_CHANGE = 3.0

    def __init__(self, config: RoundConfig) -> None:
        super().__init__(config)
        self.state_size, self.upload_length = 2 * config.size, len(self._BOUNDS)
        self.sensitivity = float(np.linalg.norm(self._BOUNDS))
        self._max_window_value = int(self._BOUNDS.max())

    @override
    def compute_update(self, inputs: UpdateInputs) -> Integers:
        weights, total = inputs.state.reshape(2, -1), np.zeros(self.upload_length, np.int64)
        for errors in map_windows(
            inputs.windows, lambda window: inputs.source.compute_count_errors(window, weights), 2
        ):
            if np.isfinite(errors).all():
                before, after = errors.tolist()
                level = (before + after) / 2 / self._CENTER - 1
                row = np.clip([1, level, (after - before) / self._MAX_CHANGE], -1, 1)
                total += np.round(row * self._BOUNDS).astype(np.int64)
        return inputs.noise.add_noise(total, self.compute_sigma(inputs.cohort_size))

    def estimate_errors(self, total: Integers, variance: int) -> ErrorEstimate | None:
        """Decode the cohorts' `total`. Return None if noise could explain its number of windows."""
        window_count = total[0] / self._BOUNDS[0]
        stds = math.sqrt(variance) / self._BOUNDS
        if window_count <= 2 * stds[0]:
            return None
        _, level, change = means = total / self._BOUNDS / window_count
        # The divisor is noised too, which adds to each mean in proportion to its size.
        margins = 1.96 * np.hypot(stds, means * stds[0]) / window_count
        level, change = (level + 1) * self._CENTER, change * self._MAX_CHANGE
        change_margin = float(margins[2] * self._MAX_CHANGE)
        return ErrorEstimate(
            before=float(level - change / 2),
            after=float(level + change / 2),
            margin=math.hypot(margins[1] * self._CENTER, change_margin / 2),
            change_margin=change_margin,
        )


class _EmptyClient:
    """A client without data, whose message has the layout of every message."""

    weight = 0.0

    def iter_steps(self) -> Iterable[GradientFunction]:
        return ()

    def compute_prototypes(self, weights: Floats) -> Floats:
        return np.full(PROTOTYPE_SHAPE, np.nan, np.float32)


class LocalStepStrategy(UpdateStrategy):
    """An algorithm's message after local steps, in fixed point. Each step has the full noise."""

    def __init__(self, config: RoundConfig) -> None:
        super().__init__(config)
        assert config.local
        local = self._local = config.local
        self._algorithm = ALGORITHMS[local.algorithm](local, OptimizerConfig(local.learning_rate))
        zeros = np.zeros(config.size, np.float32)
        self._state_layout = self._algorithm.init_state(zeros, PROTOTYPE_SHAPE)
        self._message_layout = self._algorithm.compute_message(
            self._state_layout, _EmptyClient(), {}
        )
        self.state_size = sum(part.size for part in self._state_layout.values())
        self.upload_length = sum(part.size for part in self._message_layout.values())

    @override
    def compute_update(self, inputs: UpdateInputs) -> Integers:
        config, local = self.config, self._local
        client = WindowClient(
            inputs.source,
            inputs.windows,
            local,
            config.codec,
            config.release_rho,
            local.mean_window_count,
            PROTOTYPE_SHAPE,
            inputs.noise,
        )
        state = unflatten_arrays(inputs.state, self._state_layout)
        with np.errstate(all="ignore"):
            message = self._algorithm.compute_message(state, client, inputs.memory)
        scaled = np.nan_to_num(flatten_arrays(message)).astype(np.float64) * _FIXED_POINT_SCALE
        return np.asarray(scaled.clip(-_FIXED_POINT_LIMIT, _FIXED_POINT_LIMIT).round(), np.int64)

    @override
    def _compute_required_sigma(self, cohort_size: int) -> int:
        return compute_local_sigma(self._local, self.config.codec, self.config.release_rho)

    @override
    def compute_modulus_bits(self, cohort_size: int) -> int:
        return MAX_BITS

    def init_state(self, weights: Floats) -> Floats:
        return flatten_arrays(self._algorithm.init_state(weights, PROTOTYPE_SHAPE))

    def get_weights(self, state: Floats) -> Floats:
        return unflatten_arrays(state, self._state_layout)["weights"]

    def aggregate_uploads(self, state: Floats, total: Integers) -> Floats:
        """Return the next state, or `state` if `total` has no weight or is out of range."""
        scaled = (total / _FIXED_POINT_SCALE).astype(np.float32)
        summed = unflatten_arrays(scaled, self._message_layout)
        if summed["weight"] <= 0:
            return state
        arrays = unflatten_arrays(state, self._state_layout)
        next_state = flatten_arrays(self._algorithm.aggregate_messages(arrays, summed))
        change = np.linalg.norm(self.get_weights(next_state) - arrays["weights"])
        is_valid = np.isfinite(next_state).all() and change <= _MAX_WEIGHT_CHANGE
        return next_state if is_valid else state


def select_strategy(config: RoundConfig) -> UpdateStrategy:
    """Return the strategy for the round that `config` describes."""
    if config.is_count_round:
        return WindowCountStrategy(config)
    if config.evaluation:
        return EvaluationStrategy(config)
    return LocalStepStrategy(config) if config.local else GradientStrategy(config)
