"""Train a camera's own head on its labels now, show the result, or roll it back.

A running daemon puts the change live within a second.
"""

import argparse
import json
import time
from typing import Any

from edge_agent.cli._cameras import add_camera_options, select_cameras
from edge_agent.cli._state import read_config
from edge_agent.common.options import add_json_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_camera_options(parser)
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--show", action="store_true", help="change nothing")
    instead.add_argument("--rollback", action="store_true", help="return to the head before")
    add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    from edge_agent.engines.head_space import HeadSpace
    from edge_agent.engines.model import CrowdModel
    from edge_agent.trainer.camera_store import CameraTrainingStore

    config = read_config(args)
    summaries = {}
    with CrowdModel(config.model.to_cpu_trunk_settings()) as model:
        space = HeadSpace(model.bundle)
        for camera in select_cameras(args, config, one=args.rollback):
            directory = config.camera_dir(camera)
            store = CameraTrainingStore(
                config.state_dir, directory, config.learning, space, model.compute_features
            )
            if args.rollback:
                store.heads.roll_back(store.space, time.time())
            elif not args.show:
                from edge_agent.trainer.personalization import train_camera

                store.label_with_model(config.model.threads)
                train_camera(store)
            summaries[camera] = store.build_summary()
    print(
        json.dumps(summaries) if args.json else "\n".join(map(_describe_summary, summaries.items()))
    )


def _describe_summary(entry: tuple[str, dict[str, Any]]) -> str:
    camera, summary = entry
    lines = [f"{camera}: {summary['labelled']} of {summary['frames']} kept frames are labelled"]
    if last := summary["last"]:
        lines.append(last["message"])
    if warning := summary["expiry_warning"]:
        lines.append(warning)
    if (live := summary["live"]) and live["labelled"]:
        kind = "model-labelled" if live["model_labelled"] else "labelled"
        lines.append(
            f"the live head took the error from {live['mae_before']:.2f} to "
            f"{live['mae_after']:.2f} people, on {live['labelled']} held-out {kind} frames"
        )
    return "\n  ".join(lines)
