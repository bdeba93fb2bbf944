"""Restore an archive of `backup`. The replaced files are kept, and a failure puts them back."""

import os
import re
import shutil
import stat
import tempfile
import time
import tomllib
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import from_json

from edge_agent import __version__
from edge_agent.common.database import DamagedError
from edge_agent.common.schema import parse_settings
from edge_agent.common.storage import lock_directory, write_atomically
from edge_agent.common.versions import check_format_version
from edge_agent.daemon.backup import (
    MANIFEST_NAME,
    REPLACED_PREFIX,
    Manifest,
    check_outside_state,
    list_config_files,
)
from edge_agent.daemon.config import get_default_state_directory, load_config
from edge_agent.errors import UserError
from edge_agent.federation.enrollment import DeviceFiles, retire_restored_windows
from edge_agent.federation.privacy.ledger import Ledger

_MEMBER_NAME = re.compile(r"(config|state)(/(?!\.\.?(/|$))[^/\0]+)+")
_MAX_MANIFEST_BYTES = 1 << 28
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError)


@dataclass(frozen=True)
class RestoreResult:
    manifest: Manifest
    state_directory: Path
    replaced_directory: Path | None
    """Holds the earlier `state/` and `config/`. None if there were none."""


def restore_backup(
    archive_path: Path, config_path: Path | None, *, keep_config: bool = False
) -> RestoreResult:
    """Write the archive's config to `config_path`, and its state to where that config says.

    With `keep_config`, or if the archive has no config, the file at `config_path` stays and names
    the state directory. Raises `UserError` or `OSError`, and then has replaced nothing.
    """
    with _open_archive(archive_path) as (archive, manifest), ExitStack() as stack:
        if manifest.config_name and not keep_config:
            if not config_path:
                raise UserError(f"{archive_path} holds a config; give its path with --config FILE")
            config_files = _read_config_members(archive, manifest, config_path)
            state_directory = _find_state_directory(config_files[config_path], config_path)
        else:
            config_files, state_directory = _read_kept_config(config_path)
        check_outside_state(archive_path, state_directory)
        _check_target(archive, state_directory)
        for directory in _list_daemon_directories(state_directory, config_path):
            message = f"edge-agent is running on {directory}; stop it, then restore"
            stack.enter_context(lock_directory(directory, message))
        # Inside the state directory, which may be a mount point or have a read-only parent.
        staging = tempfile.TemporaryDirectory(prefix=".restore-", dir=state_directory)
        staging_directory = Path(stack.enter_context(staging))
        _extract_state(archive, manifest, staging_directory)
        _retire_windows(staging_directory)
        replaced_directory = _replace_files(staging_directory, state_directory, config_files)
    return RestoreResult(manifest, state_directory, replaced_directory)


@contextmanager
def _open_archive(path: Path) -> Iterator[tuple[zipfile.ZipFile, Manifest]]:
    """Check the format, every name and every checksum."""
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        try:
            archive = stack.enter_context(zipfile.ZipFile(file))
            manifest = _read_manifest(archive, path)
            names = [name for name in archive.namelist() if name != MANIFEST_NAME]
            if unsafe_names := [name for name in names if not _MEMBER_NAME.fullmatch(name)]:
                raise UserError(f"{path} has the unsafe member {unsafe_names[0]!r}; use another")
            has_config = not manifest.config_name or f"config/{manifest.config_name}" in names
            if sorted(names) != sorted(manifest.modified_ns) or not has_config or archive.testzip():
                raise zipfile.BadZipFile
        except (*_ZIP_ERRORS, OSError):
            message = f"{path} is truncated, damaged or not a backup; copy it again, or use another"
            raise UserError(message) from None
        yield archive, manifest


def _read_manifest(archive: zipfile.ZipFile, path: Path) -> Manifest:
    values = None
    with suppress(KeyError, ValueError), archive.open(MANIFEST_NAME) as file:
        values = from_json(file.read(_MAX_MANIFEST_BYTES))
    if not isinstance(values, dict) or values.get("format") != "edge-agent-backup":
        raise UserError(f"{path} is not from `edge-agent backup`; use an archive that is")
    if isinstance(version := values.get("format_version"), int):
        check_format_version(version, origin=path)
    manifest = parse_settings(Manifest, values, path)
    # The files inside have versions of their own, which a newer release may have raised.
    if _parse_release(manifest.release) > _parse_release(__version__):
        raise UserError(f"{path} is from the newer release {manifest.release}; upgrade edge-agent")
    return manifest


