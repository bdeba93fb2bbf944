"""The aggregator's side of one attempt at a secure sum, as a generator of requests."""

import secrets
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from edge_agent.federation.identity import Roster, verify_signature
from edge_agent.federation.protocol import ProtocolError, pb
from edge_agent.federation.randomness import Integers
from edge_agent.federation.round_config import RoundConfig
from edge_agent.federation.secure_aggregation import cohort, shamir
from edge_agent.federation.secure_aggregation.packing import (
    Words,
    get_word_dtype,
    to_signed,
    unpack_words,
)
from edge_agent.federation.update_strategies import select_strategy


class RoundAbortedError(Exception):
    """The attempt gave no sum, and revealed nothing."""


@dataclass(frozen=True)
class Phase:
    """Requests to send. Pass each camera's reply to `accept`, at most once, then ask for more."""

    name: str
    requests: Mapping[bytes, pb.ToCamera]
    """By device key."""
    accept: Callable[[bytes, pb.FromCamera], None]
    """Takes a device key and its reply. Raises `ProtocolError`, which counts as a dropout."""
    enough: int
    """Once this many replies are accepted, waiting for more gains nothing."""


@dataclass(frozen=True)
class CohortSum:
    total: Integers
    survivors: int
    sigma: int
    """The noise that each survivor added."""
    device_keys: tuple[bytes, ...] = ()
    """Of the survivors."""

    @property
    def variance(self) -> int:
        return self.survivors * self.sigma**2


def run_secure_sum(
    config: RoundConfig, weights: bytes, device_keys: Sequence[bytes], roster: Roster
) -> Generator[Phase, None, CohortSum]:
    """Yield the five phases in turn and return the sum. Raises `RoundAbortedError`."""
    try:
        return (yield from _SecAggServer(config, weights, device_keys, roster).run())
    except ProtocolError as error:
        raise RoundAbortedError(str(error)) from None


