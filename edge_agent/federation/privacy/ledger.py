"""What each window has spent. Every charge reaches the disk before its release is computed.

The ledger stores the inode and change time of an anchor file, which a file copy cannot reproduce,
and replaces that file at each release. A copied or restored ledger therefore names an anchor that
does not exist, and retires its windows.
"""

import math
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from edge_agent.common.database import DamagedError, Database
from edge_agent.common.storage import write_atomically

_SCHEMA = """
CREATE TABLE windows (
    id TEXT PRIMARY KEY,
    spent REAL NOT NULL,       -- rho, including releases that are paid for and not yet made
    counted TEXT NOT NULL,     -- the run whose census included it
    retired INTEGER NOT NULL,  -- whether its history is unknown, so that it may never be used
    run TEXT NOT NULL,         -- the terms of the run that it last paid for
    prepaid INTEGER NOT NULL   -- releases left in that run
) WITHOUT ROWID;
CREATE TABLE totals (releases INTEGER NOT NULL, distrust INTEGER NOT NULL);
INSERT INTO totals VALUES (0, 0);
"""
_ADD_ANCHOR = """
ALTER TABLE totals ADD COLUMN anchor TEXT;
ALTER TABLE totals ADD COLUMN last_retired_minute INTEGER NOT NULL DEFAULT -1
"""
_INVALIDATE = "UPDATE totals SET distrust = ?, last_retired_minute = max(last_retired_minute, ?)"
WINDOW_S = 60
"""Frames of one window show the same people, so privacy treats them as one."""
_REMEDY = "enrol again with a new invite, which retires the windows that the camera holds"


def _identify_file(path: Path) -> str:
    status = path.stat()
    return f"{path.name} {status.st_ino} {status.st_ctime_ns}"


@dataclass
class _Account:
    spent: float = 0.0
    counted: str = ""
    retired: bool = False
    run: str = ""
    prepaid: int = 0

    def add_cost(self, cost: float) -> float:
        # Rounded up, so that no charge is too small to count.
        return math.nextafter(self.spent + cost, math.inf)


@dataclass(frozen=True)
class Spending:
    counted: int
    """Windows that only a count round has included."""
    trained: int
    retired: int
    """Windows that were set aside unused, because their history is unknown."""
    releases: int
    max_rho: float


