"""Fit one camera's personal head on a few labelled frames, and score it before and after."""

import argparse
import json
import time
from pathlib import Path

from edge_agent.common.options import add_json_option, parse_positive_int
from edge_agent.engines.options import add_model_options, parse_model_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, help="a set in a layout of docs/data.md")
    add(
        "--frames",
        type=parse_positive_int,
        default=20,
        metavar="N",
        help="labelled frames (default: 20)",
    )
    add("--seed", type=int, default=0, metavar="N", help="chooses the frames")
    add("--camera", metavar="NAME", help="one camera of a fleet's set")
    add("--split", default="test", help="the split to score (default: test)")
    add("--loss", choices=["poisson", "noisycc", "bayesian", "l2"], help="default: as on a camera")
    add("--click-noise", type=float, default=0, metavar="PX", help="move every dot this far")
    add("--self-label", action="store_true", help="use the large model's labels, not the set's")
    add_json_option(parser)
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    from edge_agent.common.terminal import create_progress_bar, print_table
    from edge_agent.datasets.reader import read_dataset, select_split
    from edge_agent.engines.model import CrowdModel
    from edge_agent.trainer.settings import DEFAULT_LOSS
    from edge_lab.simulation.personalize import PersonalizationTrial, fit_head, score_heads

    images = read_dataset(args.data)
    training, scored = (
        select_split(images, s, args.data, args.camera) for s in ("train", args.split)
    )
    loss = args.loss or DEFAULT_LOSS
    trial = PersonalizationTrial(
        args.frames, abs(args.seed), loss, args.click_noise, args.self_label
    )
    with CrowdModel(parse_model_settings(args)) as model, create_progress_bar() as bar:
        started_s = time.perf_counter()
        head = fit_head(model, training, trial)
        fit_s = round(time.perf_counter() - started_s, 1)
        before, after = score_heads(model, [model.head, head], bar.track(scored))
    if args.json:
        mae = {args.split: {"before": before, "after": after}}
        print(json.dumps({"frames": trial.frames, "seed": args.seed, "fit_s": fit_s, "mae": mae}))
    else:
        print_table(["MAE", "before", "after", "seconds"], [[args.split, before, after, fit_s]])
