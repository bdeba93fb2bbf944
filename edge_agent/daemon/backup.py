"""Write the config and the state directory to one ZIP archive, also while the daemon runs.

Members are `manifest.json`, `config/PATH` relative to the config's directory, and `state/PATH`.
"""

import os
import shutil
import sqlite3
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from edge_agent import __version__
from edge_agent.common.schema import StrictModel
from edge_agent.common.versions import Version1
from edge_agent.daemon.config import Config
from edge_agent.errors import UserError
from edge_agent.outputs.clock import format_iso_time
from edge_agent.outputs.history.recovery import READ_ERRORS, get_wal_path, is_damage

MANIFEST_NAME = "manifest.json"
REPLACED_PREFIX = "before-restore-"
"""Starts the name of each subdirectory in which a restore keeps the state that it replaced."""
_DATABASE_SUFFIXES = (".db", ".sqlite")
_EXCLUDED_SUFFIXES = (
    *(base + suffix for base in _DATABASE_SUFFIXES for suffix in ("-wal", "-shm", "-journal")),
    *(".anchor", ".lock"),
)
_COMPRESSED_SUFFIXES = (".jpg", ".npz")


class Manifest(StrictModel):
    format: Literal["edge-agent-backup"]
    format_version: Version1
    release: str
    device: str
    time: str
    config_name: str | None
    """The config's file name under `config/`, or None if the daemon had no config."""
    modified_ns: dict[str, int]
    """Every other member's modification time, on which retraining depends."""


def create_backup(config: Config, config_path: Path | None, output_path: Path) -> list[str]:
    """Write a new archive with mode 600, and return warnings. A failure leaves no file.

    `config` holds the settings of `config_path`. Raises `UserError` or `OSError`.
    """
    if not config.state_dir.is_dir():
        raise UserError(f"{config.state_dir} does not exist; give the daemon's file with --config")
    check_outside_state(output_path, config.state_dir)
    if output_path.exists():
        raise UserError(f"{output_path} exists; give the name of a new file")
    if not output_path.parent.is_dir():
        raise UserError(f"{output_path.parent} is not a directory; create it")
    config_files, external_paths = list_config_files(config, config_path)
    warnings = [f"{path} is not in the archive; copy it separately" for path in external_paths]
    members = {f"config/{name}": path for name, path in config_files.items()}
    config_paths = {path.resolve() for path in config_files.values()}
    for path in _list_state_files(config.state_dir):
        if path.resolve() not in config_paths:
            members[f"state/{path.relative_to(config.state_dir)}"] = path
    with tempfile.TemporaryDirectory(prefix=".backup-", dir=output_path.parent) as directory:
        draft_path = Path(directory, "archive.zip")
        draft_path.touch(0o600)
        with draft_path.open("r+b") as file:
            with zipfile.ZipFile(file, "w") as archive:
                manifest = Manifest(
                    format="edge-agent-backup",
                    format_version=1,
                    release=__version__,
                    device=config.device,
                    time=format_iso_time(time.time()),
                    config_name=config_path.name if config_path else None,
                    modified_ns=_write_members(archive, members, Path(directory), warnings),
                )
                archive.writestr(MANIFEST_NAME, manifest.model_dump_json())
            file.flush()
            os.fsync(file.fileno())
        draft_path.replace(output_path)
    return warnings


def check_outside_state(archive_path: Path, state_directory: Path) -> None:
    """Raise `UserError` if a later backup would include the archive, or a restore move it."""
    if archive_path.resolve().is_relative_to(state_directory.resolve()):
        raise UserError(f"{archive_path} is in {state_directory}; keep archives outside it")


def list_config_files(
    config: Config, config_path: Path | None
) -> tuple[dict[str, Path], list[Path]]:
    """Return the config and the files that it names in its directory, by relative path.

    The second result lists the other paths that it names, except those in the state directory.
    """
    if not config_path:
        return {}, []
    directory = Path(os.path.normpath(config_path.absolute().parent))
    files, external_paths = {config_path.name: config_path}, []
    for path in dict.fromkeys(Path(os.path.normpath(path)) for path in _find_paths(config)):
        if path.is_file() and path.is_relative_to(directory):
            files[str(path.relative_to(directory))] = path
        elif not path.resolve().is_relative_to(config.state_dir.resolve()):
            external_paths.append(path)
    return files, external_paths


def _find_paths(value: object) -> Iterator[Path]:
    if isinstance(value, BaseModel):
        value = {key: getattr(value, key) for key in sorted(value.model_fields_set)}
    if isinstance(value, Path):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _find_paths(item)


def _list_state_files(directory: Path) -> Iterator[Path]:
    """Names that start with a dot are other writers' temporary files."""
    try:
        paths = sorted(directory.iterdir())
    except FileNotFoundError:
        return
    for path in paths:
        if path.name.startswith(".") or path.match(f"{REPLACED_PREFIX}????????T*"):
            continue
        if path.is_dir():
            yield from _list_state_files(path)
        elif path.is_file() and not path.name.endswith(_EXCLUDED_SUFFIXES):
            yield path


def _write_members(
    archive: zipfile.ZipFile, members: dict[str, Path], scratch_directory: Path, warnings: list[str]
) -> dict[str, int]:
    """Return the modification time in ns of each member that was written."""
    modified_ns = {}

    def write_member(name: str, path: Path) -> None:
        try:
            source = path.open("rb")
        except FileNotFoundError:
            return  # The daemon deleted it after it was listed.
        info = zipfile.ZipInfo(name)
        info.external_attr = 0o600 << 16
        if path.suffix not in _COMPRESSED_SUFFIXES:
            info.compress_type = zipfile.ZIP_DEFLATED
        with source, archive.open(info, "w", force_zip64=True) as target:
            shutil.copyfileobj(source, target)
            modified_ns[name] = os.fstat(source.fileno()).st_mtime_ns

    for name, path in members.items():
        if path.suffix not in _DATABASE_SUFFIXES:
            write_member(name, path)  # The daemon replaces such files atomically.
            continue
        snapshot_path = scratch_directory / "snapshot"
        try:
            _copy_database(path, snapshot_path)
            write_member(name, snapshot_path)
        except READ_ERRORS as error:
            if not is_damage(error):
                raise UserError(f"cannot copy {path} ({error}); check both disks") from None
            warnings.append(f"{path} is damaged, and was copied unchanged")
            write_member(name, path)
            write_member(f"{name}-wal", get_wal_path(path))
        snapshot_path.unlink(missing_ok=True)
    return modified_ns


def _copy_database(source_path: Path, target_path: Path) -> None:
    """Copy one committed state. In WAL mode the daemon's writes go on meanwhile."""
    # A read-only disk has no room for the WAL index, which an immutable file does not need.
    is_immutable = not (
        os.access(source_path.parent, os.W_OK) or get_wal_path(source_path).exists()
    )
    uri = f"{source_path.absolute().as_uri()}?mode=rw&immutable={is_immutable:d}"
    with (
        closing(sqlite3.connect(uri, uri=True)) as source,
        closing(sqlite3.connect(target_path)) as target,
    ):
        source.backup(target)
