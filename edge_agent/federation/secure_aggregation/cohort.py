"""What both sides of a secure sum derive in the same way."""

from collections.abc import Iterable, Sequence

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from edge_agent.federation.identity import Roster, compute_digest, verify_signature
from edge_agent.federation.protocol import ProtocolError, pb
from edge_agent.federation.randomness import RandomStream
from edge_agent.federation.secure_aggregation.packing import Words
from edge_agent.federation.secure_aggregation.shamir import SHARE_BYTES

PHASES = ("keys", "shares", "upload", "confirm", "unmask")
MIN_COHORT = 5
MAX_COHORT = 32
SEALED_BYTES = 2 * SHARE_BYTES + 16
"""Two shares and their authentication tag."""


def compute_threshold(cohort_size: int) -> int:
    """Return the fewest cameras that may finish a sum."""
    return max(MIN_COHORT, 2 * cohort_size // 3 + 1)


def split_into_cohorts[T](cameras: Sequence[T]) -> list[Sequence[T]]:
    """Split cameras evenly into the fewest cohorts, or none if there are too few."""
    count = -(-len(cameras) // MAX_COHORT) if len(cameras) >= MIN_COHORT else 0
    return [cameras[index::count] for index in range(count)]


def compute_terms_digest(attempt: bytes, start: pb.Start) -> bytes:
    """Hash the attempt id, round config and weights. Cameras that received different ones abort."""
    return compute_digest("terms", attempt, start.round_config, start.weights)


def get_key_parts(keys: pb.Keys) -> tuple[bytes, ...]:
    """Return the fields of `keys` that the camera's signature covers."""
    return keys.credential.device_key, keys.channel_key, keys.mask_key, keys.seed_commitment


def check_keys(keys: pb.Keys, terms: bytes, roster: Roster) -> None:
    """Raises `ProtocolError` unless a camera on the roster signed these keys for these terms."""
    if any(len(part) != 32 for part in get_key_parts(keys)):
        raise ProtocolError("a key of the wrong length")
    roster.verify_credential(keys.credential)
    verify_signature(keys.credential.identity, keys.signature, "keys", terms, *get_key_parts(keys))


def compute_transcript_digest(terms: bytes, members: Iterable[pb.Keys]) -> bytes:
    """Hash the cohort's keys. They are ephemeral, so nothing bound to the hash can be replayed."""
    parts = (part for keys in members for part in (keys.credential.identity, *get_key_parts(keys)))
    return compute_digest("transcript", terms, *parts)


def get_outcome_parts(
    transcript: bytes, sharers: Iterable[int], survivors: Iterable[int]
) -> tuple[bytes, ...]:
    """Return what cameras sign to agree on who dropped out."""
    return transcript, bytes(sorted(sharers)), bytes(sorted(survivors))


def commit_seed(seed: bytes) -> bytes:
    """Return the 32-byte commitment to a self mask's `seed`."""
    return compute_digest("seed commitment", seed)


def derive_key(secret: bytes, transcript: bytes, purpose: str) -> bytes:
    """Return a 32-byte key from `secret`, bound to the cohort's `transcript` and to `purpose`."""
    return HKDF(hashes.SHA256(), 32, salt=transcript, info=purpose.encode()).derive(secret)


def derive_shared_secret(private_key: X25519PrivateKey, peer_public_key: bytes) -> bytes:
    """Return the X25519 secret. Raises `ProtocolError` for an invalid `peer_public_key`."""
    try:
        return private_key.exchange(X25519PublicKey.from_public_bytes(peer_public_key))
    except ValueError:
        raise ProtocolError("a peer's key is unusable") from None


def derive_self_mask(seed: bytes, transcript: bytes, like: Words) -> Words:
    """Expand `seed` into a mask with the length and dtype of `like`."""
    return RandomStream(derive_key(seed, transcript, "self mask")).read_words(len(like), like.dtype)


def add_pair_masks(
    words: Words, key: X25519PrivateKey, index: int, peers: dict[int, bytes], transcript: bytes
) -> None:
    """Add a camera's half of the mask that it shares with each peer, given their mask keys."""
    for peer_index, public in peers.items():
        secret = derive_shared_secret(key, public)
        stream = RandomStream(derive_key(secret, transcript, "pair mask"))
        if index < peer_index:
            words += stream.read_words(len(words), words.dtype)
        else:
            words -= stream.read_words(len(words), words.dtype)