def _parse_release(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", release)[:3]]


def _read_config_members(
    archive: zipfile.ZipFile, manifest: Manifest, config_path: Path
) -> dict[Path, bytes]:
    """Return the content of the config and of the files that it names, by target path."""
    names = [name for name in archive.namelist() if name.startswith("config/")]
    files = {name.removeprefix("config/"): archive.read(name) for name in names}
    config_bytes = files.pop(str(manifest.config_name))
    return {config_path.parent / n: data for n, data in files.items()} | {config_path: config_bytes}


def _read_kept_config(config_path: Path | None) -> tuple[dict[Path, bytes], Path]:
    """Return the config files that must be rewritten after the move, and the state directory."""
    if not config_path:
        return {}, get_default_state_directory()
    config = load_config(config_path)
    paths = list_config_files(config, config_path)[0].values()
    directory = config.state_dir.resolve()
    return {p: p.read_bytes() for p in paths if p.resolve().is_relative_to(directory)}, directory


def _find_state_directory(config_bytes: bytes, config_path: Path) -> Path:
    """Read `state_dir` alone: the other keys may name files that are not on this device yet."""
    try:
        name = tomllib.loads(config_bytes.decode("utf-8-sig")).get("state_dir")
    except ValueError:
        raise UserError("the archive's config is not valid TOML; use --keep-config") from None
    if name is None:
        return get_default_state_directory()
    return (config_path.absolute().parent / os.path.expanduser(str(name))).resolve()  # noqa: PTH111


def _list_daemon_directories(state_directory: Path, config_path: Path | None) -> list[Path]:
    """A daemon that runs on the present config may use another directory than the archive's."""
    directories = []
    if config_path:
        with suppress(UserError, OSError):
            directories.append(_find_state_directory(config_path.read_bytes(), config_path))
    directories = [directory for directory in directories if directory.is_dir()]
    return list(dict.fromkeys(path.resolve() for path in (*directories, state_directory)))


def _check_target(archive: zipfile.ZipFile, state_directory: Path) -> None:
    if state_directory.exists() and (owner := state_directory.stat().st_uid) != os.geteuid():
        raise UserError(f"{state_directory} is another user's; run this with `sudo -u '#{owner}'`")
    directory = next(p for p in (state_directory, *state_directory.parents) if p.exists())
    byte_count = sum(info.file_size for info in archive.infolist())
    if byte_count > (free_byte_count := shutil.disk_usage(directory).free):
        raise UserError(
            f"the archive needs {byte_count / 1e6:.0f} MB, and {directory} has "
            f"{free_byte_count / 1e6:.0f} MB; free some space"
        )


def _extract_state(archive: zipfile.ZipFile, manifest: Manifest, directory: Path) -> None:
    for name, modified_ns in manifest.modified_ns.items():
        if name.startswith("state/"):
            path = directory / name.removeprefix("state/")
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.touch(0o600)
            with archive.open(name) as source, path.open("wb") as target:
                shutil.copyfileobj(source, target)
                target.flush()
                os.utime(path, ns=(modified_ns, modified_ns))
                os.fsync(target.fileno())


def _retire_windows(directory: Path) -> None:
    """Retire them before the files go live, so that no interruption leaves them usable.

    An archive from before enrollment has no ledger, though its frames may have been spent since.
    It gets one, or a new enrollment would treat those frames as unused.
    """
    ledger_path = DeviceFiles(directory).ledger
    try:
        Ledger(ledger_path, 0, create=True).close()
        retire_restored_windows(directory)
    except DamagedError:
        ledger_path.replace(ledger_path.with_suffix(".damaged"))
        Ledger(ledger_path, 0, create=True).close()
        retire_restored_windows(directory)


def _replace_files(
    staging_directory: Path, state_directory: Path, config_files: dict[Path, bytes]
) -> Path | None:
    """Move the staged state in and write `config_files`. Return where the earlier files are."""
    old_paths = [
        path
        for path in state_directory.iterdir()
        if not path.name.startswith((".restore-", REPLACED_PREFIX)) and path.name != "lost+found"
    ]
    prefix = REPLACED_PREFIX + time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime())
    replaced_directory = Path(tempfile.mkdtemp(prefix=prefix, dir=state_directory))
    with ExitStack() as rollback:

        def move_path(source: Path, target: Path) -> None:
            source.rename(target)
            rollback.callback(target.rename, source)

        rollback.callback(_remove_empty_directories, replaced_directory)
        (replaced_directory / "state").mkdir()
        # Wherever a power cut stops this, no frame is in the directory without a ledger.
        ledger_name = DeviceFiles(state_directory).ledger.name
        for path in sorted(old_paths, key=lambda path: path.name == ledger_name):
            move_path(path, replaced_directory / "state" / path.name)
        for path in sorted(staging_directory.iterdir(), key=lambda path: path.name != ledger_name):
            move_path(path, state_directory / path.name)
        for index, (path, data) in enumerate(config_files.items()):
            _write_config_file(path.resolve(), data, replaced_directory / "config", index, rollback)
        rollback.pop_all()
    _remove_empty_directories(replaced_directory)
    return replaced_directory if replaced_directory.exists() else None


def _write_config_file(
    path: Path, data: bytes, replaced_directory: Path, index: int, rollback: ExitStack
) -> None:
    if not path.exists():
        write_atomically(path, data)
        rollback.callback(path.unlink)
    elif (old_data := path.read_bytes()) != data:
        mode, copy_path = stat.S_IMODE(path.stat().st_mode), replaced_directory / path.name
        if copy_path.exists():
            copy_path = copy_path.with_name(f"{path.name}.{index}")
        write_atomically(copy_path, old_data)
        rollback.callback(copy_path.unlink)
        write_atomically(path, data, mode & ~stat.S_IRWXO)
        rollback.callback(write_atomically, path, old_data, mode)


def _remove_empty_directories(replaced_directory: Path) -> None:
    for directory in (*replaced_directory.iterdir(), replaced_directory):
        with suppress(OSError):
            directory.rmdir()
