"""Restore the config and the state from a backup. Stop the daemon first.

The files that it replaces are kept. Frames from before the restore never enter fleet training
again, so that no privacy budget is spent twice.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", type=Path, metavar="ARCHIVE", help="from `edge-agent backup`")
    parser.add_argument("--config", type=Path, metavar="FILE", help="where the config belongs")
    parser.add_argument(
        "--keep-config",
        action="store_true",
        help="restore only the state, into the state_dir that FILE names now",
    )


def run(args: argparse.Namespace) -> None:
    from edge_agent.daemon.restore import restore_backup
    from edge_agent.web.audit import AuditLog

    result = restore_backup(args.archive, args.config, keep_config=args.keep_config)
    manifest, directory = result.manifest, result.state_directory
    details = {"archive": args.archive.name, "device": manifest.device, "time": manifest.time}
    AuditLog(directory).record_entry("(command line)", None, "edge-agent restore", 200, details)
    print(f"Restored {manifest.device} as of {manifest.time} into {directory}.")
    if result.replaced_directory:
        print(
            f"The replaced files are in {result.replaced_directory}. "
            "Frames there do not expire: delete it once the daemon works."
        )
    if (directory / "users.json").exists():
        print("Users and tokens are as they were then: repeat any later removals.")
