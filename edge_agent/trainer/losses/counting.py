"""Counting losses on head points, selected by name, and the prototype alignment loss."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from edge_agent.trainer.losses.kernels import (
    BACKGROUND_FRACTION,
    compute_squared_distances,
    get_cell_centers,
    points_to_density,
)
from edge_agent.trainer.losses.noisycc import AnnotationNoise, NoisyCC
from edge_agent.trainer.losses.poisson import compute_poisson_loss
from edge_agent.trainer.settings import LossName

PointLoss = Callable[[Tensor], Tensor]
"""Maps people per cell, (rows, columns), to one number."""

_SIGMA = 8.0
_COUNT_WEIGHT = 5.0


def compute_training_loss(map_loss: PointLoss, density: Tensor, counts: Tensor | int) -> Tensor:
    """Return what cameras and simulations minimize, summed over frames.

    It is `map_loss` of `density`, (..., rows, columns), plus a smooth absolute error of each
    frame's total against `counts`, (...).
    """
    errors = density.sum(dim=(-2, -1)) - counts
    return map_loss(density) + _COUNT_WEIGHT * torch.sqrt(errors**2 + 1).sum()


def prepare_loss(
    name: LossName, points_xy: Tensor, shape: tuple[int, ...], stride: int
) -> PointLoss:
    """Return the loss against points in pixels, on a grid of `stride` pixels a cell."""
    if name == "noisycc":
        return NoisyCC(AnnotationNoise(points_xy, shape, stride))
    if name == "bayesian":
        return _prepare_bayesian_loss(points_xy, shape, stride)
    return prepare_map_loss(name, points_to_density(points_xy, shape, stride, _SIGMA), stride)


def prepare_map_loss(name: Literal["poisson", "l2"], target: Tensor, stride: int) -> PointLoss:
    """Return the summed loss against `target`, (..., rows, columns) in people per cell."""
    if name == "poisson":
        batch = target.reshape(-1, *target.shape[-2:])
        return lambda density: compute_poisson_loss(density.view_as(batch), batch, stride).sum()
    # Scaled so that a lone missed person costs about 1, as in the Bayesian loss.
    scale = 4 * torch.pi * (_SIGMA / stride) ** 2
    return lambda density: scale * ((density - target) ** 2).sum()


def _prepare_bayesian_loss(points_xy: Tensor, shape: tuple[int, ...], stride: int) -> PointLoss:
    """Ma et al., "Bayesian Loss for Crowd Count Estimation", ICCV 2019, with its background."""
    if not len(points_xy):
        return torch.sum
    distances = compute_squared_distances(points_xy, *get_cell_centers(shape, stride, points_xy))
    background = (BACKGROUND_FRACTION * min(shape) * stride - distances.amin(0).sqrt()) ** 2
    posteriors = torch.softmax(-torch.vstack([distances, background]) / (2 * _SIGMA**2), dim=0)
    target_values = torch.cat([points_xy.new_ones(len(points_xy)), points_xy.new_zeros(1)])
    return lambda density: (posteriors @ density.flatten() - target_values).abs().sum()


_LEVELS = (0.002, 0.05)
"""People in 8x8 pixels: less than the first is background, and more than the last is dense."""


def classify_density(target: Tensor, stride: int) -> Tensor:
    """Return (3, ...): 1 where a cell is background, sparse and dense."""
    levels = torch.bucketize(target.contiguous(), target.new_tensor(_LEVELS) * (stride / 8) ** 2)
    return torch.stack([levels == level for level in range(len(_LEVELS) + 1)]).float()


def compute_class_sums(embedding: Tensor, classes: Tensor) -> Tensor:
    """Return (classes, dimensions + 1): each class's summed embedding and, last, its cells.

    `embedding` is (..., dimensions), and `classes` is (classes, ...) over the same cells.
    """
    members = classes.flatten(1)
    return torch.column_stack([members @ embedding.flatten(0, -2), members.sum(dim=1)])


def sums_to_prototypes(sums: Tensor) -> Tensor:
    """Return each class's mean embedding, which is NaN for a class without cells."""
    return sums[:, :-1] / sums[:, -1:]


def compute_alignment_loss(sums: Tensor, target_values: Tensor) -> Tensor:
    """Return the squared distances between the prototypes that both sides have."""
    both = (sums[:, -1] > 0) & target_values[:, 0].isfinite()
    return ((sums_to_prototypes(sums[both]) - target_values[both]) ** 2).sum()
