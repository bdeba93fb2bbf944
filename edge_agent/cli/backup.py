"""Save the config and all state in one archive. The daemon may keep running.

The archive holds passwords, keys and any kept frames, so only its owner can read it.
"""

import argparse
import sys
from pathlib import Path

from edge_agent.cli._state import add_config_option, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", type=Path, metavar="ARCHIVE", help="a new file, such as a.zip")
    add_config_option(parser)


def run(args: argparse.Namespace) -> None:
    from edge_agent.daemon.backup import create_backup

    config = read_config(args)
    for warning in create_backup(config, args.config, args.archive):
        print(f"edge-agent: {warning}", file=sys.stderr)
    contents = f"{args.config} and {config.state_dir}" if args.config else config.state_dir
    print(f"Saved {contents} in {args.archive} ({args.archive.stat().st_size / 1e6:.1f} MB).")
