"""The trainable models of an experiment, and their adapter to flat weight vectors."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from edge_agent.common.arrays import Floats
from edge_agent.engines.bundle import WEIGHTS, Bundle
from edge_agent.errors import UserError
from edge_agent.federation.algorithms.base import AlignmentTerm
from edge_agent.trainer.losses.counting import (
    classify_density,
    compute_alignment_loss,
    compute_class_sums,
    compute_training_loss,
    prepare_map_loss,
    sums_to_prototypes,
)
from edge_lab.networks.layers import INITIAL_HEAD_BIAS, normalize_frames
from edge_lab.networks.weights import NETWORKS, load_network
from edge_lab.simulation.experiment import Experiment
from edge_lab.simulation.frames import (
    CELL_PX,
    TrainingFrame,
    crop_randomly,
    pool_cells,
    stack_batch,
)
from edge_lab.training.loop import prepare_to_train
from edge_lab.training.losses import compute_box_loss
from edge_lab.training.pretrained import load_imagenet

_STEM_BATCHES = 600
_OUTPUT_SCALE = 0.2
"""Brings the head's outputs, as inputs, near the size of the whitened features."""
_WAVES = (1, 2, 4)
"""The head learns a fixed camera's perspective from waves of these many half-periods a frame."""


class ModelOutputs(NamedTuple):
    density: Tensor
    """(N, rows, columns): people per cell."""
    boxes: Tensor
    """(N, 5, rows, columns), as `compute_box_loss` takes them; no channels without boxes."""
    embedding: Tensor
    """(N, rows, columns, dimensions): what the last layer reads."""


