"""Train a fleet on a labelled data set with the cameras' own protocol and loss, in one process."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.random import Generator

from edge_agent.datasets.labelled import LabelledImage
from edge_agent.datasets.reader import read_dataset, select_split
from edge_agent.engines.head_space import Correction, HeadSpace, project_onto_reference_constraints
from edge_agent.engines.model import CrowdModel
from edge_agent.engines.settings import ModelSettings
from edge_agent.errors import UserError
from edge_agent.federation.privacy.accountant import rho_to_epsilon
from edge_agent.federation.round_config import ModelSpec, build_model_spec
from edge_agent.federation.secure_aggregation.cohort import MIN_COHORT
from edge_agent.trainer.fit import (
    Objective,
    compute_count_errors,
    compute_gradient,
    compute_prototypes,
)
from edge_agent.trainer.labeling import Example
from edge_agent.trainer.personalization import fit_personal_head
from edge_aggregator.strategy import ServerStrategy, TrainingSettings
from edge_lab.simulation.data_sources import WindowedDataSource
from edge_lab.simulation.rounds import InProcessFleet
from edge_lab.simulation.scoring import build_example, score_counts


def select_training_images(images: Sequence[LabelledImage], origin: Path) -> list[LabelledImage]:
    """Return the training split in order of time. Raises `UserError` unless it is a fleet's."""
    training = select_split(images, "train", origin)
    if not all(image.camera and image.taken for image in training):
        raise UserError(f"{origin}: a fleet needs each image's camera and time; see docs/data.md")
    if (count := len({image.camera for image in training})) < MIN_COHORT:
        raise UserError(f"{origin}: {count} cameras have training images; {MIN_COHORT} needed")
    return sorted(training, key=lambda image: str(image.taken))


@dataclass(frozen=True)
class LabelledFleet:
    space: HeadSpace
    shape: ModelSpec
    cameras: dict[str, WindowedDataSource[Objective]] = field(default_factory=dict)
    training_examples: dict[str, list[Example]] = field(default_factory=dict)
    """By camera."""
    scored_examples: dict[str, list[tuple[str, Example]]] = field(default_factory=dict)
    """By split: each example with the name of its camera."""

    @classmethod
    def load(
        cls,
        path: Path,
        splits: Sequence[str],
        settings: ModelSettings,
        track: Callable[[Sequence[LabelledImage]], Iterable[LabelledImage]] = iter,
        *,
        train: bool = True,
    ) -> Self:
        """Run the trunk on the training split, if `train`, and on those of `splits` that exist."""
        images = read_dataset(path)
        training = select_training_images(images, path)
        select_split(images, splits[0], path)
        scored = [image for split in splits for image in images if image.split == split]
        with CrowdModel(settings) as model:
            space = HeadSpace(model.bundle)
            fleet = cls(space, build_model_spec(model.bundle, space))
            for image in track([*training, *scored] if train else scored):
                fleet._add_example(image, build_example(image, model))
        return fleet

    def _add_example(self, image: LabelledImage, example: Example) -> None:
        if image.split == "train":
            source = WindowedDataSource(
                self.shape, compute_gradient, compute_prototypes, compute_count_errors
            )
            source = self.cameras.setdefault(image.camera, source)
            source.add_item(image.window, Objective(self.space, example))
            self.training_examples.setdefault(image.camera, []).append(example)
        else:
            example = replace(example, features=example.features.astype(np.float16))
            self.scored_examples.setdefault(image.split, []).append((image.camera, example))

    def compute_maes(
        self, shared: Correction, personal: dict[str, Correction] | None = None
    ) -> dict[str, float]:
        """Return each split's MAE. A camera without a `personal` correction uses `shared`."""
        heads = {name: self.space.build_head(own) for name, own in (personal or {}).items()}
        shared_head, maes = self.space.build_head(shared), {}
        for split, rows in self.scored_examples.items():
            counts = (example.predict_count(heads.get(name, shared_head)) for name, example in rows)
            maes[split] = score_counts(counts, (example.count for _, example in rows))["mae"]
        return maes


