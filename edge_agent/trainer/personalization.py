"""Fit a camera's personal head, cross-validate it, and activate it if it passes the checks."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_agent.engines.head import Head
from edge_agent.engines.head_space import Correction, HeadSpace
from edge_agent.trainer.camera_store import (
    CameraTrainingStore,
    LiveHead,
    TrainingOutcome,
    compute_fleet_digest,
)
from edge_agent.trainer.labeling import Example
from edge_agent.trainer.samples import Sample
from edge_agent.trainer.settings import DEFAULT_LOSS, MIN_LABELLED, LossName

_FOLDS = 4
_STEP_FRACTIONS = (0.0, 0.25, 0.5, 0.75, 1.0)
"""How much of the fitted change to keep."""


@dataclass(frozen=True, eq=False)
class PersonalizationResult:
    correction: Correction
    held_out: dict[str, float]
    """Each example's count, by a head that was fitted in the same way but without it."""


def fit_personal_head(
    space: HeadSpace, examples: Sequence[Example], base: Correction, loss: LossName = DEFAULT_LOSS
) -> PersonalizationResult:
    """Return `base` plus the fraction of the fitted change that cross-validation supports.

    `examples` must be in time order. Folds are contiguous, so that near-duplicate frames are held
    out together.
    """
    if len(examples) < MIN_LABELLED:
        return PersonalizationResult(base, _predict_counts(examples, space.build_head(base)))
    # Imported here, so that a camera without labels takes its fleet's weights without torch.
    from edge_agent.trainer.fit import Objective, fit_correction

    objectives = [Objective(space, example, loss) for example in examples]
    counts = np.zeros((len(_STEP_FRACTIONS), len(examples)))
    changes = []
    for fold in np.array_split(np.arange(len(examples)), _FOLDS):
        others = [objective for index, objective in enumerate(objectives) if index not in fold]
        changes.append(fit_correction(space, others, base) - base)
        for row, fraction in zip(counts, _STEP_FRACTIONS, strict=True):
            head = space.build_head(base + fraction * changes[-1])
            row[fold] = [examples[index].predict_count(head) for index in fold.tolist()]
    errors = np.abs(counts - [example.count for example in examples])
    change = np.mean(changes, axis=0)
    gains = errors[0] - errors
    # A gain counts only by what exceeds its own standard error.
    lower_bound_gain = gains.mean(axis=1) - gains.std(axis=1) / np.sqrt(len(examples))
    candidates = [(base + fraction * change).astype(np.float32) for fraction in _STEP_FRACTIONS]
    ranking = np.argsort(-lower_bound_gain).tolist()
    best = next((i for i in ranking if not space.get_rejection_reason(candidates[i])), 0)
    names = [example.name for example in examples]
    held_out = dict(zip(names, counts[best].tolist(), strict=True))
    return PersonalizationResult(candidates[best], held_out)


_MAX_CELLS = 600_000
"""Bounds a run's memory and time: 50 to 64 frames at the default sizes."""


def train_camera(store: CameraTrainingStore) -> TrainingOutcome:
    """Fit a head on the fleet's weights and this camera's labels; activate it if it passes.

    Only the final atomic write changes the heads, so the process may be killed at any time.
    """
    digest, samples = store.compute_input_digest(), store.select_training_samples()
    examples, space = _load_examples(store, samples), store.space
    live = store.heads.read().get_live_head(space)
    current = np.array(live.correction, np.float32) if live else space.create_zeros()
    fleet = store.load_fleet_correction()
    fitted = fit_personal_head(space, examples, fleet, store.settings.loss)
    mae_before = mae_after = mae_shipped = mae_fleet = None
    if examples:
        # The live head is scored by its held-out counts on the examples that it was fitted to.
        counts = _predict_counts(examples, space.build_head(current))
        counts |= live.held_out if live else {}
        mae_before = _compute_mae(examples, counts)
        mae_after = _compute_mae(examples, fitted.held_out)
        mae_shipped = _compute_mae(examples, _predict_counts(examples, space.shipped))
        if fleet.any():
            mae_fleet = _compute_mae(examples, _predict_counts(examples, space.build_head(fleet)))
    reason = space.get_rejection_reason(fitted.correction)
    has_enough = len(examples) >= MIN_LABELLED
    # A personal model outlives its labels: without them, nothing shows that another is better.
    is_unchallenged = live and live.held_out and not has_enough
    if not reason and (is_unchallenged or np.allclose(fitted.correction, current, atol=1e-4)):
        reason = "the labels show no gain" if has_enough else f"label {MIN_LABELLED} frames or more"
    if not reason and (mae_after or 0) > (mae_before or 0):
        reason = "the new one does worse on held-out labels"
    own_samples = [sample for sample in samples if sample.directory == store.samples.directory]
    corrected_names = {sample.name for sample in own_samples if sample.corrected}
    if not reason and has_enough and len(corrected_names) < len(samples):
        corrected = [example for example in examples if example.name in corrected_names]
        reason = _check_precedence(live, corrected, counts, fitted.held_out)
    if not np.array_equal(fleet, store.load_fleet_correction()):
        return train_camera(store)  # The weights that it used may have been withdrawn.
    outcome = TrainingOutcome(
        time_s=time.time(),
        message=f"kept the present model: {reason}" if reason else "a new model went live",
        went_live=not reason,
        labelled=len(examples),
        model_labelled=not all(sample.corrected for sample in samples),
        pooled=max(len(examples) - len(own_samples), 0),
        mae_before=mae_before,
        mae_after=mae_after,
        mae_shipped=mae_shipped,
        mae_fleet=mae_fleet,
    )
    head = None
    if not reason:
        head = LiveHead(
            trunk_hash=space.trunk_hash,
            correction=fitted.correction.tolist(),
            held_out=fitted.held_out,
            outcome=outcome,
            fleet_digest=compute_fleet_digest(fleet),
        )
    store.heads.record_outcome(digest, outcome, head)
    return outcome


def _check_precedence(
    live: LiveHead | None,
    corrected: Sequence[Example],
    live_counts: dict[str, float],
    new_counts: dict[str, float],
) -> str | None:
    """Return why this camera's `corrected` labels reject a head that other labels helped to fit."""
    is_personal = live and len(live.held_out) >= MIN_LABELLED
    if live and is_personal and not (live.outcome.model_labelled or live.outcome.pooled):
        return "it was fitted to people's labels of this camera, which take precedence"
    if corrected and _compute_mae(corrected, new_counts) > _compute_mae(corrected, live_counts):
        return "the new one does worse on people's labels of this camera"
    return None


def _predict_counts(examples: Sequence[Example], head: Head) -> dict[str, float]:
    return {example.name: example.predict_count(head) for example in examples}


def _load_examples(store: CameraTrainingStore, samples: Sequence[Sample]) -> list[Example]:
    """Return the newest that fit in memory, in order of time."""
    examples: list[Example] = []
    cells = 0
    for sample in reversed(samples):
        room = cells < _MAX_CELLS or len(examples) < MIN_LABELLED
        if room and (example := store.load_example(sample)):
            examples.append(example)
            cells += example.features[..., 0].size
    return examples[::-1]


def _compute_mae(examples: Sequence[Example], counts: dict[str, float]) -> float:
    return round(float(np.mean([abs(counts[e.name] - e.count) for e in examples])), 3)
