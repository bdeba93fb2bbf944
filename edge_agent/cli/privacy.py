"""Show what this device has spent of its privacy budget."""

import argparse
import json
from dataclasses import asdict

from edge_agent.cli._state import add_config_option, read_config
from edge_agent.common.options import add_json_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)
    add_json_option(parser)
    parser.add_argument(
        "--restored",
        action="store_true",
        help="after restoring a disk image: keep all earlier frames out of fleet training",
    )


def run(args: argparse.Namespace) -> None:
    from edge_agent.federation.enrollment import retire_restored_windows
    from edge_agent.federation.privacy.statement import read_statement

    config = read_config(args)
    if args.restored:
        retire_restored_windows(config.state_dir)
    statement = read_statement(config.state_dir, config.federation)
    print(json.dumps(asdict(statement)) if args.json else "\n".join(statement.sentences))