def apply_reference_check(space: HeadSpace, weights: Correction) -> tuple[Correction, str | None]:
    """Return the weights that a camera would serve, and its reason if it rejects `weights`."""
    weights = project_onto_reference_constraints(space, weights)
    reason = space.get_rejection_reason(weights)
    return space.create_zeros() if reason else weights, reason


def train_fleet(
    data: LabelledFleet, settings: TrainingSettings, rng: Generator | None, idle_days: int = 0
) -> tuple[Correction, dict[str, Any]]:
    """Execute one run, then one for each idle day. Return the first's weights, and the metrics."""
    fleet = InProcessFleet(list(data.cameras.values()), settings, rng=rng)
    server = ServerStrategy.create_untrained(data.shape)
    metrics: dict[str, Any] = {"trained": fleet.execute_run(server, settings)}
    metrics["estimate"] = server.report and server.report.errors and asdict(server.report.errors)
    upload_count = sum(handler.ledger.get_release_count() for handler in fleet.handlers)
    metrics["upload_bytes"] = fleet.uploaded_bytes // upload_count
    weights, metrics["objection"] = apply_reference_check(data.space, server.weights)
    metrics["mae"] = data.compute_maes(weights)
    if idle_days:
        metrics["idle_runs"] = sum(fleet.execute_run(server, settings) for _ in range(idle_days))
        idle_weights, _ = apply_reference_check(data.space, server.weights)
        metrics["mae_after_idle"] = data.compute_maes(idle_weights)
    epsilon = rho_to_epsilon(fleet.get_max_rho(), settings.delta)
    metrics["epsilon"] = round(epsilon, 6) if epsilon < math.inf else None
    return weights, metrics


def _score_personal_heads(data: LabelledFleet, base: Correction) -> dict[str, float]:
    corrections = {
        name: fit_personal_head(data.space, examples, base).correction
        for name, examples in data.training_examples.items()
    }
    return data.compute_maes(base, corrections)


def simulate_fleet(
    data: LabelledFleet,
    settings: TrainingSettings,
    *,
    repeats: int,
    compare: bool,
    idle_days: int,
    seed: int | None,
    announce: Callable[[str], None],
) -> dict[str, Any]:
    """Return the metrics that `edge-lab fleet` prints. Without a `seed`, noise is secret."""
    outcomes, rng = [], None if seed is None else np.random.default_rng(seed)
    for number in range(repeats):
        announce(f"Run {number + 1} of {repeats}")
        outcomes.append(train_fleet(data, settings, rng, idle_days))
    runs = [metrics for _, metrics in outcomes]

    def compute_mean(key: str) -> dict[str, float]:
        return {
            split: float(np.mean([run[key][split] for run in runs]))
            for split in data.scored_examples
        }

    rows = {"before": data.compute_maes(data.space.create_zeros()), "after": compute_mean("mae")}
    if idle_days:
        rows["after_idle"] = compute_mean("mae_after_idle")
    if compare:
        announce("Without noise")
        noise_free = settings.model_copy(update={"epsilon": math.inf})
        rows["noise_free"] = train_fleet(data, noise_free, rng)[1]["mae"]
        announce("Each camera alone")
        rows["local_only"] = _score_personal_heads(data, data.space.create_zeros())
        announce("Personal heads")
        rows["personal"] = _score_personal_heads(data, outcomes[0][0])
    spent = [run["epsilon"] for run in runs]
    return {
        "epsilon": None if None in spent else max(spent),
        "delta": settings.delta,
        "cameras": len(data.cameras),
        "windows": sum(len(camera.list_windows()) for camera in data.cameras.values()),
        "mae": {
            s: {name: round(row[s], 3) for name, row in rows.items()} for s in data.scored_examples
        },
        "runs": runs,
    }
