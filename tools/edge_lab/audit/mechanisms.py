"""Train a fleet on half of its windows under each protection, and attack the model."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.random import Generator

from edge_agent.engines.head_space import Correction
from edge_agent.errors import UserError
from edge_agent.federation.privacy.accountant import rho_to_epsilon
from edge_agent.federation.secure_aggregation.cohort import compute_threshold, split_into_cohorts
from edge_agent.trainer.fit import Objective
from edge_aggregator.strategy import ServerStrategy, TrainingSettings
from edge_lab.audit.canary import CONFIDENCE
from edge_lab.audit.membership import estimate_epsilon_star
from edge_lab.simulation.fleet import LabelledFleet, apply_reference_check
from edge_lab.simulation.rounds import CameraFederation, InProcessFleet, run_rounds

MECHANISMS = "nothing", "local DP", "DP with masking", "sparse DP with masking"
_FEWEST_WINDOWS = 10


def run_membership_audit(
    data: LabelledFleet,
    settings: TrainingSettings,
    *,
    repeats: int,
    seed: int,
    announce: Callable[[str], None],
) -> dict[str, dict[str, Any]]:
    """Return each mechanism's metrics: means over the runs, and the widest of their bounds."""
    if sum(len(camera.items) for camera in data.cameras.values()) < _FEWEST_WINDOWS:
        raise UserError(f"a membership test needs {_FEWEST_WINDOWS} labelled minutes or more")
    results = {}
    for name in MECHANISMS:
        announce(name)
        rng, confidence = np.random.default_rng(seed), 1 - (1 - CONFIDENCE) / repeats
        runs = [_run_attack(data, settings, name, rng, confidence) for _ in range(repeats)]
        merged = {key: float(np.mean([run[key] for run in runs])) for key in runs[0]}
        merged |= {key: max(run[key] for run in runs) for key in ("lower", "upper")}
        results[name] = {k: round(float(v), 3) if v < math.inf else None for k, v in merged.items()}
    return results


def _run_attack(
    data: LabelledFleet, settings: TrainingSettings, name: str, rng: Generator, confidence: float
) -> dict[str, float]:
    windows = {w: items for camera in data.cameras.values() for w, items in camera.items.items()}
    members = set(rng.permutation(list(windows))[: len(windows) // 2])
    cameras = [
        replace(camera, items={w: items for w, items in camera.items.items() if w in members})
        for camera in data.cameras.values()
    ]
    changes = {"epsilon": math.inf} if name == "nothing" else {}
    settings = settings.model_copy(update=changes | ({} if "sparse" in name else {"keep": 1}))
    # Without masks, each camera needs the noise that all but one of a cohort's threshold share.
    sharers = compute_threshold(len(split_into_cohorts(cameras)[0])) - 1
    noise_scale = math.sqrt(sharers) if name == "local DP" else 1
    fleet = InProcessFleet(cameras, settings, noise_scale=noise_scale)
    training = ServerStrategy.create_untrained(data.shape)
    federation = CameraFederation(
        fleet, training, settings, window_count=len(members), masked="masking" in name
    )
    round_s = run_rounds(federation) / settings.rounds

    # The change of the loss: some windows are simply easier than others.
    zeros = data.space.create_zeros()
    scores = {
        w: _compute_mean_loss(o, training.weights) - _compute_mean_loss(o, zeros)
        for w, o in windows.items()
    }
    inside, outside = ([s for w, s in scores.items() if (w in members) == side] for side in (1, 0))
    return asdict(estimate_epsilon_star(inside, outside, settings.delta, confidence)) | {
        "epsilon_accounted": rho_to_epsilon(fleet.get_max_rho(), settings.delta),
        "mae": next(
            iter(data.compute_maes(apply_reference_check(data.space, training.weights)[0]).values())
        ),
        "round_s": round_s,
        "upload_bytes": fleet.uploaded_bytes / len(cameras) / settings.rounds,
    }


def _compute_mean_loss(objectives: list[Objective], weights: Correction) -> float:
    return float(np.mean([objective(torch.tensor(weights)) for objective in objectives]))


def plot_results(results: dict[str, dict[str, Any]], before: float, path: Path) -> None:
    figure = Figure((8, 3.4), dpi=100, layout="constrained")
    privacy, cost = figure.subplots(1, 2, sharey=True)
    for name, row in results.items():
        bound = "none" if row["epsilon_accounted"] is None else f"{row['epsilon_accounted']:.2f}"
        reach = [[max(row["estimate"] - row["lower"], 0)], [0]]
        label = f"{name} (guarantee: {bound})"
        privacy.errorbar(row["estimate"], row["mae"], xerr=reach, fmt="o", label=label)
        cost.plot(row["round_s"], row["mae"], "o")
    for axes in (privacy, cost):
        axes.axhline(before, color="grey", linestyle=":", label="untrained" * (axes is privacy))
        axes.grid(alpha=0.25)
        axes.set_xlim(left=0)
    privacy.set(
        xlabel="epsilon* for one minute of one camera, down to its lower bound", ylabel="MAE"
    )
    cost.set(xlabel="CPU seconds a round, all cameras together")
    figure.legend(loc="outside upper center", ncols=3, fontsize=8)
    figure.savefig(path)
