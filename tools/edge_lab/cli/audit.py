"""Check the fleet's privacy by experiment. The exit status is 1 if it is weaker than accounted.

A canary audit measures the real update pipeline. Given a fleet's labelled set, it also attacks
models that were trained with four kinds of protection, and scores them.
"""

import argparse
import json
from pathlib import Path

from edge_agent.common.options import add_json_option, parse_positive_int
from edge_agent.engines.options import add_model_options, parse_model_settings
from edge_lab.cli._training import PRIVACY_KEYS, add_training_options, parse_training_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="?", type=Path, metavar="FLEET_CSV", help="as for `edge-lab fleet`")
    add("--noise-scale", type=float, default=1, metavar="X", help="weaken the canary's cameras")
    add(
        "--repeats",
        type=parse_positive_int,
        default=3,
        metavar="N",
        help="runs to attack (default: 3)",
    )
    add("--seed", type=int, default=0, metavar="N", help="chooses the members")
    add("--plot", type=Path, metavar="PNG", help="draw privacy against error against time")
    add_training_options(parser, PRIVACY_KEYS)
    add_json_option(parser)
    add_model_options(parser)


def run(args: argparse.Namespace) -> int:
    import math
    from dataclasses import asdict
    from typing import Any

    from edge_agent.common.terminal import create_progress_bar, print_table
    from edge_agent.errors import UserError
    from edge_lab.audit.canary import run_canary_audit

    settings = parse_training_settings(args)
    if settings.epsilon == math.inf or not 0 < args.noise_scale <= 1:
        raise UserError("an audit needs a finite --epsilon, and a --noise-scale above 0 up to 1")
    if args.plot and not args.data:
        raise UserError("--plot draws the attacks on a set's models; name a FLEET_CSV")
    canary = run_canary_audit(settings, args.noise_scale)
    result: dict[str, Any] = {"canary": asdict(canary) | {"passed": canary.passed}}
    rows: dict[str, dict[str, Any]] = {}
    if args.data:
        from edge_lab.audit.mechanisms import MECHANISMS, plot_results, run_membership_audit
        from edge_lab.simulation.fleet import LabelledFleet

        with create_progress_bar() as bar:
            data = LabelledFleet.load(args.data, ["test"], parse_model_settings(args), bar.track)
            task = bar.add_task("", total=len(MECHANISMS), completed=-1)
            rows = run_membership_audit(
                data,
                settings,
                repeats=args.repeats,
                seed=abs(args.seed),
                announce=lambda name: bar.update(task, description=name, advance=1),
            )
        before = round(data.compute_maes(data.space.create_zeros())["test"], 3)
        result |= {"mae_before": before, "membership": rows}
        if args.plot:
            plot_results(rows, before, args.plot)
    exceeded = (row["lower"] > (row["epsilon_accounted"] or math.inf) for row in rows.values())
    result["passed"] = canary.passed and not any(exceeded)
    if args.json:
        print(json.dumps(result))
        return not result["passed"]
    print(
        f"Canary: {canary.shift:.0%} of the allowed shift, {canary.noise:.0%} of the noise.\n"
        f"That is epsilon {canary.epsilon:.2f} ({canary.epsilon_lower:.2f} to "
        f"{canary.epsilon_upper:.2f}); the accountant says {canary.epsilon_accounted:.2f}.\n"
        "Every epsilon here is for one window: one minute of one camera."
    )
    if rows:
        columns = ["epsilon*", "lower", "upper", "accounted", "MAE", "s a round", "bytes up"]
        print_table(["Protection", *columns], ([name, *row.values()] for name, row in rows.items()))
    print(
        "Passed at 99% confidence." if result["passed"] else "FAILED: more leaks than is accounted."
    )
    return not result["passed"]
