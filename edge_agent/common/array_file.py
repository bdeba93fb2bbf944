"""Arrays that a camera derives from its view, kept across restarts."""

import logging
import threading
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from edge_agent.common.storage import write_atomically
from edge_agent.errors import UserError

type Arrays = dict[str, NDArray[Any]]

ARRAY_FILE_VERSION = 1
_log = logging.getLogger(__name__)


class ArrayFile:
    """A safetensors file with a key that identifies the settings its arrays are valid for.

    The constructor reads it, unless `discard_stored`. An unreadable file counts as missing, since
    its content can be derived again. One from a newer release raises `UserError`.
    """

    def __init__(self, path: Path, *, discard_stored: bool = False) -> None:
        self._path = path
        self._stored = {} if discard_stored else self._read_file()

    def take_arrays(self, key: str) -> Arrays | None:
        """Return the arrays that were stored under `key`, on the first call only."""
        stored, self._stored = self._stored, {}
        return stored.get(key)

    def save_arrays(self, key: str, arrays: Arrays) -> None:
        """Replace the file on another thread, so that the frame loop never waits for the disk."""
        content = save(arrays, {"version": str(ARRAY_FILE_VERSION), "for": key})
        threading.Thread(target=self._write_file, args=[content]).start()

    def _write_file(self, content: bytes) -> None:
        try:
            write_atomically(self._path, content)
        except OSError as error:
            message = "%s: %s; a change of the view during a restart will go unnoticed"
            _log.warning(message, self._path, error.strerror)

    def _read_file(self) -> dict[str, Arrays]:
        try:
            with safe_open(self._path, "np") as file:
                metadata, names = file.metadata() or {}, file.keys()
                if int(metadata["version"]) > ARRAY_FILE_VERSION:
                    raise UserError(
                        f"{self._path}: written by a newer edge-agent; upgrade, or delete it"
                    )
                return {metadata["for"]: {name: file.get_tensor(name) for name in names}}
        except FileNotFoundError:
            return {}
        except (OSError, SafetensorError, KeyError, ValueError):
            _log.warning("%s is unreadable; the present view replaces it", self._path)
            return {}
