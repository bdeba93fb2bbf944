"""A camera's outgoing connection to its aggregator: one long-lived stream, with retries."""

import asyncio
import logging
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from edge_agent.common.arrays import Floats
from edge_agent.errors import UserError
from edge_agent.federation.channel import (
    AggregatorStream,
    UnreachableError,
    translate_protocol_errors,
)
from edge_agent.federation.deadline import DeadlineSource
from edge_agent.federation.enrollment import DeviceFiles, Enrollment
from edge_agent.federation.identity import Roster, verify_signature
from edge_agent.federation.privacy.ledger import Ledger
from edge_agent.federation.protocol import ProtocolError, decode_weights, parse_message, pb
from edge_agent.federation.round_handler import RoundDataSource, RoundHandler
from edge_agent.federation.secure_aggregation.cohort import PHASES
from edge_agent.federation.settings import FederationSettings

logger = logging.getLogger(__name__)
_FIRST_RETRY_S = 0.25
_LAST_RETRY_S = 30
_BUDGET_WARNING = (
    "the aggregator asks for more than this device's federation.epsilon allows, "
    "so its labels enter fewer rounds, or none"
)


class LocalDataSource(RoundDataSource, Protocol):
    """The camera's labelled windows, and the receiver of global models."""

    def start_worker(self) -> bool:
        """Start what computes gradients, reading no window. Return whether it was stopped."""

    def receive_global_model(self, version: int, weights: Floats) -> None:
        """Accept `weights` without blocking. The aggregator never learns whether they are used."""

    def withdraw_models(self) -> None:
        """Stop serving every model that rests on other fleet weights than the last received."""


@dataclass(frozen=True)
class LinkStatus:
    state: Literal["not enrolled", "connecting", "connected", "stopped"]
    detail: str = ""


