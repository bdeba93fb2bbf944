# ruff: noqa: UP006, UP035, UP045
"""The messages between a parent and its workers: a 4-byte length, that much JSON, then a payload.

This file runs on Python 3.6 and imports only the standard library, so that a worker under another
interpreter can load it with `runpy.run_path`.
"""

import json
import os
from typing import Any, BinaryIO, Callable, Dict, Optional, Tuple

_LENGTH_BYTES = 4
_MAX_HEADER_BYTES = 1 << 30


def encode_header(message: Dict[str, Any], payload_size: int) -> bytes:
    """Return the length-prefixed JSON of `message`, which `payload_size` bytes will follow."""
    header = json.dumps(dict(message, bytes=payload_size)).encode()
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header


def write_message(stream: BinaryIO, message: Dict[str, Any], payload: Any = b"") -> None:
    """Write and flush one message. `payload` is any buffer of bytes, and is not copied."""
    stream.write(encode_header(message, len(payload)))
    stream.write(payload)
    stream.flush()


def read_message(
    read_bytes: Callable[[int], Any], max_header_bytes: int = _MAX_HEADER_BYTES
) -> Optional[Tuple[Dict[str, Any], Any]]:
    """Return the next message and its payload, or None if the input ends before they do.

    `read_bytes(count)` returns fewer bytes only at the end. Raises `ValueError` for other data.
    """
    prefix = read_bytes(_LENGTH_BYTES)
    if len(prefix) < _LENGTH_BYTES:
        return None
    header_size = int.from_bytes(prefix, "little")
    if header_size > max_header_bytes:
        raise ValueError(f"header_size={header_size} exceeds max_header_bytes={max_header_bytes}")
    header = read_bytes(header_size)
    if len(header) < header_size:
        return None
    message = json.loads(header.decode())
    payload_size = message.pop("bytes")
    payload = read_bytes(payload_size)
    return (message, payload) if len(payload) == payload_size else None


def open_reply_stream() -> BinaryIO:
    """In a worker, return standard output, and redirect what libraries print to standard error."""
    stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return stream
