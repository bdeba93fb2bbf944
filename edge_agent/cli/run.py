"""Count people on live cameras, and serve the page.

Give a config file, or only a source: rtsp://HOST/PATH, usb://0, csi://0, a video or a folder.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from edge_agent.cli._daemon import add_daemon_options, option_tables, serve_and_announce
from edge_agent.errors import UserError

if TYPE_CHECKING:
    from edge_agent.daemon.config import ConfigFile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of settings")
    parser.add_argument("--source", metavar="URL", help="a camera, a video or a folder of images")
    parser.add_argument("--check", action="store_true", help="check the settings and stop")
    add_daemon_options(parser)


def run(args: argparse.Namespace) -> int:
    from edge_agent.daemon.config import ConfigFile

    if args.config:
        file = ConfigFile(args.config, source=args.source, **option_tables(args))
    elif args.source:
        file = ConfigFile.for_source(args.source, **option_tables(args))
    else:
        raise UserError("nothing to watch; give --source URL or --config FILE, or try `demo`")
    if not args.check:
        return serve_and_announce(file, f"Zones drawn there are saved in {file.path}.")
    return _check_config(file)


def _check_config(file: "ConfigFile") -> int:
    from edge_agent.analytics.arming import find_setting_errors, find_unarmed_zones
    from edge_agent.analytics.frame_rate import MIN_LINE_FPS
    from edge_agent.outputs.notifications.senders import create_sender
    from edge_agent.web.peer_client import PeerClient

    config = file.load_runnable()
    cameras, errors = config.cameras, []
    for name, receiver in config.notifications.items():
        try:
            create_sender(receiver)
        except UserError as error:
            errors.append(f"notifications.{name}: {error}")
    for name, peer in config.peers.items():
        PeerClient(name, peer)
    for name, camera in cameras.items():
        camera.check()
        errors += [
            f"{'.'.join(('cameras', name, *keys))}: {message}"
            for keys, message in find_setting_errors(camera).items()
        ]
        if camera.lines and camera.max_fps and camera.max_fps < MIN_LINE_FPS:
            errors.append(
                f"cameras.{name}.max_fps: lines need {MIN_LINE_FPS:g} frames a second; "
                "raise max_fps, or remove the lines"
            )
    if errors:
        raise UserError(f"{file.path}: {'; '.join(errors)}")
    for name, camera in cameras.items():
        shapes = f"{len(camera.zones)} zones, {len(camera.masks)} masks, {len(camera.lines)} lines"
        print(f"{name}: {camera.address}, {shapes}")
        for zone, reason in find_unarmed_zones(camera).items():
            if zone or not camera.zones:
                print(f"  {f'Zone {zone}' if zone else 'The whole view'} is not armed. {reason}")
    for name, peer in config.peers.items():
        print(f"Peer {name}: {peer.url}")
    for name, area in config.areas.items():
        print(f"Area {name}: {', '.join(area.parts)}")
    print("The settings are valid.")
    return 0