class _SecAggServer:
    def __init__(
        self, config: RoundConfig, weights: bytes, device_keys: Sequence[bytes], roster: Roster
    ) -> None:
        self.strategy, self.invited, self.roster = select_strategy(config), device_keys, roster
        self.attempt = secrets.token_bytes(16)
        self.start = pb.Start(round_config=config.to_bytes(), weights=weights)
        self.terms = cohort.compute_terms_digest(self.attempt, self.start)
        self.members: list[pb.Keys] = []
        self.indices: dict[bytes, int] = {}
        self.sealed: dict[int, Mapping[int, bytes]] = {}
        self.survivors: list[int] = []
        self.signatures: dict[int, bytes] = {}
        self.opened: dict[int, Mapping[int, bytes]] = {}

    def run(self) -> Generator[Phase, None, CohortSum]:
        first = pb.ToCamera(attempt=self.attempt, keys=self.start)
        requests = dict.fromkeys(self.invited, first)
        yield Phase("keys", requests, self.accept_keys, len(self.invited))
        size = len(self.members)
        self.threshold = cohort.compute_threshold(size)
        self.require_threshold(size, "sent keys")
        self.transcript = cohort.compute_transcript_digest(self.terms, self.members)
        self.bits = self.strategy.compute_modulus_bits(size)
        self.total: Words = np.zeros(self.strategy.upload_length, get_word_dtype(self.bits))

        request = pb.ToCamera(attempt=self.attempt, shares=pb.Cohort(members=self.members))
        requests = dict.fromkeys(self.indices, request)
        yield Phase("shares", requests, self.accept_shares, size)
        self.require_threshold(len(self.sealed), "shared keys")

        requests = {
            self.get_device_key(index): self.build_upload_request(index) for index in self.sealed
        }
        yield Phase("upload", requests, self.accept_upload, len(requests))
        self.require_threshold(len(self.survivors), "uploaded")

        device_keys = [self.get_device_key(index) for index in self.survivors]
        request = pb.ToCamera(attempt=self.attempt, confirm=pb.Survivors(indices=self.survivors))
        requests = dict.fromkeys(device_keys, request)
        yield Phase("confirm", requests, self.accept_signature, self.threshold)
        self.require_threshold(len(self.signatures), "confirmed")

        proof = pb.ByIndex(items=dict(list(self.signatures.items())[: self.threshold]))
        request = pb.ToCamera(attempt=self.attempt, unmask=proof)
        requests = dict.fromkeys(device_keys, request)
        yield Phase("unmask", requests, self.accept_unmask, self.threshold)
        self.require_threshold(len(self.opened), "helped to unmask")

        self.remove_masks()
        sigma = self.strategy.compute_sigma(size)
        return CohortSum(
            to_signed(self.total, self.bits), len(self.survivors), sigma, tuple(device_keys)
        )

    def require_threshold(self, count: int, action: str) -> None:
        if count < self.threshold:
            raise RoundAbortedError(f"{count} cameras {action}; threshold={self.threshold}")

    def get_device_key(self, index: int) -> bytes:
        return self.members[index].credential.device_key

    def build_upload_request(self, index: int) -> pb.ToCamera:
        items = {sender: row[index] for sender, row in self.sealed.items() if sender != index}
        return pb.ToCamera(attempt=self.attempt, upload=pb.ByIndex(items=items))

    def accept_keys(self, device_key: bytes, reply: pb.FromCamera) -> None:
        if reply.keys.credential.device_key != device_key or reply.keys.ByteSize() > 512:
            raise ProtocolError("another camera's keys, or more than keys")
        cohort.check_keys(reply.keys, self.terms, self.roster)
        self.indices[device_key] = len(self.members)
        self.members.append(reply.keys)

    def accept_shares(self, device_key: bytes, reply: pb.FromCamera) -> None:
        index = self.indices[device_key]
        peers = set(range(len(self.members))) - {index}
        self.sealed[index] = _validate_shares(reply.shares, peers, cohort.SEALED_BYTES)

    def accept_upload(self, device_key: bytes, reply: pb.FromCamera) -> None:
        self.total += unpack_words(reply.upload.packed, self.strategy.upload_length, self.bits)
        self.survivors.append(self.indices[device_key])

    def accept_signature(self, device_key: bytes, reply: pb.FromCamera) -> None:
        index = self.indices[device_key]
        outcome = cohort.get_outcome_parts(self.transcript, self.sealed, self.survivors)
        public_key = self.members[index].credential.identity
        verify_signature(public_key, reply.confirm, "survivors", *outcome)
        self.signatures[index] = reply.confirm

    def accept_unmask(self, device_key: bytes, reply: pb.FromCamera) -> None:
        shares = _validate_shares(reply.unmask, set(self.sealed), shamir.SHARE_BYTES)
        self.opened[self.indices[device_key]] = shares

    def remove_masks(self) -> None:
        helpers = sorted(self.opened)[: self.threshold]
        survivors = {index: self.members[index].mask_key for index in self.survivors}
        for index in self.sealed:
            shares = {helper: self.opened[helper][index] for helper in helpers}
            secret = shamir.combine_shares(shares)
            if index in survivors:
                is_authentic = cohort.commit_seed(secret) == self.members[index].seed_commitment
                self.total -= cohort.derive_self_mask(secret, self.transcript, self.total)
            else:
                key = X25519PrivateKey.from_private_bytes(secret)
                is_authentic = key.public_key().public_bytes_raw() == self.members[index].mask_key
                cohort.add_pair_masks(self.total, key, index, survivors, self.transcript)
            if not is_authentic:
                raise RoundAbortedError("a camera sent a false share")


def _validate_shares(message: pb.ByIndex, indices: set[int], size: int) -> dict[int, bytes]:
    items = dict(message.items)
    if items.keys() != indices or any(len(item) != size for item in items.values()):
        raise ProtocolError("shares of the wrong number or length")
    return items
