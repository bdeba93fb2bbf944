"""Small versioned JSON files, replaced atomically."""

from pathlib import Path
from typing import ClassVar, Self

from pydantic import ConfigDict

from edge_agent.common.schema import StrictModel, load_json
from edge_agent.common.storage import write_atomically
from edge_agent.errors import UserError


class JsonRecord(StrictModel):
    """A subclass declares its version field, of type `Version1`. Bytes are stored as base64."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    remedy: ClassVar[str] = ""
    """Appended to the error message of a file that cannot be loaded."""

    def save(self, path: Path) -> None:
        """Replace the file `path` atomically."""
        write_atomically(path, self.model_dump_json().encode())

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Return None if `path` does not exist. Raises `UserError` if it is damaged or newer."""
        try:
            return load_json(cls, path)
        except UserError as error:
            if not path.exists():
                return None
            raise UserError(f"{error}. {cls.remedy}" if cls.remedy else str(error)) from None
