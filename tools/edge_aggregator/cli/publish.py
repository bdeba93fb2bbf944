"""Void the invites that cameras have used, and send the roster to the aggregator."""

import argparse

from edge_aggregator.cli._directories import add_owner_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_owner_option(parser)


def run(args: argparse.Namespace) -> None:
    import asyncio

    from edge_aggregator.owner import Owner

    print(asyncio.run(Owner(args.owner).publish_roster(urgent=True)))
