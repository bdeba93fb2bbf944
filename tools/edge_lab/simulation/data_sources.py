"""Simulated cameras' data, behind the interfaces that the federation code calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from edge_agent.common.arrays import Floats
from edge_agent.federation.algorithms.base import AlignmentTerm
from edge_agent.federation.round_config import ModelSpec


@dataclass
class WindowedDataSource[Item]:
    """A `RoundDataSource` over training items that are grouped by privacy window."""

    shape: ModelSpec
    gradient_function: Callable[[Sequence[Item], Floats, AlignmentTerm | None], Floats]
    prototype_function: Callable[[Sequence[Item], Floats], Floats]
    error_function: Callable[[Sequence[Item], Floats], Floats] | None = None
    items: dict[str, list[Item]] = field(default_factory=dict)

    def add_item(self, window: str, item: Item) -> None:
        self.items.setdefault(window, []).append(item)

    def list_windows(self) -> Sequence[str]:
        return list(self.items)

    def is_busy(self) -> bool:
        return False

    def compute_gradient(
        self, window: str, weights: Floats, alignment: AlignmentTerm | None = None
    ) -> Floats:
        return self.gradient_function(self.items[window], weights, alignment)

    def compute_prototypes(self, window: str, weights: Floats) -> Floats:
        return self.prototype_function(self.items[window], weights)

    def compute_count_errors(self, window: str, weights: Floats) -> Floats:
        assert self.error_function, "an evaluation round needs error_function"
        return self.error_function(self.items[window], weights)


class SyntheticDataSource:
    """A `LocalDataSource` whose windows all have a quadratic loss with its minimum at `target`."""

    def __init__(self, target: Floats, windows: int, trunk: str = "synthetic") -> None:
        self.target = np.asarray(target, np.float32)
        self.shape = ModelSpec(trunk, (("head", len(target)),))
        self.held = [str(window) for window in range(windows)]
        self.reports_busy = False
        self.models: dict[int, Floats] = {}
        self.version: int | None = None
        self.withdrawal_count = 0

    def start_worker(self) -> bool:
        return False

    def withdraw_models(self) -> None:
        self.withdrawal_count += 1

    def list_windows(self) -> Sequence[str]:
        return self.held

    def is_busy(self) -> bool:
        return self.reports_busy

    def compute_gradient(
        self, window: str, weights: Floats, alignment: AlignmentTerm | None = None
    ) -> Floats:
        return weights - self.target

    def compute_prototypes(self, window: str, weights: Floats) -> Floats:
        return self.target[:3, None]

    def compute_count_errors(self, window: str, weights: Floats) -> Floats:
        return np.asarray(np.linalg.norm(weights - self.target, axis=1))

    def receive_global_model(self, version: int, weights: Floats) -> None:
        self.models[version], self.version = weights, version
