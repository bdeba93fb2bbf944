"""`users.json`: users, API tokens and sessions. The daemon and the command line share the file."""

import fcntl
import hashlib
import hmac
import re
import secrets
import threading
import time
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal, get_args

from pydantic import Field

from edge_agent.common.records import JsonRecord
from edge_agent.common.schema import StrictModel
from edge_agent.common.storage import describe_storage_remedy
from edge_agent.common.versions import Version1
from edge_agent.errors import UserError

Role = Literal["viewer", "operator", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)
MIN_PASSWORD_LENGTH = 8
SESSION_IDLE_S = 12 * 3600
_SESSION_REFRESH_S = 3600
_MAX_ACCOUNTS, _MAX_SESSIONS_PER_ACCOUNT = 500, 50
_NAME = re.compile(r"\w(?:[\w .@'-]{0,62}[\w.])?")
_scrypt_lock = threading.Lock()
"""Each hash takes 32 MiB and a core."""


@dataclass(frozen=True)
class Principal:
    """Who makes a request."""

    name: str
    role: Role
    kind: Literal["user", "token", "password", "local"]


PASSWORD_PRINCIPAL = Principal("password", "admin", "password")
LOCAL_PRINCIPAL = Principal("local", "admin", "local")


class _Account(StrictModel):
    kind: Literal["user", "token"]
    role: Role
    secret_hash: str


class _Session(StrictModel):
    name: str
    proof: str
    """An HMAC of the account's secret, so that changing the secret ends the session."""
    is_persistent: bool
    used_s: float


class _Record(JsonRecord):
    remedy = "Until then, only the password of [web] is accepted"
    version: Version1 = 1
    accounts: dict[str, _Account] = Field(default={})
    sessions: dict[str, _Session] = Field(default={})
    """By the SHA-256 of the session's id."""