class TrainableModel(nn.Module):
    last_layer: nn.Module
    cell_px = CELL_PX

    def build_batch(
        self, frames: Sequence[TrainingFrame], rng: Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return inputs and maps: to train on if given `rng`, and otherwise of whole frames."""
        return stack_batch([(frame.inputs, frame.maps) for frame in frames])


class HeadModel(TrainableModel):
    """A correction to the bundle's head, with one hidden layer. It starts at zero.

    Each cell's inputs are the head's own outputs, then the trunk's whitened features.
    """

    def __init__(self, experiment: Experiment, channels: int) -> None:
        super().__init__()
        self.cell_px = CELL_PX * experiment.pooling
        self._outputs = 6 if experiment.task == "detection" else 1
        self._fresh = experiment.fresh_head
        # One product gives both the linear correction and the hidden layer.
        self.first = nn.Linear(channels, self._outputs + experiment.hidden)
        self.last_layer = self.first
        if experiment.hidden:
            self.position_layer = nn.Linear(4 * len(_WAVES), experiment.hidden, bias=False)
            self.last_layer = nn.Linear(experiment.hidden, self._outputs, bias=False)
        for parameter in (*self.first.parameters(), *self.last_layer.parameters()):
            nn.init.zeros_(parameter[: self._outputs])

    def forward(self, inputs: Tensor) -> ModelOutputs:
        inputs = inputs.to(torch.float32, copy=True)
        base = inputs[..., : self._outputs].clone()
        inputs[..., : self._outputs] *= 0 if self._fresh else _OUTPUT_SCALE
        if self._fresh:
            base = torch.tensor(INITIAL_HEAD_BIAS[: self._outputs])
        both = self.first(inputs)
        correction, hidden = both.split([self._outputs, both.shape[-1] - self._outputs], -1)
        outputs = embedding = base + correction
        if self.last_layer is not self.first:
            embedding = (
                hidden + self.position_layer(_encode_positions(*inputs.shape[1:3]))
            ).relu_()
            outputs = outputs + self.last_layer(embedding)
        density = functional.softplus(outputs[..., 0]) * (self.cell_px / CELL_PX) ** 2
        return ModelOutputs(density, outputs[..., 1:].permute(0, 3, 1, 2), embedding)


@cache
def _encode_positions(rows: int, columns: int) -> Tensor:
    axes = [(torch.arange(n) + 0.5) / n * torch.pi for n in (rows, columns)]
    angles = torch.stack(torch.meshgrid(axes, indexing="ij"), -1)[..., None] * torch.tensor(_WAVES)
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(2)


class NetworkModel(TrainableModel):
    """Batch norms keep their statistics, which would otherwise leak and couple the frames."""

    def __init__(self, experiment: Experiment, frames: Sequence[TrainingFrame]) -> None:
        super().__init__()
        self._crop, self._boxes = experiment.crop, experiment.task == "detection"
        if experiment.network:
            self.network = NETWORKS[experiment.network]()
            load_imagenet(self.network, _iter_stem_batches(frames, experiment))
        else:
            self.network = load_network(Bundle.open(experiment.bundle).directory / WEIGHTS)
            if experiment.fresh_head:
                self.network.head = type(self.network)().head
        if self._boxes and self.network.head.out_channels == 1:
            raise UserError(f"{self.network.name} gives no boxes; use it for the task density")
        self.last_layer = self.network.head
        for name, parameter in self.network.named_parameters():
            is_encoder = name.startswith(self.network.pretrained_prefixes)
            parameter.requires_grad_(experiment.scope == "full" or not is_encoder)
        prepare_to_train(self.network, freeze_norms=True)

    def build_batch(
        self, frames: Sequence[TrainingFrame], rng: Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        parts = [crop_randomly(f, self._crop, rng) if rng else (f.inputs, f.maps) for f in frames]
        return stack_batch(parts, self.network.multiple)

    def forward(self, inputs: Tensor) -> ModelOutputs:
        with torch.autocast("cpu", torch.bfloat16, torch.cpu._is_avx512_bf16_supported()):
            features = self.network.trunk(normalize_frames(inputs))
        features = features.float()
        outputs, pool = self.network.head(features), CELL_PX // self.network.stride
        density = pool_cells(self.network.compute_density(outputs), pool, summed=True)
        boxes = outputs[:, 1:] if self._boxes else outputs[:, :0]
        return ModelOutputs(density, boxes, pool_cells(features, pool).permute(0, 2, 3, 1))


def build_model(experiment: Experiment, frames: Sequence[TrainingFrame]) -> TrainableModel:
    """Return the model for `experiment.scope`. `frames` are the training frames."""
    if experiment.scope == "head":
        return HeadModel(experiment, frames[0].inputs.shape[2])
    return NetworkModel(experiment, frames)


def _iter_stem_batches(frames: Sequence[TrainingFrame], experiment: Experiment) -> Iterable[Tensor]:
    """Fitting the stem reads the clients' pixels, which no private run may do."""
    if experiment.private:
        raise UserError("a private run of counter must start from a bundle; leave out network")
    rng = np.random.default_rng(experiment.seed)
    for _ in range(_STEM_BATCHES):
        indices = rng.integers(len(frames), size=8)
        yield stack_batch([crop_randomly(frames[int(i)], 96, rng) for i in indices])[0]


_CELLS_AT_ONCE = 20_000
"""Whole frames go through the model in batches that stay in the processor's cache."""


class TorchModelAdapter:
    """Computes gradients, prototypes and outputs of a model at a flat weight vector."""

    def __init__(self, model: TrainableModel, experiment: Experiment) -> None:
        self._model, self._experiment = model, experiment
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self.initial_weights = self._to_vector(self._parameters)
        last = set(model.last_layer.parameters())
        is_last = [parameter in last for parameter in self._parameters]
        self.last_layer: NDArray[np.bool_] = np.repeat(is_last, self._sizes)

    def _to_vector(self, tensors: Sequence[Tensor]) -> Floats:
        return torch.cat([tensor.detach().flatten() for tensor in tensors]).numpy()

    @torch.no_grad()
    def _load_weights(self, weights: Floats) -> None:
        parts = torch.tensor(weights).split(self._sizes)
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.copy_(part.view_as(parameter))

    def compute_gradient(
        self,
        frames: Sequence[TrainingFrame],
        rng: Generator,
        weights: Floats,
        alignment: AlignmentTerm | None,
    ) -> Floats:
        self._load_weights(weights)
        inputs, maps = self._model.build_batch(frames, rng)
        outputs = self._model(inputs)
        loss = self._compute_loss(outputs, maps) / len(frames)
        if alignment:
            sums = self._compute_class_sums(outputs, maps)
            target = torch.tensor(alignment.prototypes)
            loss = loss + alignment.strength * compute_alignment_loss(sums, target)
        return self._to_vector(torch.autograd.grad(loss, self._parameters, materialize_grads=True))

    def _compute_loss(self, outputs: ModelOutputs, maps: Tensor) -> Tensor:
        if self._experiment.task == "detection":
            return compute_box_loss(outputs.boxes, maps[:, 2], maps[:, 3], maps[:, 4:]).sum()
        density, target = outputs.density * maps[:, 1], maps[:, 0] * maps[:, 1]
        map_loss = prepare_map_loss(self._experiment.loss, target, self._model.cell_px)
        return compute_training_loss(map_loss, density, target.sum(dim=(1, 2)))

    def _compute_class_sums(self, outputs: ModelOutputs, maps: Tensor) -> Tensor:
        if self._experiment.task == "detection":
            person = (maps[:, 3] > 0).float()
            classes = torch.stack([maps[:, 2] * (1 - person), person])
        else:
            classes = classify_density(maps[:, 0], self._model.cell_px) * maps[:, 1]
        return compute_class_sums(outputs.embedding, classes)

    def compute_prototypes(self, frames: Sequence[TrainingFrame], weights: Floats) -> Floats:
        sums = [self._compute_class_sums(*batch) for batch in self.predict(frames, weights)]
        return sums_to_prototypes(torch.stack(sums).sum(0)).numpy()

    @torch.no_grad()
    def predict(
        self, frames: Sequence[TrainingFrame], weights: Floats
    ) -> Iterator[tuple[ModelOutputs, Tensor]]:
        """Yield the outputs and maps of whole frames, in order. A batch has frames of one size."""
        self._load_weights(weights)
        batch: list[TrainingFrame] = []
        for frame, following in zip(frames, [*frames[1:], None], strict=True):
            batch.append(frame)
            full = len(batch) * frame.inputs[..., 0].numel() >= _CELLS_AT_ONCE
            if full or not following or following.inputs.shape != frame.inputs.shape:
                inputs, maps = self._model.build_batch(batch)
                yield self._model(inputs), maps
                batch = []
