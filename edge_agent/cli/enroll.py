"""Join a fleet, with an invite from its owner.

Run it as the user that runs the daemon, and with the same --config.
"""

import argparse
import sys

from edge_agent.cli._state import add_config_option, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("invite", help="the invite, a file that holds it, or - for standard input")
    add_config_option(parser)


def run(args: argparse.Namespace) -> None:
    import asyncio

    from edge_agent.federation.enrollment import enroll_device
    from edge_agent.federation.identity import resolve_invite_text

    config = read_config(args)
    text = sys.stdin.read() if args.invite == "-" else resolve_invite_text(args.invite)
    enrollment = asyncio.run(enroll_device(config.state_dir, text))
    print(f"Enrolled as {enrollment.name} with the aggregator at {enrollment.address}.")
    print("Delete the invite. The fleet's owner voids all copies with `edge-aggregator publish`.")
    if enrollment.inherits:
        print("This device was enrolled before, so only new frames will train the fleet's model.")
        print("Restart the daemon if it is running.")
    else:
        print(f"A daemon whose state directory is {config.state_dir} now connects by itself.")
