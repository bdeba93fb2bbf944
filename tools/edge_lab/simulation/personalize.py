"""What one camera would gain from a few labelled frames, by the camera's own code."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_agent.capture.images import read_image
from edge_agent.datasets.labelled import LabelledImage
from edge_agent.engines.head import Head
from edge_agent.engines.head_space import HeadSpace
from edge_agent.engines.model import CrowdModel
from edge_agent.errors import UserError
from edge_agent.trainer.labeling import ModelLabeler
from edge_agent.trainer.personalization import fit_personal_head
from edge_agent.trainer.settings import DEFAULT_LOSS, LossName
from edge_lab.simulation.scoring import build_example, score_counts


@dataclass(frozen=True)
class PersonalizationTrial:
    frames: int
    seed: int = 0
    loss: LossName = DEFAULT_LOSS
    click_noise_px: float = 0
    self_label: bool = False


def fit_head(
    model: CrowdModel, training: Sequence[LabelledImage], trial: PersonalizationTrial
) -> Head:
    """Return the head that a camera would serve after labelling frames drawn at random."""
    if trial.frames > len(training):
        raise UserError(f"the set has {len(training)} training frames; ask for no more than that")
    rng = np.random.default_rng(trial.seed)
    chosen = [training[i] for i in sorted(rng.permutation(len(training))[: trial.frames].tolist())]
    chosen.sort(key=lambda image: str(image.taken))
    space = HeadSpace(model.bundle)
    examples = [build_example(i.add_point_noise(trial.click_noise_px, rng), model) for i in chosen]
    if trial.self_label:
        labeler = ModelLabeler(model.settings.threads)
        points = (labeler.predict_points(read_image(image.path)) for image in chosen)
        examples = [replace(e, points=p, known=None) for e, p in zip(examples, points, strict=True)]
    result = fit_personal_head(space, examples, space.create_zeros(), trial.loss)
    return space.build_head(result.correction)


def score_heads(
    model: CrowdModel, heads: Sequence[Head], images: Iterable[LabelledImage]
) -> list[float]:
    """Return each head's MAE. The trunk runs once an image, and only one is in memory."""
    examples = (build_example(image, model) for image in images)
    rows = [[e.count, *(e.predict_count(head) for head in heads)] for e in examples]
    expected, *counts_by_head = zip(*rows, strict=True)
    return [round(score_counts(counts, expected)["mae"], 3) for counts in counts_by_head]
