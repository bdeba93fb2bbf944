"""The messages of `fleet_v1.proto`.

Generate them from the repository's root, with grpcio-tools 1.70 so that protobuf 5.29 loads them:

    python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. \
        edge_agent/federation/protocol/fleet_v1.proto
"""

import numpy as np
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray

from edge_agent.federation.protocol import fleet_v1_pb2 as pb

__all__ = ["SERVICE", "ProtocolError", "decode_weights", "encode_weights", "parse_message", "pb"]

SERVICE = "edge_agent.fleet.v1.Fleet"


class ProtocolError(Exception):
    """A peer's message breaks the protocol or a limit. The text says how."""


def parse_message[MessageT: Message](kind: type[MessageT], data: bytes) -> MessageT:
    """Decode `data` as a message of type `kind`. Raises `ProtocolError`."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise ProtocolError(f"a malformed {kind.__name__} message") from None


def encode_weights(weights: NDArray[np.float32]) -> bytes:
    """Return `weights` as little-endian float32 bytes."""
    return weights.astype("<f4", copy=False).tobytes()


def decode_weights(data: bytes, size: int) -> NDArray[np.float32]:
    """Return a read-only vector of `size` finite numbers. Raises `ProtocolError`."""
    if len(data) != 4 * size or not np.isfinite(weights := np.frombuffer(data, "<f4")).all():
        raise ProtocolError(f"the model is not {size} finite values")
    return weights