class FleetClient:
    """`run` serves the aggregator's requests until it is cancelled. It waits for an enrolment."""

    def __init__(
        self, state_dir: Path, settings: FederationSettings, data_source: LocalDataSource
    ) -> None:
        self.files, self.settings, self.data_source = DeviceFiles(state_dir), settings, data_source
        self.status = LinkStatus("connecting")
        self.handler: RoundHandler | None = None
        self.model_version: int | None = None
        self._executor = ThreadPoolExecutor(1, "fleet-windows")

    async def run(self) -> None:
        wait_s = _FIRST_RETRY_S
        while True:
            try:
                if enrollment := self.files.load_enrollment():
                    await self._run_session(enrollment)
                status, wait_s = LinkStatus("not enrolled"), 1
            except UnreachableError as error:
                if self.status.state in ("connected", "not enrolled"):
                    wait_s = _FIRST_RETRY_S
                status = LinkStatus("connecting", str(error))
            except (UserError, OSError) as error:
                status = LinkStatus("stopped", str(error))
            except Exception:
                logger.exception("The fleet connection failed")
                status = LinkStatus("stopped", "an internal error; see the log")
            if status != self.status and status.detail:
                logger.warning("Fleet: %s", status.detail)
            self.status = status
            # Jitter, so that the whole fleet does not reconnect to a restarted aggregator at once.
            await asyncio.sleep(wait_s * random.uniform(0.5, 1))
            wait_s = min(2 * wait_s, _LAST_RETRY_S)

    async def _run_session(self, enrollment: Enrollment) -> None:
        # Reopened for each session, so that a ledger that was removed or replaced is noticed.
        with (
            closing(Ledger(self.files.ledger, self.settings.rho)) as ledger,
            translate_protocol_errors(),
        ):
            ledger.verify_anchor()
            tokens, roster = self.files.load_tokens(enrollment), self.files.load_roster(enrollment)
            hello = pb.Hello(
                shape=self.data_source.shape.to_wire(),
                roster_number=roster.number if roster else 0,
                token=tokens.current,
                next_token=tokens.next,
                releases=ledger.get_release_count(),
            )
            async with enrollment.open_stream() as stream:
                await enrollment.perform_handshake(stream, hello)
                await asyncio.to_thread(self.files.store_token, enrollment, tokens.next)
                if not roster:
                    first_message = await stream.receive(pb.ToCamera)
                    roster = self._accept_roster(first_message, enrollment, None)
                identity = enrollment.build_identity()
                if not self.handler or self.handler.identity.credential != identity.credential:
                    self.handler = RoundHandler(
                        identity,
                        roster,
                        ledger,
                        self.data_source,
                        max_local_epochs=self.settings.max_local_epochs,
                    )
                roster.pinned_identities = self.files.load_peer_identities()
                self.handler.roster = roster
                # The handler outlives the connection, so that a retry gets the same bytes.
                self.handler.ledger = ledger
                self.status = LinkStatus("connected")
                logger.info("Fleet: connected to %s as %s", enrollment.address, enrollment.name)
                while True:
                    await self._handle_message(stream, enrollment, self.handler)

    def _accept_roster(
        self, message: pb.ToCamera, enrollment: Enrollment, current_roster: Roster | None
    ) -> Roster:
        roster = Roster(message.roster, enrollment.owner_key)
        minimum = current_roster.number if current_roster else enrollment.roster_number
        if roster.number < minimum:
            raise ProtocolError(f"roster number {roster.number}, below the minimum {minimum}")
        self.files.store_roster(roster)
        roster.pinned_identities = self.files.load_peer_identities()
        return roster

    async def _handle_message(
        self, stream: AggregatorStream, enrollment: Enrollment, handler: RoundHandler
    ) -> None:
        message = await stream.receive(pb.ToCamera)
        kind = message.WhichOneof("kind")
        if kind == "roster":
            handler.roster = self._accept_roster(message, enrollment, handler.roster)
        elif kind == "model":
            weights = decode_weights(message.model.weights, self.data_source.shape.size)
            self.data_source.receive_global_model(message.model.version, weights)
            self.model_version = message.model.version
            if message.model.HasField("rollback"):
                self._apply_rollback(message.model.rollback, enrollment)
        elif kind == "ping":
            await stream.send(pb.FromCamera(ping=pb.Empty()))
        elif kind in PHASES:
            reply = await self.handle_request(handler, message)
            if kind == "shares":
                self.files.store_peer_identities(handler.roster.pinned_identities)
            await stream.send(reply)
            self._update_budget_status(handler)

    def _apply_rollback(self, signed: pb.Signed, enrollment: Enrollment) -> None:
        """Withdraw models once for each rollback command that the owner signed."""
        verify_signature(enrollment.owner_key, signed.signature, "command", signed.body)
        command, applied = parse_message(pb.Command, signed.body), self.files.load_rollbacks()
        if (
            command.HasField("rollback")
            and self.data_source.shape.trunk.startswith(command.rollback.trunk)
            and command.nonce not in applied
        ):
            self.data_source.withdraw_models()
            self.files.store_rollbacks([*applied, command.nonce])

    def _update_budget_status(self, handler: RoundHandler) -> None:
        exceeds_budget = handler.round_config and handler.round_config.rho > self.settings.rho
        status = LinkStatus("connected", _BUDGET_WARNING if exceeds_budget else "")
        if exceeds_budget and status != self.status:
            logger.warning("Fleet: %s", _BUDGET_WARNING)
        self.status = status

    async def handle_request(self, handler: RoundHandler, request: pb.ToCamera) -> pb.FromCamera:
        """Return the reply to `request`. An upload leaves after `pace_s` for each pass."""
        if not (request.HasField("upload") and handler.round_config):
            return handler.handle_request(request)
        start_time_s, pace_s = time.monotonic(), self.settings.pace_s
        if await asyncio.to_thread(self.data_source.start_worker):
            await self.wait_for_departure(start_time_s, 1)
            start_time_s = time.monotonic()
        pass_count = handler.round_config.pass_count
        source = handler.window_source = DeadlineSource(self.data_source, self._executor, pace_s)
        reply = await asyncio.to_thread(handler.handle_request, request)
        await self.wait_for_departure(start_time_s, pass_count)
        if source.has_timed_out:
            logger.warning(
                "Fleet: some windows missed this round; raise federation.pace_s=%g", pace_s
            )
        return reply

    async def wait_for_departure(self, start_time_s: float, pass_count: int) -> None:
        """Sleep until `pass_count` times `pace_s` after `start_time_s`, or the next multiple."""
        elapsed_s, pace_s = time.monotonic() - start_time_s, self.settings.pace_s
        await asyncio.sleep(max(pass_count * pace_s - elapsed_s, -elapsed_s % pace_s))
