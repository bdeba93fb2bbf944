"""Real aggregator and camera daemon processes on loopback."""

import asyncio
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

import tomlkit

from edge_agent.assets import DEMO_CLIP
from edge_agent.daemon.config import load_config
from edge_agent.engines.head_space import HeadSpace
from edge_agent.engines.model import CrowdModel
from edge_agent.errors import UserError
from edge_agent.federation.channel import UnreachableError
from edge_agent.federation.enrollment import enroll_device
from edge_agent.trainer.camera_store import CameraTrainingStore
from edge_aggregator.owner import create_fleet
from edge_aggregator.settings import ServerPaths

_PORTS = cycle(random.sample(range(20_000, 32_768), 5000))
"""Below those that Linux gives to outgoing connections, which could take one before its server."""


def find_free_ports(count: int) -> list[int]:
    """Return `count` loopback ports that are not in use."""
    ports: list[int] = []
    while len(ports) < count:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_PORTS))):
            ports.append(port)
    return ports


class ServiceProcess:
    """A Python module in a child process, which appends its output to a log."""

    def __init__(self, log: Path, module: str, *arguments: object) -> None:
        self.log = log
        self._command = [sys.executable, "-m", module, *map(str, arguments)]
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def check_running(self) -> None:
        """Raises `UserError` if the process ended by itself."""
        if self.process and self.process.poll() is not None:
            last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise UserError(f"{self.log.stem} stopped: {last}")

    def kill_process(self) -> None:
        if process := self.process:
            self.process = None
            process.kill()
            process.wait()

    def stop(self) -> None:
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(20)
            finally:
                self.kill_process()


class LocalFleet:
    """Use it as an async context manager. Keywords are keys of `aggregator.toml`."""

    def __init__(self, directory: Path, **settings: Any) -> None:
        port, self.page_port = find_free_ports(2)
        self.directory, self.server = directory, ServerPaths(directory / "fleet-server")
        self.owner = create_fleet(
            directory / "fleet-owner",
            self.server.path,
            f"127.0.0.1:{port}",
            page_port=self.page_port,
            **settings,
        )
        self.aggregator = ServiceProcess(
            directory / "aggregator.log", "edge_aggregator", "serve", "--state", self.server.path
        )

    async def __aenter__(self) -> "LocalFleet":
        self.aggregator.start()
        try:
            await self.wait_until(bool)
        except BaseException:
            self.aggregator.kill_process()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.aggregator.stop()

    async def enroll_devices(self, names: list[str]) -> list[Path]:
        """Enrol a device for each name, and return their state directories."""
        invites = self.owner.create_invites(names)
        await self.owner.publish_roster()
        for name, invite in invites.items():
            await enroll_device(self.directory / name, invite)
        return [self.directory / name for name in names]

    async def wait_until(
        self, predicate: Callable[[Any], object], timeout_s: float = 120, every_s: float = 0.1
    ) -> Any:
        """Return the aggregator's status as soon as `predicate` accepts it."""
        deadline_s, status = time.monotonic() + timeout_s, None
        while time.monotonic() < deadline_s:
            self.aggregator.check_running()
            try:
                if predicate(status := await self.owner.get_status()):
                    return status
            except UnreachableError:
                pass
            await asyncio.sleep(every_s)
        rounds = status and status["rounds"][:1]
        raise UserError(f"timed out after timeout_s={timeout_s:g}; the last round: {rounds}")


_CAMERA = "main"
LONG_TIMEOUTS = {"deadline_s": 120, "upload_deadline_s": 600}
"""Aggregator settings for a fleet whose cameras all share one computer."""


class CameraDaemon(ServiceProcess):
    """It watches the bundled clip, slowly. Keywords are tables of its config."""

    def __init__(self, directory: Path, model: CrowdModel, fps: float, **tables: Any) -> None:
        (port,) = find_free_ports(1)
        self.name, self.url = directory.name, f"http://127.0.0.1:{port}"
        values = {
            "device": directory.name,
            "state_dir": ".",
            "model": model.settings.model_dump(mode="json", exclude_unset=True),
            "web": {"port": port},
            "cameras": {_CAMERA: {"source": str(DEMO_CLIP), "playback_fps": fps}},
        }
        directory.mkdir(parents=True, exist_ok=True)
        path = directory / "config.toml"
        path.write_text(tomlkit.dumps(values | tables))
        self.config = config = load_config(path)
        space, camera_dir = HeadSpace(model.bundle), config.camera_dir(_CAMERA)
        self.store = CameraTrainingStore(
            directory, camera_dir, config.learning, space, model.compute_features
        )
        super().__init__(directory.with_suffix(".log"), "edge_agent", "run", "--config", path)
