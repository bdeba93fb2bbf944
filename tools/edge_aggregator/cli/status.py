"""Show the fleet's cameras, models and latest rounds."""

import argparse
import json
import time
from typing import Any

from edge_agent.common.options import add_json_option
from edge_aggregator.cli._directories import add_owner_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_owner_option(parser)
    add_json_option(parser)


def _format_time(unix: float | None) -> str | None:
    return time.strftime("%F %T", time.localtime(unix)) if unix else None


def _describe_report(report: dict[str, Any]) -> str:
    epsilon, errors = report["epsilon"], report["errors"]
    cost = f"epsilon {epsilon:g} for each minute of one camera" if epsilon else "no noise"
    result = "error not measured"
    if errors:
        result = "error {before:.2f} to {after:.2f}, change ± {change_margin:.2f}".format(**errors)
    return f"{report['participant_count']} devices, {cost}, {result}."


def run(args: argparse.Namespace) -> None:
    import asyncio

    from edge_agent.common.terminal import print_table
    from edge_aggregator.owner import Owner

    owner = Owner(args.owner)
    status = asyncio.run(owner.get_status())
    if args.json:
        print(json.dumps(status))
        return
    print_table(
        ["Camera", "State", "Trunk", "Last seen", "Copy refused"],
        (
            [
                camera["name"],
                camera["state"],
                camera["trunk"] and camera["trunk"][:12],
                "now" if camera["state"] == "online" else _format_time(camera["seen"]),
                _format_time(camera["cloned"]),
            ]
            for camera in status["cameras"]
        ),
    )
    print()
    for model in status["models"]:
        progress = f"next run {_format_time(model['next_run'])}"
        if model["run"]:
            progress = "round {round} of {rounds}".format(**model["run"])
        version = f"version {model['version']} of {len(model['versions'])}"
        print(f"Trunk {model['trunk'][:12]}: {version}, {model['online']} online, {progress}.")
        for entry in model["versions"][-5:]:
            if report := entry.get("report"):
                print(f"  Version {entry['version']}: {_describe_report(report)}")
    if not status["models"]:
        print(f"No run yet. One starts when {status['min_cameras']} cameras are online.")
    for record in status["rounds"][:5]:
        step = f"Round {record['round']}" if record["round"] else "Census"
        cameras = f"{record['survivors']} of {record['invited']} cameras"
        print(f"{_format_time(record['ended'])}  {step}, {cameras}: {record['outcome']}")
    if used_count := len(status.get("unbound_credentials", ())):
        print(f"Used invites that are not void yet: {used_count}; run `edge-aggregator publish`.")
    if status["roster"] < owner.load_roster().number:
        print("The aggregator has an old roster; run `edge-aggregator publish`.")
