"""Write a report on this device and its peers: one printable HTML file, and two CSV files.

If a device is missing, the files name it, and the exit status is 3.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path

from edge_agent.cli._state import add_config_option, read_config
from edge_agent.errors import UserError

_INCOMPLETE_STATUS = 3
_MAX_UNSAVED_S = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)
    parser.add_argument(
        "--from", dest="first_day", metavar="YYYY-MM-DD", help="default: six days before --to"
    )
    parser.add_argument(
        "--to", dest="last_day", metavar="YYYY-MM-DD", help="the last day (default: today)"
    )
    parser.add_argument(
        "--timezone", metavar="NAME", help="such as Europe/London (default: this device's)"
    )
    parser.add_argument(
        "--out", type=Path, default=Path(), metavar="PATH", help="a directory, or NAME.html"
    )


def run(args: argparse.Namespace) -> int:
    import asyncio

    from edge_agent.outputs.report.period import parse_period
    from edge_agent.outputs.report.summary import DeviceSummary, list_region_labels, read_summary
    from edge_agent.web.report_routes import ENCODERS, collect_report

    config, period = read_config(args), parse_period(args.first_day, args.last_day, args.timezone)
    if not config.peers and not (config.state_dir / "history.db").exists():
        raise UserError(f"{config.state_dir} has no history; give the daemon's file with --config")
    labels = list_region_labels(config.cameras, config.areas)

    async def read_local_summary(start_s: int, end_s: int, step_s: int) -> DeviceSummary:
        return await asyncio.to_thread(
            read_summary, config.state_dir, labels, start_s, end_s, step_s
        )

    report = asyncio.run(collect_report(config.device, read_local_summary, config.peers, period))
    if period.end_s > time.time() - _MAX_UNSAVED_S:
        note = f"The last two minutes of {config.device} may be unsaved, and then count as unknown."
        report = replace(report, notes=[*report.notes, note])
    is_file = args.out.suffix.lower() in (".html", ".csv")
    stem = args.out.with_suffix("") if is_file else args.out / period.file_stem
    stem.parent.mkdir(parents=True, exist_ok=True)
    for suffix, encode_report in ENCODERS.items():
        path = Path(f"{stem}{suffix}")
        path.write_bytes(encode_report(report))
        print(path)
    missing_devices = [device for device in report.devices if not device.summary]
    for device in missing_devices:
        print(f"edge-agent: {device.name} is missing: {device.missing_reason}", file=sys.stderr)
    return _INCOMPLETE_STATUS if missing_devices else 0
