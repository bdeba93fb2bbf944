"""A versioned SQLite file with migrations."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edge_agent.common.versions import check_format_version
from edge_agent.errors import UserError

_DURABLE = "PRAGMA synchronous = EXTRA"
"""FULL would not sync the journal's removal, so a power cut could undo a commit."""


class DamagedError(UserError):
    """The database's contents are lost."""


class Database:
    """One connection, safe to share between threads."""

    def __init__(
        self,
        path: Path | None,
        migrations: Sequence[str],
        *,
        remedy: str | None = None,
        create: bool = True,
        pragmas: str = _DURABLE,
        timeout_s: float = 30,
    ) -> None:
        """Open `path`, or an in-memory database if it is None, and apply pending migrations.

        A file's version is the number of `migrations` applied to it; each is one transaction.
        Without `create`, a file with no schema counts as damaged. With a `remedy`, SQLite's errors
        become `UserError` or `DamagedError`; without one they propagate.
        """
        self._path, self._remedy, self._lock = path, remedy, threading.RLock()
        if path and create and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            path.touch(0o600)
        with self._translate_errors():
            self.connection = sqlite3.connect(
                path or ":memory:", timeout=timeout_s, isolation_level=None, check_same_thread=False
            )
            try:
                self._migrate_schema(migrations, pragmas, create=create)
            except BaseException:
                self.connection.close()
                raise

    def _migrate_schema(self, migrations: Sequence[str], pragmas: str, *, create: bool) -> None:
        (version,) = self.connection.execute("PRAGMA user_version").fetchone()
        check_format_version(version, len(migrations), self._path)
        if version < (0 if create else 1):
            raise DamagedError(f"{self._path}: the file is empty or damaged; {self._remedy}")
        self.connection.executescript(pragmas)
        for number, script in enumerate(migrations[version:], version + 1):
            self.connection.executescript(
                f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT"
            )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if self._remedy is None:
                raise
            if isinstance(error, sqlite3.OperationalError):
                raise UserError(f"{self._path}: {error}; check the disk and permissions") from None
            raise DamagedError(f"{self._path}: {error}; {self._remedy}") from None

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Commit all of the block's changes or none."""
        with self._lock, self._translate_errors(), self.connection:
            self.connection.execute("BEGIN IMMEDIATE")
            yield self.connection

    def fetch_rows(self, query: str, *parameters: object) -> list[Any]:
        """Return every row of `query`, with `parameters` bound to its placeholders."""
        with self._lock, self._translate_errors():
            return self.connection.execute(query, parameters).fetchall()

    def close(self) -> None:
        with self._lock:
            self.connection.close()
