"""Losses and gradients of a correction on cached features."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edge_agent.common.arrays import Floats
from edge_agent.engines.head_space import Correction, HeadSpace
from edge_agent.federation.algorithms.base import AlignmentTerm
from edge_agent.trainer.labeling import STRIDE, Example
from edge_agent.trainer.losses.counting import (
    classify_density,
    compute_alignment_loss,
    compute_class_sums,
    compute_training_loss,
    prepare_loss,
    sums_to_prototypes,
)
from edge_agent.trainer.losses.kernels import points_to_density
from edge_agent.trainer.settings import FLEET_LOSS, LossName

_RIDGE = 30.0
_ANCHOR = 40.0
_FREE_DRIFT = 0.15
"""Beyond this log ratio, a steep penalty applies well before the reference check would fail."""
_ITERATIONS = 30


class _Density:
    """People in each of some cells, as a differentiable function of the correction."""

    def __init__(self, space: HeadSpace, features: np.ndarray) -> None:
        features = np.ascontiguousarray(features, np.float32)
        self._features = torch.from_numpy(features)
        self._logits = torch.from_numpy(space.shipped.compute_logits(features))
        self._basis = torch.from_numpy(space.basis)

    def compute_logits(self, correction: Tensor) -> Tensor:
        change = self._basis @ correction
        return self._logits + self._features @ change[:-1] + change[-1]

    def __call__(self, correction: Tensor) -> Tensor:
        return functional.softplus(self.compute_logits(correction))


class Objective:
    """The loss of one example's map, plus the error of its count. It depends on no other."""

    def __init__(self, space: HeadSpace, example: Example, loss: LossName = FLEET_LOSS) -> None:
        shape = example.features.shape[:2]
        points = torch.tensor(example.points * shape[::-1] * STRIDE, dtype=torch.float32)
        self._density = _Density(space, example.features)
        self._known = 1 if example.known is None else torch.from_numpy(example.known)
        self._points = points
        self._loss = prepare_loss(loss, points, shape, STRIDE)

    def __call__(self, correction: Tensor) -> Tensor:
        density = self._density(correction) * self._known
        return compute_training_loss(self._loss, density, len(self._points))

    def compute_count_error(self, correction: Tensor) -> float:
        """Return the absolute error of the count, in people."""
        return abs(float((self._density(correction) * self._known).sum()) - len(self._points))

    def compute_level_sums(self, correction: Tensor) -> Tensor:
        """Return the `compute_class_sums` of the logit, by the labels' density level."""
        logits = self._density.compute_logits(correction)
        target = points_to_density(self._points, logits.shape, STRIDE, sigma=STRIDE)
        return compute_class_sums(logits[..., None], classify_density(target, STRIDE) * self._known)


def _sum_levels(objectives: Sequence[Objective], correction: Tensor) -> Tensor:
    sums = [objective.compute_level_sums(correction) for objective in objectives]
    return torch.stack(sums).sum(0)


def compute_prototypes(objectives: Sequence[Objective], correction: Correction) -> Correction:
    """Return (3, 1): the mean logit at each density level, or NaN where there is none."""
    return sums_to_prototypes(_sum_levels(objectives, torch.tensor(correction))).numpy()


def compute_count_errors(objectives: Sequence[Objective], corrections: Floats) -> Floats:
    """Return (models,): the objectives' MAE for each of the (models, size) `corrections`."""
    errors = [[o.compute_count_error(row) for o in objectives] for row in torch.tensor(corrections)]
    return np.asarray(np.mean(errors, axis=1), np.float32)


def compute_gradient(
    objectives: Sequence[Objective], correction: Correction, alignment: AlignmentTerm | None = None
) -> Correction:
    """Return the gradient of the objectives' mean, such as those of one window's frames."""
    variable = torch.tensor(correction, dtype=torch.float32, requires_grad=True)
    mean = torch.stack([objective(variable) for objective in objectives]).mean()
    if alignment:
        target_values = torch.tensor(alignment.prototypes)
        distance = compute_alignment_loss(_sum_levels(objectives, variable), target_values)
        mean = mean + alignment.strength * distance
    return torch.autograd.grad(mean, variable)[0].numpy()


def fit_correction(
    space: HeadSpace, objectives: Sequence[Objective], base: Correction
) -> Correction:
    """Minimize `objectives`, regularized towards `base` and the reference counts.

    The weight of `base` falls as examples are added. That of the references is constant, so no
    number of empty frames outweighs them.
    """
    references = space.references
    density, weights = _Density(space, references.features), torch.from_numpy(references.weights)

    def compute_log_counts(correction: Tensor) -> Tensor:
        return (density(correction) * weights).sum(1).log1p()

    start = torch.tensor(base, dtype=torch.float32)
    shipped = compute_log_counts(torch.zeros_like(start))
    crowded = torch.from_numpy(references.crowded)
    correction = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [correction], max_iter=_ITERATIONS, tolerance_change=1e-4, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        drift = compute_log_counts(correction) - shipped
        anchor = 10 * drift[crowded].mean() ** 2 + (drift[crowded] ** 2).mean()
        anchor = anchor + 20 * ((drift[crowded].abs() - _FREE_DRIFT).relu() ** 2).sum()
        anchor = anchor + 0.1 * (drift[~crowded].relu() ** 2).mean()
        prior = _RIDGE * ((correction - start) ** 2).sum()
        data = torch.stack([objective(correction) for objective in objectives]).sum()
        loss = (data + prior) / len(objectives) + _ANCHOR * anchor
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return correction.detach().numpy()