class Accounts:
    """Thread-safe. A method that changes the file raises `UserError` and then changes nothing."""

    def __init__(
        self, state_dir: Path, password: str | None, clock: Callable[[], float] = time.time
    ) -> None:
        """`password` is the one of `[web]`, which is always an admin's."""
        self._path, self._password, self._clock = state_dir / "users.json", password, clock
        self._cache: tuple[object, _Record, str | None] = None, _Record(), None
        self._unsaved_sessions: dict[str, _Session] = {}

    @property
    def problem(self) -> str | None:
        self._read_record()
        return self._cache[2]

    @property
    def has_users(self) -> bool:
        return any(account.kind == "user" for account in self._read_record().accounts.values())

    @property
    def requires_login(self) -> bool:
        return bool(self._password or self.has_users or self.problem)

    def list_accounts(self) -> list[Principal]:
        accounts = self._read_record().accounts
        return [Principal(name, a.role, a.kind) for name, a in sorted(accounts.items())]

    def add_user(self, name: str, role: Role, password: str) -> None:
        self._add_account(name, _Account(kind="user", role=role, secret_hash=_hash_new(password)))

    def add_token(self, name: str, role: Role) -> str:
        """Return the new token. Only its hash is stored."""
        token = f"ea_{secrets.token_urlsafe(32)}"
        self._add_account(name, _Account(kind="token", role=role, secret_hash=_hash_token(token)))
        return token

    def update_account(self, name: str, role: Role | None, password: str | None) -> None:
        """Change what is not None. A new `password` ends the user's sessions."""
        changes = {"role": role, "secret_hash": None if password is None else _hash_new(password)}
        with self._edit_record() as record:
            account = record.accounts[name := _get_stored_name(record, name)]
            if password is not None and account.kind == "token":
                raise UserError(f"{name} is a token and has no password; remove it and add another")
            record.accounts[name] = account.model_copy(
                update={key: value for key, value in changes.items() if value}
            )

    def remove_account(self, name: str) -> None:
        with self._edit_record() as record:
            del record.accounts[_get_stored_name(record, name)]

    def find_token(self, token: str) -> Principal | None:
        token_hash = _hash_token(token)
        for name, account in self._read_record().accounts.items():
            if account.kind == "token" and hmac.compare_digest(account.secret_hash, token_hash):
                return Principal(name, account.role, "token")
        return None

    def is_shared_password(self, password: str) -> bool:
        return bool(self._password) and hmac.compare_digest(
            _hash_token(password), _hash_token(self._password or "")
        )

    def verify_user(self, name: str, password: str) -> Principal | None:
        """Return the user `name` if `password` is theirs. It blocks for the time of one hash."""
        record = self._read_record()
        account = record.accounts.get(name := _find_stored_name(record, name) or name)
        if not account or account.kind != "user":
            # An unknown name takes as long as a wrong password.
            _hash_password(password, _hash_token(name)[:32])
            return None
        password_hash = _hash_password(password, account.secret_hash.split("$")[1])
        is_valid = hmac.compare_digest(password_hash, account.secret_hash)
        return Principal(name, account.role, "user") if is_valid else None

    def create_session(self, principal: Principal, *, is_persistent: bool) -> str:
        """Return a session's id. Unless it `is_persistent`, it ends after `SESSION_IDLE_S` idle."""
        session_id = secrets.token_urlsafe(32)
        session = _Session(
            name=principal.name,
            proof=self._compute_proof(self._read_record(), principal.name, session_id),
            is_persistent=is_persistent,
            used_s=self._clock(),
        )
        self._save_session(_hash_token(session_id), session, is_new=True)
        return session_id

    def find_session(self, session_id: str) -> Principal | None:
        record, session = self._read_record(), self._get_session(session_id)
        if not session or not self._is_current(record, session):
            return None
        if session.proof != self._compute_proof(record, session.name, session_id):
            return None
        account = record.accounts.get(session.name)
        return (
            Principal(session.name, account.role, account.kind) if account else PASSWORD_PRINCIPAL
        )

    def is_persistent_session(self, session_id: str) -> bool:
        session = self._get_session(session_id)
        return bool(session and session.is_persistent)

    def is_refresh_due(self, session_id: str) -> bool:
        session = self._get_session(session_id)
        return bool(session and abs(self._clock() - session.used_s) > _SESSION_REFRESH_S)

    def refresh_session(self, session_id: str) -> None:
        if session := self._get_session(session_id):
            session = session.model_copy(update={"used_s": self._clock()})
            self._save_session(_hash_token(session_id), session, is_new=False)

    def delete_session(self, session_id: str) -> None:
        self._unsaved_sessions.pop(key := _hash_token(session_id), None)
        if key in self._read_record().sessions:
            with self._edit_record() as record:
                record.sessions.pop(key, None)

    def _get_session(self, session_id: str) -> _Session | None:
        key = _hash_token(session_id)
        return self._unsaved_sessions.get(key) or self._read_record().sessions.get(key)

    def _save_session(self, key: str, session: _Session, *, is_new: bool) -> None:
        """A full or read-only disk must not keep operators from the alarms."""
        try:
            with self._edit_record() as record:
                # A refresh must not restore a session that a logout has just deleted.
                if is_new or key in record.sessions or key in self._unsaved_sessions:
                    _insert_session(record.sessions, key, session)
            self._unsaved_sessions.pop(key, None)
        except UserError:
            _insert_session(self._unsaved_sessions, key, session)

    def _is_current(self, record: _Record, session: _Session) -> bool:
        is_known = session.name in record.accounts or session.name == PASSWORD_PRINCIPAL.name
        return is_known and (
            session.is_persistent or self._clock() - session.used_s < SESSION_IDLE_S
        )

    def _compute_proof(self, record: _Record, name: str, session_id: str) -> str:
        account = record.accounts.get(name)
        return _hash_token(account.secret_hash if account else self._password or "", session_id)

    def _add_account(self, name: str, account: _Account) -> None:
        name = unicodedata.normalize("NFC", name.strip())
        if not _NAME.fullmatch(name):
            raise UserError("name must have 1 to 64 letters, digits, spaces and . @ ' - _")
        with self._edit_record() as record:
            is_reserved = name.casefold() in (PASSWORD_PRINCIPAL.name, LOCAL_PRINCIPAL.name)
            if is_reserved or _find_stored_name(record, name):
                raise UserError(f"the name {name} is in use; choose another")
            if len(record.accounts) >= _MAX_ACCOUNTS:
                raise UserError(f"the limit is {_MAX_ACCOUNTS} users and tokens; remove one")
            record.accounts[name] = account

    def _read_record(self) -> _Record:
        """Return the file's content, parsed again only if the file has changed."""
        try:
            stat = self._path.stat()
            signature = stat.st_ino, stat.st_ctime_ns, stat.st_size
            if signature != self._cache[0]:
                self._cache = signature, _Record.load(self._path) or _Record(), None
        except (FileNotFoundError, NotADirectoryError):
            self._cache = None, _Record(), None
        except (OSError, UserError) as error:
            self._cache = None, _Record(), str(error)
        return self._cache[1]

    @contextmanager
    def _edit_record(self) -> Iterator[_Record]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with self._path.with_suffix(".lock").open("w") as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_EX)
                yield (record := _Record.load(self._path) or _Record())
                roles = {a.role for a in record.accounts.values() if a.kind == "user"}
                if roles and "admin" not in roles and not self._password:
                    raise UserError(
                        "without web.password, one user must be an admin; add one first"
                    )
                sessions = {k: s for k, s in record.sessions.items() if self._is_current(record, s)}
                record.model_copy(update={"sessions": sessions}).save(self._path)
                self._cache = None, *self._cache[1:]
        except OSError as error:
            remedy = describe_storage_remedy(error.errno, self._path.parent)
            raise UserError(f"{self._path}: not saved ({error.strerror}); {remedy}") from None


