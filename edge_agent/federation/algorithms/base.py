"""Configuration, client interface and local optimizer that all algorithms share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from edge_agent.common.arrays import Floats
from edge_agent.common.schema import StrictModel

AlgorithmName = Literal["fedavg", "fedprox", "fednova", "scaffold", "pfpa"]
Arrays = dict[str, Floats]
"""A server's state, a client's message or a client's memory."""


class AlgorithmConfig(StrictModel):
    algorithm: AlgorithmName = "fedavg"
    local_epochs: int = Field(default=1, ge=1, le=100)
    """Passes over a client's data in a round. Under privacy, each is one step on all of it."""
    mu: float = Field(default=0.1, ge=0)
    """FedProx's and PFPA's proximal coefficient, towards the round's initial weights."""
    alignment: float = Field(default=0.1, ge=0)
    """PFPA's coefficient on the distance between local and global prototypes."""
    groups: int = Field(default=2, ge=1, le=8)
    """PFPA's clusters of clients."""

    @property
    def pass_count(self) -> int:
        """The passes over a client's data in one round. PFPA's prototypes take one."""
        return self.local_epochs + (self.algorithm == "pfpa")

    def check_privacy_support(self, *, private: bool) -> None:
        """Raises `ValueError` if the rule cannot keep a privacy guarantee."""
        if private and self.algorithm == "fednova":
            raise ValueError(
                "fednova cannot be private: its number of steps follows a camera's number of "
                "labels, and would reveal it. With equal steps it is fedavg, so use that"
            )


@dataclass(frozen=True)
class AlignmentTerm:
    """A term of the loss: `strength` times the squared distances from these prototypes."""

    strength: float
    prototypes: Floats
    """(classes, dimensions). A class that no client has is a row of NaN."""


GradientFunction = Callable[[Floats, AlignmentTerm | None], Floats]
"""Returns one batch's gradient at these weights."""


class LocalClient(Protocol):
    @property
    def weight(self) -> float:
        """Its share of the data, on any scale that all clients use."""

    def iter_steps(self) -> Iterable[GradientFunction]:
        """Return the batches of one round."""

    def compute_prototypes(self, weights: Floats) -> Floats:
        """Return each class's mean embedding, with NaN for a class that it lacks."""


def flatten_arrays(arrays: Arrays) -> Floats:
    """Concatenate `arrays` in the order of their names."""
    return np.concatenate([arrays[name].ravel() for name in sorted(arrays)], dtype=np.float32)


def unflatten_arrays(vector: Floats, like: Arrays) -> Arrays:
    """Invert `flatten_arrays`, taking names and shapes from `like`."""
    names = sorted(like)
    parts = np.split(vector, np.cumsum([like[name].size for name in names])[:-1])
    return {name: part.reshape(like[name].shape) for name, part in zip(names, parts, strict=True)}


OptimizerName = Literal["sgd", "adam"]
_ADAM_BETAS = 0.9, 0.999


@dataclass(frozen=True)
class OptimizerConfig:
    learning_rate: float
    optimiser: OptimizerName = "sgd"
    update_mask: NDArray[np.bool_] | bool = True
    """Which of the parameters train in this round."""


class Optimizer:
    """SGD or Adam, reset in every round. It uses NumPy because the daemon never imports torch."""

    def __init__(self, config: OptimizerConfig, start: Floats) -> None:
        self.weights, self.step_count = start, 0
        self._config = config
        self._mean = self._square = np.zeros_like(start)

    def apply_gradient(self, gradient: Floats) -> None:
        self.step_count += 1
        if self._config.optimiser == "adam":
            beta1, beta2 = _ADAM_BETAS
            self._mean = self._mean + (1 - beta1) * (gradient - self._mean)
            self._square = self._square + (1 - beta2) * (np.square(gradient) - self._square)
            denominator = np.sqrt(self._square / (1 - beta2**self.step_count)) + 1e-8
            gradient = self._mean / (1 - beta1**self.step_count) / denominator
        step = self._config.learning_rate * gradient
        self.weights = self.weights - step * self._config.update_mask
