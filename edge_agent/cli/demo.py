"""Count the people in a bundled clip, live in your browser."""

import argparse
import tempfile
from pathlib import Path

from edge_agent.cli._daemon import add_daemon_options, option_tables, serve_and_announce


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_daemon_options(parser)


def run(args: argparse.Namespace) -> int:
    from edge_agent.daemon.demo import create_site_demo_config

    with tempfile.TemporaryDirectory(prefix="edge-agent-demo-") as directory:
        file = create_site_demo_config(Path(directory), **option_tables(args))
        return serve_and_announce(
            file, "Acknowledge the alarm, or open a camera and draw a zone; the demo keeps nothing."
        )
