"""Train a private fleet on a labelled set, in one process, and score its model.

The noise is secret, as on a camera, unless --seed makes it reproducible.
"""

import argparse
import json
from pathlib import Path

from edge_agent.common.options import add_json_option, parse_positive_int
from edge_agent.engines.options import add_model_options, parse_model_settings
from edge_lab.cli._training import (
    LEARNING_KEYS,
    PRIVACY_KEYS,
    add_training_options,
    parse_training_settings,
)

_ROWS = {
    "before": "shipped model",
    "local_only": "each camera alone",
    "after": "fleet",
    "after_idle": "fleet, after the idle days",
    "personal": "fleet (first run) and personal heads",
    "noise_free": "fleet without noise",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="FLEET_CSV", help="image, camera, taken and split columns")
    add(
        "--repeats",
        type=parse_positive_int,
        default=3,
        metavar="N",
        help="runs to average (default: 3)",
    )
    add("--seed", type=int, metavar="N", help="seed the simulated noise (default: secret)")
    add("--compare", action="store_true", help="add local-only, noise-free and personal rows")
    add(
        "--idle-days",
        type=parse_positive_int,
        default=0,
        metavar="N",
        help="then N days of no labels",
    )
    add("--validation", action="store_true", help="score that split alone, to choose settings")
    add_training_options(parser, PRIVACY_KEYS + LEARNING_KEYS)
    add_json_option(parser)
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    from edge_agent.common.terminal import create_progress_bar, print_table
    from edge_lab.simulation.fleet import LabelledFleet, simulate_fleet

    settings = parse_training_settings(args)
    splits = ["validation"] if args.validation else ["test", "newcomer"]
    with create_progress_bar() as bar:
        data = LabelledFleet.load(args.data, splits, parse_model_settings(args), bar.track)
        task = bar.add_task("", total=args.repeats + 3 * args.compare, completed=-1)
        result = simulate_fleet(
            data,
            settings,
            repeats=args.repeats,
            compare=args.compare,
            idle_days=args.idle_days,
            seed=None if args.seed is None else abs(args.seed),
            announce=lambda stage: bar.update(task, description=stage, advance=1),
        )
    if args.json:
        print(json.dumps(result))
        return
    mae = result["mae"]
    rows = (
        [name, *(s[key] for s in mae.values())]
        for key, name in _ROWS.items()
        if key in mae[splits[0]]
    )
    print_table(["MAE", *mae], rows)
    spent = (
        "no noise"
        if result["epsilon"] is None
        else f"epsilon {result['epsilon']:.2f} for each minute of one camera"
    )
    print(f"{result['cameras']} cameras, {result['windows']} windows, {spent}.")
    for number, metrics in enumerate(result["runs"], 1):
        if not metrics["trained"]:
            print(f"Run {number} stopped at its census: too few windows to outweigh the noise.")
        elif metrics["objection"]:
            print(f"Cameras would refuse the model of run {number}: {metrics['objection']}.")
