"""A camera's windows as the client of an algorithm with local steps.

A later step depends on an earlier one, so noise cannot wait for the secure sum. Each step's sum of
windows gets the whole noise at once. The weights, control variates, prototypes and group that
follow are computed from those noised sums alone, and so reveal nothing more.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import numpy as np

from edge_agent.common.arrays import Floats
from edge_agent.federation.algorithms.base import AlgorithmConfig, AlignmentTerm, GradientFunction
from edge_agent.federation.codec import GradientCodec
from edge_agent.federation.privacy.accountant import compute_noise_sigma
from edge_agent.federation.privacy.noise import NoiseSource

logger = logging.getLogger(__name__)
_BATCH_WINDOWS = 8
_PRESENT = 4.0
"""What marks a class as present, beside its prototype in one window's row."""
_CERTAINTY_SIGMAS = 3


class GradientSource(Protocol):
    """What is returned for one window must depend on no other."""

    def compute_gradient(
        self, window: str, weights: Floats, alignment: AlignmentTerm | None = None
    ) -> Floats:
        """Return the (size,) gradient of the window's loss, plus `alignment`, at `weights`."""

    def compute_prototypes(self, window: str, weights: Floats) -> Floats:
        """Return (classes, dimensions), with NaN for the classes that the window lacks."""

    def compute_count_errors(self, window: str, weights: Floats) -> Floats:
        """Return (models,): the window's MAE, in people, for (models, size) `weights`."""


def map_windows(
    windows: Iterable[str], compute: Callable[[str], Floats], size: int
) -> Iterator[Floats]:
    """Yield `compute(window)` as `size` values for each window, skipping those that raise."""
    for window in windows:
        try:
            yield np.asarray(compute(window)).reshape(size)
        except TimeoutError:
            continue  # The client logs this once for the whole upload.
        except Exception as error:
            # One window's failure must not change what the others contribute.
            logger.warning("Window %s is left out of this round: %s", window, error)


def compute_local_sigma(rule: AlgorithmConfig, codec: GradientCodec, rho: float) -> int:
    """Return the noise of one local release, such that all of a round's cost `rho`."""
    sensitivity = math.sqrt(codec.max_square)
    return compute_noise_sigma(
        rho=rho / rule.pass_count, sensitivity=sensitivity, cameras=1, values=codec.values
    )


@dataclass(frozen=True)
class WindowClient:
    """A `LocalClient` for one round: call `iter_steps` and `compute_prototypes` once each."""

    source: GradientSource
    windows: Sequence[str]
    rule: AlgorithmConfig
    codec: GradientCodec
    rho: float
    """What each window has paid for this round. Infinity means no noise."""
    mean_window_count: float
    """A public estimate of a camera's window count, used instead of the private count."""
    prototype_shape: tuple[int, int]
    noise: NoiseSource = field(default_factory=NoiseSource)

    @property
    def weight(self) -> float:
        return 1 if self.rho < math.inf else len(self.windows) / self.mean_window_count

    def iter_steps(self) -> Iterator[GradientFunction]:
        for _ in range(self.rule.local_epochs):
            if self.rho < math.inf:
                yield partial(self._compute_mean_gradient, self.windows, self.mean_window_count)
                continue
            batches = -(-len(self.windows) // _BATCH_WINDOWS)
            for batch in (self.windows[first::batches] for first in range(batches)):
                yield partial(self._compute_mean_gradient, batch, len(batch))

    def _compute_mean_gradient(
        self,
        windows: Sequence[str],
        divisor: float,
        weights: Floats,
        alignment: AlignmentTerm | None,
    ) -> Floats:
        rows = map_windows(
            windows, lambda w: self.source.compute_gradient(w, weights, alignment), len(weights)
        )
        return self._sum_with_noise(self.codec, rows) / np.float32(divisor)

    def compute_prototypes(self, weights: Floats) -> Floats:
        def build_row(window: str) -> Floats:
            means = self.source.compute_prototypes(window, weights)
            return np.column_stack([np.nan_to_num(means), _PRESENT * np.isfinite(means[:, 0])])

        classes, dimensions = self.prototype_shape
        size = classes * (dimensions + 1)
        codec = replace(self.codec, size=size, spans=[(0, size)], values=size, clip_norm=0)
        rows = map_windows(self.windows, build_row, size)
        total = self._sum_with_noise(codec, rows).reshape(classes, -1)
        # Rounding alone adds a deviation of half a grid step for each window.
        sigma = compute_local_sigma(self.rule, codec, self.rho)
        noise_std = sigma or math.sqrt(len(self.windows)) / 2
        present = total[:, -1:] > _CERTAINTY_SIGMAS * noise_std / codec.scale
        window_counts = np.where(present, total[:, -1:] / _PRESENT, np.nan)
        return np.asarray(total[:, :-1] / window_counts, np.float32)

    def _sum_with_noise(self, codec: GradientCodec, rows: Iterable[Floats]) -> Floats:
        sigma = compute_local_sigma(self.rule, codec, self.rho)
        return codec.decode(self.noise.add_noise(codec.encode(rows, self.noise.stream), sigma))
