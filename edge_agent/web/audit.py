"""`audit.db`: who changed what. The daemon and the command line both append to it."""

import json
import logging
import re
import time
from contextlib import closing
from pathlib import Path

from edge_agent.common.database import Database
from edge_agent.errors import UserError
from edge_agent.outputs.clock import format_iso_time
from edge_agent.outputs.status import Json

MAX_ENTRIES = 50_000
"""For successes and failures each, so that refused requests cannot evict a real change."""
_MAX_TEXT_LENGTH = 4000
_SECRET_KEY = re.compile(r"password|token|secret|source|url|username", re.IGNORECASE)
_MIGRATIONS = (
    "CREATE TABLE entries (id INTEGER PRIMARY KEY, failed INTEGER, entry TEXT);"
    "CREATE INDEX entries_by_outcome ON entries (failed)",
)
_log = logging.getLogger(__name__)


class AuditLog:
    """Thread-safe. Each call blocks on the disk."""

    def __init__(self, state_dir: Path) -> None:
        self.problem: str | None = None
        self._path = state_dir / "audit.db"

    def record_entry(
        self, user: str | None, address: str | None, action: str, status: int, details: object
    ) -> None:
        """Append an entry. `status` is HTTP's, and `details` loses its secrets. Never raises."""
        details_text = json.dumps(_redact_secrets(details), ensure_ascii=False) if details else None
        entry = {
            "time": format_iso_time(time.time()),
            "user": user,
            "address": address,
            "action": action[:_MAX_TEXT_LENGTH],
            "status": status,
            "details": details_text and details_text[:_MAX_TEXT_LENGTH],
        }
        text, has_failed = json.dumps(entry), status >= 400
        try:
            with closing(self._open_database()) as database, database.open_transaction() as writer:
                writer.execute("INSERT INTO entries VALUES (NULL, ?, ?)", (has_failed, text))
                writer.execute(
                    "DELETE FROM entries WHERE failed = ?1 AND id <= (SELECT id FROM entries "
                    "WHERE failed = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)",
                    (has_failed, MAX_ENTRIES),
                )
            self.problem = None
        except (UserError, OSError) as error:
            self.problem = f"the audit log is not being saved: {error}"
            _log.warning("%s; the entry was %s", self.problem, text)

    def list_entries(self, before: int, limit: int) -> list[Json]:
        """Return up to `limit` entries whose `id` is below `before`, newest first."""
        if not self._path.exists():
            return []
        query = "SELECT id, entry FROM entries WHERE id < ? ORDER BY id DESC LIMIT ?"
        with closing(self._open_database()) as database:
            rows = database.fetch_rows(query, before, limit)
        return [{"id": row_id} | json.loads(text) for row_id, text in rows]

    def _open_database(self) -> Database:
        return Database(self._path, _MIGRATIONS, remedy="move it away", timeout_s=5)


def _redact_secrets(value: object, depth: int = 0) -> object:
    if depth > 16:
        return "…"
    if isinstance(value, dict):
        return {
            key: "(hidden)" if _SECRET_KEY.search(key) else _redact_secrets(item, depth + 1)
            for key, item in value.items()
        }
    return [_redact_secrets(v, depth + 1) for v in value] if isinstance(value, list) else value
