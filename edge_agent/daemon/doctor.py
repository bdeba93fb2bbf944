"""Check everything that the daemon depends on. Nothing is changed, so the daemon may be running."""

import asyncio
import ctypes
import errno
import os
import shutil
import socket
import stat
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from edge_agent.assets import DEMO_CLIP
from edge_agent.capture.settings import SourceSettings
from edge_agent.capture.source import read_first_image
from edge_agent.capture.video import read_video
from edge_agent.common.ipc import WorkerProcessError
from edge_agent.common.storage import describe_storage_remedy
from edge_agent.daemon.config import NOTHING_TO_WATCH, Config, load_config
from edge_agent.engines.backends import find_tensorrt_python
from edge_agent.engines.model import CrowdModel
from edge_agent.engines.tensorrt.client import WorkerClient
from edge_agent.errors import UserError
from edge_agent.federation.enrollment import check_link
from edge_agent.outputs.clock import WallClock
from edge_agent.outputs.mqtt.connection import check_broker
from edge_agent.outputs.notifications.senders import create_sender
from edge_agent.outputs.settings import NotificationSettings
from edge_agent.outputs.site.areas import Area
from edge_agent.outputs.status import Json
from edge_agent.web.peer_client import PeerClient

Status = Literal["ok", "skip", "warn", "fail"]
CheckResult = tuple[Status, str]
_LOW_DISK_MB, _FULL_DISK_MB = 1000, 100
_TIME_ERROR = 5  # adjtimex(2): the clock is not synchronised.


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    message: str
    """After `warn` or `fail`, it names the remedy."""


def run_checks(path: Path | None) -> Iterator[Finding]:
    """Yield a finding for each check. Without a config, the defaults are checked."""
    try:
        config = load_config(path) if path else Config()
    except UserError as error:
        hint = "; run this as the service's user" if "Permission denied" in str(error) else ""
        yield Finding("config", "fail", f"{error}{hint}")
        return
    if not path:
        yield Finding("config", "skip", "none given; add --config FILE to check cameras too")
    elif config.cameras or config.peers:
        yield Finding("config", "ok", f"{path} is valid")
    else:
        yield Finding("config", "fail", f"{path} {NOTHING_TO_WATCH}")
    state_directory = config.state_dir
    if os.access(state_directory, os.F_OK) and state_directory.stat().st_uid != os.geteuid():
        # This user's rights say nothing of the daemon's, and root must not run its pipelines.
        remedy = f"run this with `sudo -Hu '#{state_directory.stat().st_uid}'`"
        yield Finding("permissions", "fail", f"{state_directory} belongs to another user; {remedy}")
        return
    receivers = config.notifications
    checks: dict[str, Callable[[], CheckResult]] = {
        "permissions": partial(_check_permissions, config, path),
        **{f"camera {n}": partial(_check_camera, config, c) for n, c in config.cameras.items()},
        "backend": partial(_check_backend, config),
        "broker": partial(_check_broker, config),
        **{f"notifications {n}": partial(_check_receiver, r) for n, r in receivers.items()},
        **{f"peer {n}": partial(_check_peer, config, n) for n in config.peers},
        "aggregator": partial(_check_aggregator, config),
        "disk": partial(_check_disk, config),
        "clock": _check_clock,
    }
    # In parallel, since each unreachable camera or server takes its whole timeout.
    with ThreadPoolExecutor(len(checks)) as pool:
        yield from pool.map(_run_check, checks, checks.values())


def _run_check(name: str, check: Callable[[], CheckResult]) -> Finding:
    try:
        return Finding(name, *check())
    except (UserError, OSError) as error:
        return Finding(name, "fail", str(error))


def _find_existing_ancestor(path: Path) -> Path:
    return next(
        candidate for candidate in (path, *path.absolute().parents) if os.access(candidate, os.F_OK)
    )


def _check_permissions(config: Config, path: Path | None) -> CheckResult:
    existing = _find_existing_ancestor(config.state_dir)
    if os.statvfs(existing).f_flag & os.ST_RDONLY:
        return "fail", describe_storage_remedy(errno.EROFS, existing)
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        return "fail", f"cannot write to {existing}; give it to this user, or change state_dir"
    if existing == config.state_dir:
        for file in existing.rglob("*"):
            if file.exists() and not os.access(file, os.R_OK | os.W_OK):
                return "fail", f"cannot use {file}; run the installer again, or `chown` it"
    for node in Path("/dev").glob("nvmap"):
        if not os.access(node, os.R_OK | os.W_OK):
            return (
                "fail",
                f"cannot open the GPU's {node}; add this user to the group {node.group()}",
            )
    if path and not os.access(path.resolve().parent, os.W_OK):
        return "warn", f"the page cannot save zones; let this user write to {path.parent}"
    for file in _list_password_files(config, path):
        if file.stat().st_mode & stat.S_IROTH and file.parent.stat().st_mode & stat.S_IXOTH:
            return "warn", f"every user can read the password in {file}; run `chmod 600` on it"
    return "ok", f"{config.state_dir} can be written, and no password is exposed"


