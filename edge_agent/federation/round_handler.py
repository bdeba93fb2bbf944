"""Handles the aggregator's requests within the camera's own limits. Its only I/O is the ledger."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from edge_agent.common.arrays import Floats
from edge_agent.federation.algorithms.base import Arrays
from edge_agent.federation.identity import Identity, Roster
from edge_agent.federation.local_steps import GradientSource
from edge_agent.federation.privacy.ledger import Ledger
from edge_agent.federation.privacy.noise import NoiseSource
from edge_agent.federation.protocol import ProtocolError, decode_weights, pb
from edge_agent.federation.randomness import Integers
from edge_agent.federation.round_config import ModelSpec, RoundConfig
from edge_agent.federation.secure_aggregation.client import SecAggClient
from edge_agent.federation.secure_aggregation.cohort import PHASES, compute_terms_digest
from edge_agent.federation.update_strategies import UpdateInputs, UpdateStrategy, select_strategy

logger = logging.getLogger(__name__)


class WindowSource(GradientSource, Protocol):
    """The camera's labelled windows."""

    def list_windows(self) -> Sequence[str]:
        """Return every labelled window that may train. An id never changes or returns."""

    def is_busy(self) -> bool:
        """Return whether to send only noise. The result must not depend on the windows."""


class RoundDataSource(WindowSource, Protocol):
    @property
    def shape(self) -> ModelSpec: ...


@dataclass
class _Attempt:
    attempt_id: bytes
    strategy: UpdateStrategy
    state: Floats
    secagg_client: SecAggClient
    exchanges: list[tuple[pb.ToCamera, pb.FromCamera]] = field(default_factory=list)


class RoundHandler:
    """Not thread-safe."""

    def __init__(
        self,
        identity: Identity,
        roster: Roster,
        ledger: Ledger,
        data_source: RoundDataSource,
        create_noise_source: Callable[[], NoiseSource] = NoiseSource,
        max_local_epochs: int = 100,
    ) -> None:
        """Only simulators pass `create_noise_source`; the default is cryptographically random."""
        self.identity, self.roster, self.ledger = identity, roster, ledger
        self.data_source, self._create_noise_source = data_source, create_noise_source
        self._max_local_epochs = max_local_epochs
        self.window_source: WindowSource | None = None
        """If set, uploads read it in place of `data_source`."""
        self.round_config: RoundConfig | None = None
        """The latest config that the camera accepted."""
        self._attempt: _Attempt | None = None
        self._memory_by_run: dict[bytes, Arrays] = {}

    def handle_request(self, request: pb.ToCamera) -> pb.FromCamera:
        """Return the reply to one phase's request. A repeated request gets the same bytes."""
        try:
            reply = self._dispatch_request(request)
        except ProtocolError as error:
            logger.warning("Refused the aggregator's request: %s", error)
            self._attempt = None
            reply = pb.FromCamera(decline=str(error))
        reply.attempt = request.attempt
        return reply

    def _dispatch_request(self, request: pb.ToCamera) -> pb.FromCamera:
        phase, attempt = request.WhichOneof("kind"), self._attempt
        if not attempt or attempt.attempt_id != request.attempt:
            if phase != "keys":
                raise ProtocolError(f"phase {phase} of an attempt that this camera did not start")
            attempt = self._start_attempt(request)
        for earlier_request, reply in attempt.exchanges:
            if earlier_request == request:
                return reply
        phase_index = len(attempt.exchanges)
        if phase_index == len(PHASES) or phase != PHASES[phase_index]:
            raise ProtocolError(f"phase {phase} is out of order, or changed since it was answered")
        # Any failure in this phase ends the attempt, so that no phase can run twice.
        self._attempt = None
        reply = self._run_phase(attempt, request)
        attempt.exchanges.append((request, reply))
        self._attempt = attempt
        return reply

    def _start_attempt(self, request: pb.ToCamera) -> _Attempt:
        config, spec = RoundConfig.from_bytes(request.keys.round_config), self.data_source.shape
        if (config.trunk, config.size) != (spec.trunk, spec.size):
            raise ProtocolError("the round's trunk or size differs from this camera's model")
        if config.roster_number != self.roster.number:
            raise ProtocolError(
                f"roster_number={config.roster_number}, but this camera has {self.roster.number}"
            )
        if config.local and config.local.local_epochs > self._max_local_epochs:
            raise ProtocolError(
                f"local_epochs={config.local.local_epochs} exceeds this camera's "
                f"federation.max_local_epochs={self._max_local_epochs}"
            )
        strategy = select_strategy(config)
        state = decode_weights(request.keys.weights, strategy.state_size)
        terms = compute_terms_digest(request.attempt, request.keys)
        self.round_config = config
        secagg_client = SecAggClient(self.identity, self.roster, terms)
        return _Attempt(request.attempt, strategy, state, secagg_client)

    def _run_phase(self, attempt: _Attempt, request: pb.ToCamera) -> pb.FromCamera:
        secagg_client = attempt.secagg_client
        match request.WhichOneof("kind"):
            case "keys":
                return pb.FromCamera(keys=secagg_client.keys)
            case "shares":
                return pb.FromCamera(shares=secagg_client.share_secrets(request.shares))
            case "upload":
                secagg_client.open_shares(request.upload)
                strategy, cohort_size = attempt.strategy, secagg_client.cohort_size
                bits = strategy.compute_modulus_bits(cohort_size)
                update = self.compute_private_update(strategy, attempt.state, cohort_size)
                packed = secagg_client.mask_vector(update, bits)
                upload = pb.Upload(packed=packed, releases=self.ledger.get_release_count())
                return pb.FromCamera(upload=upload)
            case "confirm":
                return pb.FromCamera(confirm=secagg_client.confirm_survivors(request.confirm))
            case _:
                return pb.FromCamera(unmask=secagg_client.reveal_shares(request.unmask))

    def compute_private_update(
        self, strategy: UpdateStrategy, state: Floats, cohort_size: int
    ) -> Integers:
        """Charge the ledger, then return the noised integers that the masks will hide."""
        strategy.compute_sigma(cohort_size)  # Rejects an unusable config before any charge.
        source = self.window_source or self.data_source
        windows = strategy.charge_windows(self.ledger, self._list_available_windows(source))
        run_id, noise = strategy.config.run, self._create_noise_source()
        memory = self._memory_by_run.get(run_id, {})
        self._memory_by_run = {run_id: memory}
        inputs = UpdateInputs(source, windows, state, cohort_size, memory, noise)
        return strategy.compute_update(inputs)

    def _list_available_windows(self, source: WindowSource) -> Sequence[str]:
        try:
            if source.is_busy():
                return ()
            windows = source.list_windows()
        except TimeoutError:
            return ()
        except Exception:
            # Dropping out would tell the aggregator something about the camera's labels.
            logger.exception("Could not list the labelled windows; sending noise alone")
            return ()
        self.ledger.retire_invalidated_windows(windows)
        return windows
