"""What a private fleet gains, against its number of windows.

Run `python -m benchmarks.fleet_gain FLEET_CSV [--seeds N]`. Each window keeps its first frame, as a
camera's default sampling gives. It also draws docs/images/fleet-gain.png.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from edge_agent.engines.settings import ModelSettings
from edge_aggregator.strategy import TrainingSettings
from edge_lab.simulation.fleet import LabelledFleet, train_fleet

SPLITS = ("test", "newcomer")


def select_first_frames(images):
    """Return every scored image, and the first training image of each window."""
    training = {(i.camera, i.window): i for i in reversed(images) if i.split == "train"}
    return [*training.values(), *(image for image in images if image.split != "train")]


def select_windows(data, window_count, rng):
    """Return `data` with `window_count` random windows."""
    keys = [(name, window) for name, camera in data.cameras.items() for window in camera.items]
    cameras = {name: replace(camera, items={}) for name, camera in data.cameras.items()}
    for index in rng.permutation(len(keys))[:window_count]:
        name, window = keys[index]
        cameras[name].items[window] = data.cameras[name].items[window]
    return replace(data, cameras=cameras)


def measure_maes(data, window_count, settings, seed):
    rng = np.random.default_rng(seed)
    metrics = train_fleet(select_windows(data, window_count, rng), settings, rng)[1]
    print(f"{window_count} windows, epsilon {settings.epsilon}: {metrics}", flush=True)
    return [metrics["mae"][split] for split in SPLITS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--curve-seeds", type=int, default=3, help="for the smaller fleets")
    args = parser.parse_args()
    data = LabelledFleet.load(args.data, SPLITS, ModelSettings(threads=1), select_first_frames)
    shipped_maes = data.compute_maes(data.space.create_zeros())
    shipped = np.array([shipped_maes[split] for split in SPLITS])
    print("shipped", shipped, flush=True)
    total = sum(len(camera.items) for camera in data.cameras.values())
    converged = measure_maes(data, total, TrainingSettings(epsilon=math.inf, rounds=60, keep=1), 0)
    counts, maes = [total, 2 * total // 3, total // 3], []
    for count in counts:
        seeds = range(args.seeds if count == total else args.curve_seeds)
        maes.append(np.array([measure_maes(data, count, TrainingSettings(), s) for s in seeds]))
        mean = maes[-1].mean(axis=0)
        fraction = (shipped - mean) / (shipped - converged)
        better_count = (maes[-1] < shipped).sum(axis=0)
        print(f"{count} windows: MAE {mean}, {fraction} of the gain, better in {better_count} runs")

    figure = Figure((6, 3.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(("trained cameras", "newcomers")):
        gains = [100 * (1 - rows[:, index] / shipped[index]) for rows in maes]
        axes.plot(counts, [gain.mean() for gain in gains], "o-", label=name)
        axes.fill_between(counts, list(map(min, gains)), list(map(max, gains)), alpha=0.2)
    axes.set(xlabel="windows, at epsilon 1 for each", ylabel="reduction in MAE, %", xlim=0)
    axes.grid(alpha=0.25)
    axes.legend()
    figure.savefig(Path(__file__).parents[1] / "docs/images/fleet-gain.png")


if __name__ == "__main__":
    main()
