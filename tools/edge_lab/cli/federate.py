"""Train one algorithm on a labelled set that is partitioned among simulated clients.

It adds no noise unless given --epsilon. docs/research.md explains each option.
"""

import argparse
import json
from pathlib import Path

from edge_agent.common.options import add_json_option

_OPTIONS = {
    "run": {
        "algorithm": "fedavg (default), fedprox, fednova, scaffold, pfpa, camera, local or central",
        "skew": "iid (default), feature, quantity, scene, time, embedding, or as scene+feature",
        "rounds": "default: 20",
        "seed": "default: 0",
        "clients": "default: 5, and 100 for embedding skew",
        "task": "density (default) or detection",
        "epsilon": "the budget of each minute of one camera (default: no noise)",
        "delta": "default: 1e-5",
    },
    "data": {
        "split": "the split to score (default: test)",
        "names": "a regular expression that the start of a file's name must match",
        "limit": "use at most this many images of each split",
        "noise": "feature skew's variance (default: 0.2)",
        "spread": "quantity skew's log-normal sigma (default: 1)",
        "alpha": "embedding skew's Dirichlet concentration (default: 0.5)",
        "max_pixels": "scale larger frames down to this area",
    },
    "model": {
        "scope": "what trains: head (default), decoder or full",
        "bundle": "the weights to start from (default: the shipped ones)",
        "network": "start from ImageNet with counter or efcn",
        "hidden": "the head's hidden units (default: 32)",
        "pool": "the head merges 1 to 4 cells a side (default: 4)",
        "crop": "the side of a training crop, beyond the head (default: 256)",
    },
    "training": {
        "local_epochs": "default: 2",
        "batch": "default: 4",
        "loss": "poisson (default) or l2",
        "optimiser": "adam (default) or sgd",
        "learning_rate": "default: by scope",
        "mu": "the proximal term of fedprox and pfpa (default: 0.1)",
        "alignment": "pfpa's prototype term (default: 0.1)",
        "groups": "pfpa's clusters (default: 2)",
        "keep": "the fraction of the parameters that a round trains and sends (default: 1)",
        "value_bits": "send each number in 2 to 16 bits (default: float32)",
        "score_every": "rounds between scores (default: 1)",
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="a set in a layout of docs/data.md")
    parser.add_argument("--fresh-head", action="store_true", help="start without the trained head")
    add_json_option(parser)
    for title, options in _OPTIONS.items():
        group = parser.add_argument_group(title)
        for key, text in options.items():
            group.add_argument(f"--{key.replace('_', '-')}", metavar="X", help=text)


def run(args: argparse.Namespace) -> None:
    from edge_agent.common.schema import parse_settings
    from edge_agent.common.terminal import create_progress_bar, print_table
    from edge_lab.simulation.experiment import Experiment
    from edge_lab.simulation.runner import get_metric_name, run_experiment

    options = {
        k: v for k, v in vars(args).items() if k in Experiment.model_fields and v is not None
    }
    experiment = parse_settings(Experiment, options, "options")
    with create_progress_bar() as bar:
        result = run_experiment(experiment, bar.track)
    if args.json:
        print(json.dumps(result))
        return
    measure = get_metric_name(experiment)
    rows = result[measure][experiment.split]
    print_table(
        [measure.upper(), *rows], [[experiment.split, *(f"{v:.3f}" for v in rows.values())]]
    )
    print(
        f"{len(result['client_frames'])} clients trained {result['parameters']:,} numbers in "
        f"{result['seconds']:.0f} s. A round is {result['bytes_each_way']:,} bytes each way."
    )