def _insert_session(sessions: dict[str, _Session], key: str, session: _Session) -> None:
    """Add `session`, and evict its account's least recently used ones over the limit."""
    others = sorted(
        (other.is_persistent, other.used_s, other_key)
        for other_key, other in sessions.copy().items()
        if other.name == session.name and other_key != key
    )
    for *_, other_key in others[: 1 - _MAX_SESSIONS_PER_ACCOUNT]:
        sessions.pop(other_key, None)
    sessions[key] = session


def _find_stored_name(record: _Record, name: str) -> str | None:
    """Names match regardless of letter case, which a phone's keyboard changes."""
    folded_name = unicodedata.normalize("NFC", name.strip()).casefold()
    return next((other for other in record.accounts if other.casefold() == folded_name), None)


def _get_stored_name(record: _Record, name: str) -> str:
    if stored_name := _find_stored_name(record, name):
        return stored_name
    raise UserError("no user or token has this name; list them with `edge-agent users list`")


def _hash_token(token: str, key: str = "") -> str:
    key_bytes, token_bytes = (text.encode(errors="surrogatepass") for text in (key, token))
    return hmac.new(key_bytes, token_bytes, "sha256").hexdigest()


def _hash_new(password: str) -> str:
    if len(password) < MIN_PASSWORD_LENGTH:
        raise UserError(f"the password is too short; use {MIN_PASSWORD_LENGTH} characters or more")
    return _hash_password(password, secrets.token_hex(16))


@lru_cache(maxsize=32)  # Basic authentication repeats the password with each request.
def _hash_password(password: str, salt: str) -> str:
    data = unicodedata.normalize("NFC", password).encode(errors="surrogatepass")
    with _scrypt_lock:
        digest = hashlib.scrypt(data, salt=salt.encode(), n=2**15, r=8, p=3, maxmem=2**26)
    return f"scrypt${salt}${digest.hex()}"
