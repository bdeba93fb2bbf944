"""Keep a `Peer` and its `EventRelay` up to date, on the web server's event loop."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from edge_agent.outputs.site.peer import Peer
from edge_agent.outputs.site.relay import EventRelay
from edge_agent.outputs.status import Json
from edge_agent.web.peer_client import PeerClient, PeerError

POLL_INTERVAL_S = 0.5
_SYNC_INTERVAL_S = 5.0
"""Events and incidents are read when the status shows a change, and at least this often."""
_SHORT_PAGE_SIZE, _FULL_PAGE_SIZE = 20, 1000
_log = logging.getLogger(__name__)


class PeerPoller:
    def __init__(self, peer: Peer, relay: EventRelay, get_wall_time: Callable[[], float]) -> None:
        """Raises `UserError` if the peer's token or `ca_file` cannot be read."""
        self.client = PeerClient(peer.name, peer.settings)
        self._peer, self._relay, self._get_wall_time = peer, relay, get_wall_time
        self._changed, self._incident_lock = asyncio.Event(), asyncio.Lock()
        self._incident_revision: str | None = None

    async def run_polling_loops(self) -> None:
        """Run until cancelled. A slow query for events never delays the status."""
        async with self.client, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._run_status_loop())
            tasks.create_task(self._run_sync_loop())

    async def refresh_incidents(self) -> None:
        async with self._incident_lock:
            response = await self.client.request_checked_json("/api/open-incidents")
            self._peer.record_incidents(response)

    async def _run_status_loop(self) -> None:
        fingerprint = None
        while True:
            due_s = time.monotonic() + POLL_INTERVAL_S
            try:
                status = await self.client.request_checked_json("/api/status")
                self._peer.record_status(status, self._get_wall_time())
                if fingerprint != (fingerprint := _compute_fingerprint(status)):
                    self._changed.set()
            except Exception as error:
                self._peer.record_error(self._describe_error(error))
                fingerprint = None
            await asyncio.sleep(due_s - time.monotonic())

    async def _run_sync_loop(self) -> None:
        while True:
            with suppress(TimeoutError):
                timeout_s = POLL_INTERVAL_S * 2 if self._peer.sync_error else _SYNC_INTERVAL_S
                await asyncio.wait_for(self._changed.wait(), timeout_s)
            self._changed.clear()
            if self._peer.problem:
                continue
            try:
                await self._sync_events()
                self._peer.sync_error = None
            except Exception as error:
                self._peer.sync_error = self._describe_error(error)

    async def _sync_events(self) -> None:
        revision = (self._peer.last_status or {}).get("incident_revision")
        if revision and revision != self._incident_revision:
            await self.refresh_incidents()
            self._incident_revision = revision
        for limit in (_SHORT_PAGE_SIZE, _FULL_PAGE_SIZE):
            response = await self.client.request_checked_json("/api/events", {"limit": limit})
            if len(events := response["events"]) < limit or self._relay.is_contiguous(events):
                break
        self._relay.relay_events(events, time.monotonic())

    def _describe_error(self, error: Exception) -> str:
        if isinstance(error, PeerError):
            return str(error)
        _log.error("peers.%s: polling failed", self._peer.name, exc_info=error)
        return "its response could not be processed; see the log"


def _compute_fingerprint(status: Json) -> list[object]:
    regions = [*status["cameras"].values(), *status.get("areas", {}).values()]
    return [
        status.get("incident_revision"),
        *((region["fault"] or {}).get("kind") for region in regions),
        *(alert["id"] for region in regions for alert in region["alerts"]),
    ]
