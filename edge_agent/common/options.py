"""Options that several commands share."""

import argparse
import re

MAX_SIDE = 8192


def parse_size_wh(text: str) -> tuple[int, int]:
    """Return the width and the height in a `text` such as "1024x768"."""
    match = re.fullmatch(r"(\d+)[xX](\d+)", text)
    if not match or not all(0 < int(side) <= MAX_SIDE for side in match.groups()):
        raise argparse.ArgumentTypeError(f"write a size such as 1024x768, up to {MAX_SIDE} a side")
    return int(match[1]), int(match[2])


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_json_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print only JSON")