def _list_password_files(config: Config, path: Path | None) -> Iterator[Path]:
    sources = [
        *config.cameras.values(),
        *([config.restream.build_server()] if config.restream else []),
    ]
    tables = [config.web, *filter(None, [config.mqtt]), *sources]
    yield from (table.password_file for table in tables if table.password_file)
    in_address = any(c.kind == "network" and "@" in c.source for c in sources)
    receivers = config.notifications.values()
    yield from (receiver.url_file for receiver in receivers if receiver.url_file)
    yield from (peer.token_file for peer in config.peers.values() if peer.token_file)
    has_secret = any(r.url for r in receivers) or any(p.token for p in config.peers.values())
    if path and (in_address or has_secret or any(t.password for t in tables)):
        yield path


def _check_camera(config: Config, camera: SourceSettings) -> CheckResult:
    try:
        height, width, _ = read_first_image(camera).shape
    except UserError as error:
        # A USB or CSI camera serves one program at a time.
        plugged_in = camera.kind == "usb" and os.access(camera.device, os.R_OK | os.W_OK)
        if (plugged_in or camera.source.startswith("csi://")) and _is_port_in_use(config):
            return "warn", f"the daemon may be holding it; stop it and check again ({error})"
        raise
    return "ok", f"{camera.address} gives {width}x{height} frames"


def _is_port_in_use(config: Config) -> bool:
    try:
        socket.create_connection((config.web.host, config.web.port), 1).close()
    except OSError:
        return False
    return True


def _check_backend(config: Config) -> CheckResult:
    if config.peers and not config.cameras:
        return "skip", "a device without cameras loads no model"
    with CrowdModel(config.model) as model:
        # One frame never starts a GPU build.
        count = model.predict(next(read_video(DEMO_CLIP)).image).count
        on_cpu = f"the CPU counts {count:.0f} people in the demo frame in {model.engine.precision}"
        if model.engine.notice:
            return "warn", model.engine.notice
    python = None if config.model.backend == "onnxruntime" else find_tensorrt_python()
    if not python:
        return "ok", on_cpu
    try:
        with closing(WorkerClient(python, threading.Event())) as worker:
            gpu = worker.describe_gpu()
    except WorkerProcessError as error:
        remedy = "run the installer again, which adds pycuda and the groups video and render"
        return "fail", f"TensorRT does not start under {python} ({error}); {remedy}"
    hardware = "with" if gpu.has_int8 else "without"
    return "ok", f"TensorRT {gpu.tensorrt} on {gpu.name}, {hardware} INT8 hardware; {on_cpu}"


def _check_broker(config: Config) -> CheckResult:
    if not config.mqtt:
        return "skip", "the config has no [mqtt] table"
    check_broker(config.mqtt)
    return "ok", f"{config.mqtt.host}:{config.mqtt.broker_port} accepts the login"


def _check_receiver(settings: NotificationSettings) -> CheckResult:
    create_sender(settings)
    return "ok", "the URL is valid; send a message with Test on the Admin page"


def _check_peer(config: Config, name: str) -> CheckResult:
    async def request_status() -> Json:
        async with PeerClient(name, config.peers[name]) as client:
            return await client.request_checked_json("/api/status")

    status = asyncio.run(request_status())
    cameras = status["cameras"]
    known_ids = {f"{name}:{key}" for key in (*cameras, *status.get("areas", {}))}
    for receiver_name, receiver in config.notifications.items():
        for entry in receiver.cameras:
            if entry.startswith(f"{name}:") and entry not in known_ids:
                return "fail", f"notifications.{receiver_name}.cameras: {entry} does not exist"
    for area_name, settings in config.areas.items():
        area = Area(area_name, settings)
        area.update({name: cameras}, 0)
        if fault := area.status["fault"]:
            return "fail", f"areas.{area_name}: {fault['message']}"
    return "ok", f"{config.peers[name].url} answers, with {len(cameras)} cameras"


def _check_aggregator(config: Config) -> CheckResult:
    answer = check_link(config.state_dir)
    return ("ok", answer) if answer else ("skip", "not enrolled in a fleet")


def _check_disk(config: Config) -> CheckResult:
    free_mb = shutil.disk_usage(_find_existing_ancestor(config.state_dir)).free // 10**6
    message = f"{free_mb} MB are free for {config.state_dir}"
    if free_mb >= _LOW_DISK_MB:
        return "ok", message
    return "fail" if free_mb < _FULL_DISK_MB else "warn", f"{message}; free some, or move state_dir"


def _check_clock() -> CheckResult:
    if problem := WallClock().problem:
        return "fail", problem
    # A zeroed `struct timex` asks for the state and sets nothing.
    if ctypes.CDLL(None).ntp_adjtime(ctypes.create_string_buffer(512)) == _TIME_ERROR:
        return "warn", "the clock follows no time server; run `sudo timedatectl set-ntp true`"
    return "ok", "the clock is set"