class Ledger:
    """Decides window by window, so that one window never changes what another contributes.

    A camera's window ids are `CAMERA/MINUTE`, in minutes since 1970.
    """

    def __init__(self, path: Path | None, budget_rho: float, *, create: bool = False) -> None:
        """Open a ledger, in memory if there is no `path`. Raises `UserError`."""
        if path and not create and not path.exists():
            raise DamagedError(f"{path}: the privacy ledger is missing; {_REMEDY}")
        self.budget_rho, self._path = budget_rho, path
        self._database = Database(path, [_SCHEMA, _ADD_ANCHOR], remedy=_REMEDY, create=create)

    def close(self) -> None:
        self._database.close()

    def verify_anchor(self) -> None:
        """Invalidate the existing windows if this ledger is a copy, and replace the anchor."""
        with self._open_anchored_transaction():
            pass

    @contextmanager
    def _open_anchored_transaction(self) -> Iterator[None]:
        path = self._path
        with self._database.open_transaction() as sql:
            old_anchors = list(path.parent.glob(f"{path.stem}.*.anchor")) if path else []
            (expected,) = sql.execute("SELECT anchor FROM totals").fetchone()
            # A ledger without any anchor is new, or comes from a release that had none.
            if (expected or old_anchors) and expected not in map(_identify_file, old_anchors):
                sql.execute(_INVALIDATE, (True, time.time() // WINDOW_S))
            yield
            if path:
                anchor = path.with_suffix(f".{secrets.token_hex(8)}.anchor")
                write_atomically(anchor, b"")
                sql.execute("UPDATE totals SET anchor = ?", (_identify_file(anchor),))
        # After the commit, so that a crash at any point leaves the anchor that the ledger names.
        for anchor in old_anchors:
            anchor.unlink(missing_ok=True)

    def invalidate_existing_windows(self) -> None:
        """Retire all windows that begin before the next release, since they may have been spent."""
        with self._database.open_transaction() as sql:
            sql.execute(_INVALIDATE, (True, time.time() // WINDOW_S))

    def retire_invalidated_windows(self, windows: Iterable[str]) -> None:
        """Complete a pending invalidation. `windows` must list every window on the camera."""
        with self._open_anchored_transaction():
            sql = self._database.connection
            if sql.execute("SELECT distrust FROM totals").fetchone()[0]:
                for window in windows:
                    account = self._load_account(window)
                    account.retired = True
                    self._save_account(window, account)
                # Again, since the clock may have been wrong at the time of the invalidation.
                sql.execute(_INVALIDATE, (False, time.time() // WINDOW_S))

    def charge_count_round(
        self,
        windows: Iterable[str],
        *,
        run: bytes,
        rho: float,
        reserve: float,
        recount: bool = False,
    ) -> list[str]:
        """Charge and return the new windows, of those that would still have `reserve` left.

        A window is new to one run. In a `recount`, or if that count round is repeated, it pays
        again.
        """
        chosen = []
        with self._open_anchored_transaction():
            for window, account in self._start_release(windows):
                is_eligible = recount or account.counted in ("", run.hex())
                if is_eligible and self._is_within_budget(account, rho + reserve):
                    account.spent, account.counted = account.add_cost(rho), run.hex()
                    self._save_account(window, account)
                    chosen.append(window)
        return chosen

    def charge_round(
        self, windows: Iterable[str], *, run: bytes, rho: float, rounds: int, admit: bool
    ) -> list[str]:
        """Return the windows that may enter one release of cost `rho`, and use that release up.

        If `admit` lets it join, a window pays at its first release for all `rounds`, or for as
        many as it can afford if that is more than half. Nothing is ever refunded.
        """
        terms = f"{run.hex()} {rho.hex()}"
        chosen = []
        with self._open_anchored_transaction():
            for window, account in self._start_release(windows):
                if account.run != terms and admit:
                    round_counts = range(rounds, rounds // 2, -1)
                    if paid := next(
                        (n for n in round_counts if self._is_within_budget(account, rho * n)), 0
                    ):
                        account.spent = account.add_cost(rho * paid)
                        account.run, account.prepaid = terms, paid
                if account.run == terms and account.prepaid and not account.retired:
                    account.prepaid -= 1
                    self._save_account(window, account)
                    chosen.append(window)
        return chosen

    def _start_release(self, windows: Iterable[str]) -> Iterator[tuple[str, _Account]]:
        """Count a release, and yield the windows whose history the ledger can vouch for."""
        sql = self._database.connection
        sql.execute("UPDATE totals SET releases = releases + 1")
        query = "SELECT distrust, last_retired_minute FROM totals"
        is_invalidated, last_retired_minute = sql.execute(query).fetchone()
        for window in () if is_invalidated else dict.fromkeys(windows):
            camera, _, minute = window.rpartition("/")
            if not (camera and minute.isdecimal() and int(minute) <= last_retired_minute):
                yield window, self._load_account(window)

    def get_release_count(self) -> int:
        """Return the number of uploads so far, including those that contained only noise."""
        return int(self._database.fetch_rows("SELECT releases FROM totals")[0][0])

    def get_spending(self) -> Spending:
        """Return the totals over all windows."""
        with self._database.open_transaction() as sql:
            counted, trained, retired, most, releases = sql.execute(
                "SELECT total(counted != '' AND run = '' AND NOT retired), total(run != ''),"
                " total(retired AND run = ''), max(spent), (SELECT releases FROM totals)"
                " FROM windows"
            ).fetchone()
        return Spending(int(counted), int(trained), int(retired), releases, most or 0.0)

    def _is_within_budget(self, account: _Account, cost: float) -> bool:
        return not account.retired and account.add_cost(cost) <= self.budget_rho

    def _load_account(self, window: str) -> _Account:
        query = "SELECT spent, counted, retired, run, prepaid FROM windows WHERE id = ?"
        return _Account(*self._database.connection.execute(query, (window,)).fetchone() or ())

    def _save_account(self, window: str, account: _Account) -> None:
        self._database.connection.execute(
            "REPLACE INTO windows VALUES (?, ?, ?, ?, ?, ?)", (window, *vars(account).values())
        )
