"""Shamir's secret sharing of 32-byte secrets. Index p holds the polynomial's value at p + 1."""

import secrets
from collections.abc import Mapping
from functools import lru_cache
from math import prod

_PRIME = 2**255 - 19
SHARE_BYTES = 32


def generate_secret() -> bytes:
    """Return a uniformly random field element, in `SHARE_BYTES` bytes."""
    return secrets.randbelow(_PRIME).to_bytes(SHARE_BYTES, "little")


def split_secret(secret: bytes, *, threshold: int, indices: int) -> list[bytes]:
    """Return a share of `secret` for each index. Fewer than `threshold` reveal nothing."""
    coefficients = [secrets.randbelow(_PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret, "little"))
    shares = []
    for x in range(1, indices + 1):
        value = 0
        for coefficient in coefficients:
            value = value * x + coefficient
        shares.append((value % _PRIME).to_bytes(SHARE_BYTES, "little"))
    return shares


@lru_cache(maxsize=64)
def _compute_lagrange_weights(indices: tuple[int, ...]) -> list[int]:
    return [
        prod(q + 1 for q in indices if q != p)
        * pow(prod(q - p for q in indices if q != p), -1, _PRIME)
        for p in indices
    ]


def combine_shares(shares: Mapping[int, bytes]) -> bytes:
    """Return the secret, given at least the threshold's number of shares by index."""
    terms = zip(_compute_lagrange_weights(tuple(shares)), shares.values(), strict=True)
    total = sum(weight * int.from_bytes(share, "little") for weight, share in terms)
    return (total % _PRIME).to_bytes(SHARE_BYTES, "little")
