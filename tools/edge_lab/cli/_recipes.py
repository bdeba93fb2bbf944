"""Options for the commands that read a recipe."""

import argparse
from pathlib import Path


def add_data_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("data"),
        metavar="DIR",
        help="the folder that the recipe's paths start from (default: data)",
    )
