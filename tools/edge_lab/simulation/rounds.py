"""The round loop of every simulation, and a fleet that runs the protocol in one process."""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Protocol, override

import numpy as np
from numpy.random import Generator

from edge_agent.common.arrays import Floats
from edge_agent.federation.identity import Identity, Roster, Signer, issue_credential
from edge_agent.federation.privacy.ledger import Ledger
from edge_agent.federation.privacy.noise import NoiseSource
from edge_agent.federation.protocol import encode_weights, parse_message, pb
from edge_agent.federation.randomness import Integers
from edge_agent.federation.round_config import RoundConfig
from edge_agent.federation.round_handler import RoundDataSource, RoundHandler
from edge_agent.federation.secure_aggregation.cohort import MIN_COHORT, split_into_cohorts
from edge_agent.federation.secure_aggregation.packing import MAX_BITS
from edge_agent.federation.settings import PrivacyBudget
from edge_agent.federation.update_strategies import select_strategy
from edge_aggregator.secure_aggregation import CohortSum, Phase, RoundAbortedError, run_secure_sum
from edge_aggregator.strategy import ServerStrategy, TrainingSettings

DropoutPredicate = Callable[[int, str], bool]
"""Returns whether the camera with this index sends no reply in the phase with this name."""


class Federation(Protocol):
    def run_round(self) -> bool:
        """Run the next round, and return whether more rounds remain."""


def run_rounds(federation: Federation, on_round: Callable[[int], None] | None = None) -> float:
    """Run all rounds, and return their CPU seconds. `on_round` receives each round's number."""
    round_number, cpu_time_s, has_more_rounds = 0, 0.0, True
    while has_more_rounds:
        start_time_s = time.thread_time()
        has_more_rounds = federation.run_round()
        cpu_time_s += time.thread_time() - start_time_s
        round_number += 1
        if on_round:
            on_round(round_number)
    return cpu_time_s


class _SimulatedNoiseSource(NoiseSource):
    def __init__(self, key: bytes | None, scale: float) -> None:
        super().__init__(key)
        self._scale = scale

    @override
    def add_noise(self, total: Integers, sigma: int) -> Integers:
        return super().add_noise(total, sigma and max(round(sigma * self._scale), 1))


class InProcessFleet:
    def __init__(
        self,
        data_sources: Sequence[RoundDataSource],
        budget: PrivacyBudget,
        *,
        rng: Generator | None = None,
        noise_scale: float = 1,
    ) -> None:
        """Enroll one camera for each data source.

        `rng` makes noise, dither and sparsity masks reproducible; without it they are secret, as
        on a camera. `noise_scale` multiplies each camera's sigma, for audits.
        """
        self._rng, self._noise_scale = rng, noise_scale
        invite_signers = [Signer(secrets.token_bytes(32)) for _ in data_sources]
        self.device_keys = [signer.public for signer in invite_signers]
        self.owner = Signer(secrets.token_bytes(32))
        entries = [pb.RosterEntry(key=key) for key in self.device_keys]
        self.roster = Roster.issue_signed(self.owner, 1, entries)
        self.handlers = []
        for invite_signer, source in zip(invite_signers, data_sources, strict=True):
            signer = Signer(secrets.token_bytes(32))
            identity = Identity(signer, issue_credential(invite_signer, signer))
            roster = Roster(self.roster.signed, self.owner.public)
            ledger = Ledger(None, budget.rho, create=True)
            handler = RoundHandler(identity, roster, ledger, source, self._create_noise_source)
            self.handlers.append(handler)
        self.uploaded_bytes = self.downloaded_bytes = 0
        """Encoded bytes over all cameras and rounds."""

    def sample_seed(self) -> bytes | None:
        return self._rng.bytes(32) if self._rng else None

    def _create_noise_source(self) -> NoiseSource:
        return _SimulatedNoiseSource(self.sample_seed(), self._noise_scale)

    def get_max_rho(self) -> float:
        """Return the largest cost charged to any window."""
        return max(handler.ledger.get_spending().max_rho for handler in self.handlers)

    def compute_secure_sums(
        self, config: RoundConfig, state: Floats, drops_out: DropoutPredicate | None = None
    ) -> list[CohortSum]:
        """Run one round, and return the sum of each cohort that did not abort."""
        sums = []
        for cohort in split_into_cohorts(self.device_keys):
            phases = run_secure_sum(config, encode_weights(state), cohort, self.roster)
            try:
                while True:
                    self._run_phase(next(phases), drops_out)
            except StopIteration as finished:
                sums.append(finished.value)
            except RoundAbortedError:
                continue
        return sums

    def _run_phase(self, phase: Phase, drops_out: DropoutPredicate | None) -> None:
        for device_key, request in phase.requests.items():
            index = self.device_keys.index(device_key)
            if drops_out and drops_out(index, phase.name):
                continue
            sent = request.SerializeToString()
            parsed = parse_message(pb.ToCamera, sent)
            received = self.handlers[index].handle_request(parsed).SerializeToString()
            self.downloaded_bytes += len(sent)
            self.uploaded_bytes += len(received)
            if (reply := parse_message(pb.FromCamera, received)).HasField(phase.name):
                phase.accept(device_key, reply)

    def compute_plain_sums(self, config: RoundConfig, state: Floats) -> list[CohortSum]:
        """Run one round without masks, so that the aggregator sees each camera's upload."""
        sums, strategy = [], select_strategy(config)
        for cohort in split_into_cohorts(self.handlers):
            size = len(cohort)
            uploads = [handler.compute_private_update(strategy, state, size) for handler in cohort]
            self.uploaded_bytes += size * strategy.upload_length * MAX_BITS // 8
            sigma = round(strategy.compute_sigma(size) * self._noise_scale)
            sums.append(CohortSum(np.sum(uploads, axis=0), size, sigma))
        return sums

    def execute_run(self, server: ServerStrategy, settings: TrainingSettings) -> bool:
        """Execute one scheduled run, and return whether it produced a new model."""
        federation = CameraFederation(self, server, settings, evaluates=True)
        run_rounds(federation)
        return federation.has_new_model


class CameraFederation:
    """The update rule that cameras use, as a `Federation`."""

    def __init__(
        self,
        fleet: InProcessFleet,
        server: ServerStrategy,
        settings: TrainingSettings,
        *,
        window_count: int | None = None,
        masked: bool = True,
        evaluates: bool = False,
    ) -> None:
        """Start a run on `server`. With a known `window_count`, the count round is skipped."""
        self.fleet, self.server, self.has_new_model = fleet, server, False
        self._compute_sums = fleet.compute_secure_sums if masked else fleet.compute_plain_sums
        server.start_run(settings, evaluates=evaluates)
        if window_count is not None:
            server.start_training_rounds(window_count, len(fleet.handlers))

    def run_round(self) -> bool:
        server = self.server
        assert server.run
        config = server.build_round_config(self.fleet.roster.number, self.fleet.sample_seed())
        if not (sums := self._compute_sums(config, server.get_round_state())):
            raise RoundAbortedError(f"no cohort finished; a fleet needs {MIN_COHORT} cameras")
        self.has_new_model = server.apply_round_result(config, sums)
        return server.run is not None
