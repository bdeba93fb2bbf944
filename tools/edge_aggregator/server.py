"""Assemble and run the aggregator, and build its status document."""

import asyncio
import fcntl
import math
import os
import resource
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from edge_agent.daemon.systemd_notify import ServiceNotifier
from edge_agent.errors import UserError
from edge_agent.federation.channel import grpc
from edge_agent.federation.protocol import pb
from edge_agent.federation.secure_aggregation.cohort import MIN_COHORT
from edge_agent.outputs.settings import WebSettings
from edge_agent.web.server import WebServer
from edge_aggregator.page import build_page_routes
from edge_aggregator.registry import DeviceRegistry
from edge_aggregator.scheduler import RoundScheduler
from edge_aggregator.service import FleetService
from edge_aggregator.settings import ServerPaths, join_address
from edge_aggregator.store import AggregatorStore, ModelTrainingState, ModelVersion

_TICK_S = 0.2
_STOP_S = 2


@dataclass(frozen=True)
class Aggregator:
    registry: DeviceRegistry
    scheduler: RoundScheduler
    address: str
    page_url: str

    async def run_server(self, stop: asyncio.Event) -> None:
        notifier = ServiceNotifier()
        notifier.send_ready()
        while not stop.is_set():
            self.scheduler.start_due_runs()
            self.registry.flush()
            notifier.send_heartbeat()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(stop.wait(), _TICK_S)
        notifier.send_stopping()


async def _disconnect_devices(server: Any, registry: DeviceRegistry) -> None:
    for session in registry.sessions.by_key.values():
        session.close()
    await server.stop(_STOP_S)
    # gRPC logs a traceback for each of its handlers that the loop's closing has to cancel.
    if handlers := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(handlers, timeout=_STOP_S)


@asynccontextmanager
async def open_aggregator(paths: ServerPaths) -> AsyncIterator[Aggregator]:
    """Open the directory and both ports. Raises `UserError`."""
    settings = paths.load_settings()
    # Each camera holds a socket, and the usual soft limit is 1,024 files.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    async with AsyncExitStack() as stack:
        lock = os.open(paths.path, os.O_RDONLY)
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another aggregator is using {paths.path}; stop it first") from None
        store = AggregatorStore(paths.database)
        stack.callback(store.close)
        registry = DeviceRegistry(paths, settings, store)
        stack.callback(registry.flush)
        scheduler = RoundScheduler(registry)
        status = partial(build_fleet_status, registry, scheduler)

        server = FleetService(registry, scheduler, status).create_server()
        pair = paths.key.read_bytes(), paths.certificate.read_bytes()
        address = join_address(settings.host, settings.port)
        try:
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        except RuntimeError:
            raise UserError(
                f"cannot listen on {address}; stop what uses that port, or check host and port in "
                f"{paths.settings_path} and the certificate beside it"
            ) from None
        await server.start()
        stack.push_async_callback(_disconnect_devices, server, registry)
        stack.callback(scheduler.stop)

        web = WebSettings(host=settings.host, port=settings.page_port, password_file=paths.password)
        page = WebServer(web, paths.path)
        stack.push_async_callback(asyncio.to_thread, page.close)
        page.add_routes(build_page_routes(status, registry.metrics, asyncio.get_running_loop()))
        try:
            page.start()
        except UserError:
            raise UserError(
                f"cannot listen on port {web.port}; change page_port in {paths.settings_path}"
            ) from None
        yield Aggregator(registry, scheduler, join_address(settings.host, port), page.url)


_ROUNDS_SHOWN = 50
_REPORTS_SHOWN = 10
"""The newest versions, which name their participants. More would outgrow a message."""


def build_fleet_status(registry: DeviceRegistry, scheduler: RoundScheduler) -> dict[str, Any]:
    """Return the document that the page and `edge-aggregator status` show."""
    settings, store = registry.settings, registry.store
    epsilon = settings.training.epsilon
    return {
        "epsilon": epsilon if math.isfinite(epsilon) else None,
        "epsilon_unit": "one minute of one camera",
        "delta": settings.training.delta,
        "roster": registry.roster.number,
        "min_cameras": MIN_COHORT,
        "cameras": [_describe_device(entry, registry) for entry in registry.roster.entries],
        "unbound_credentials": [
            credential.SerializeToString().hex()
            for key, credential in registry.credentials.items()
            if key in registry.roster and not registry.entries[key].identity
        ],
        "models": [
            _describe_model(state, registry, scheduler) for state in scheduler.states.values()
        ],
        "rounds": [asdict(record) for record in store.list_rounds(_ROUNDS_SHOWN)],
    }


def _describe_device(entry: pb.RosterEntry, registry: DeviceRegistry) -> dict[str, Any]:
    camera = registry.cameras.get(entry.key)
    if entry.revoked:
        state = "revoked"
    elif not camera:
        state = "invited" if time.time() <= entry.expires else "expired"
    else:
        state = "online" if entry.key in registry.sessions.by_key else "offline"
    metadata = {key: getattr(camera, key, None) for key in ("trunk", "seen", "cloned")}
    return {"name": entry.name, "state": state, **metadata}


def _describe_model(
    state: ModelTrainingState, registry: DeviceRegistry, scheduler: RoundScheduler
) -> dict[str, Any]:
    shape, run = state.training.shape, state.training.run
    versions = registry.store.list_versions(shape)
    return {
        "trunk": shape.trunk,
        "version": state.version,
        "online": len(registry.sessions.list_online(shape)),
        "run": {"round": run.round, "rounds": run.round_count} if run else None,
        "next_run": None if run else max(scheduler.get_next_run_time(state), time.time()),
        "versions": [
            _describe_version(version, registry, is_recent=number > len(versions) - _REPORTS_SHOWN)
            for number, version in versions.items()
        ],
    }


def _describe_version(
    version: ModelVersion, registry: DeviceRegistry, *, is_recent: bool
) -> dict[str, Any]:
    report = version.report.model_dump() if version.report else None
    if report:
        keys = report["participants"]
        entries = filter(None, (registry.entries.get(bytes.fromhex(key)) for key in keys))
        report["participant_count"] = len(keys)
        report["participants"] = sorted(entry.name for entry in entries) if is_recent else None
    return asdict(version) | {"report": report}
