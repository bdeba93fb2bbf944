"""Built engines and timing caches on disk. A damaged or foreign file reads as absent."""

import contextlib
import hashlib
import logging
import os
from pathlib import Path

from edge_agent.common.storage import write_atomically
from edge_agent.engines.engine import Precision
from edge_agent.engines.tensorrt.client import Gpu

_log = logging.getLogger(__name__)
_FORMAT = b"edge-agent engine 1\n"
_MAX_ENGINES = 48


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "edge-agent/engines")


def get_engine_path(graph: bytes, precision: Precision, gpu: Gpu) -> Path:
    """Name an engine by all that it depends on, so that a stale one is never found."""
    digest = hashlib.sha256(_FORMAT + repr(gpu).encode() + graph).hexdigest()
    return get_cache_directory() / f"{digest[:32]}.{precision}.engine"


def get_timing_cache_path(gpu: Gpu) -> Path:
    """Return the path of TensorRT's timing cache for `gpu`."""
    digest = hashlib.sha256(_FORMAT + repr(gpu).encode()).hexdigest()
    return get_cache_directory() / f"{digest[:32]}.timings"


def _compute_header(path: Path, content: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(path.name.encode() + content).digest()


def read_entry(path: Path) -> bytes | None:
    """Return the content of the cache file `path`, or None if it is missing or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    content = data[len(_compute_header(path, b"")) :]
    if not data.startswith(_compute_header(path, content)):
        _log.warning("%s is damaged, and will be built again", path)
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return content


def write_entry(path: Path, content: bytes) -> None:
    """Store `content`, and evict the least recently used entries with the same suffix."""
    try:
        write_atomically(path, _compute_header(path, content) + content)
        others = sorted({*path.parent.glob(f"*{path.suffix}")} - {path}, key=os.path.getmtime)
        for old in others[: 1 - _MAX_ENGINES]:
            old.unlink()
    except OSError as error:
        _log.warning("The next start will build the engine again: %s", error)
