"""The owner's directory: the key that decides who is in the fleet. It stays off the server."""

import fcntl
import json
import re
import secrets
import ssl
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import tomlkit

from edge_agent.common.schema import load_settings, read_text
from edge_agent.common.storage import write_atomically
from edge_agent.errors import UserError
from edge_agent.federation.channel import (
    HANDSHAKE_TIMEOUT_S,
    SERVER_NAME,
    UnreachableError,
    open_stream,
    translate_protocol_errors,
)
from edge_agent.federation.identity import FORMAT_VERSION, MAX_DEVICES, Roster, Signer, write_invite
from edge_agent.federation.protocol import ProtocolError, parse_message, pb
from edge_agent.outputs.settings import is_loopback
from edge_agent.web.credentials import write_self_signed_certificate
from edge_aggregator.settings import (
    SETTINGS_VERSION,
    AggregatorSettings,
    ServerPaths,
    VersionedSettings,
    join_address,
)

_DEFAULT_PORT = AggregatorSettings.model_fields["port"].default
_NAME = re.compile(r"[^\W_][\w.-]{0,62}")


class OwnerSettings(VersionedSettings):
    address: str
    """Where cameras and the owner reach the aggregator."""
    server: Path
    """The aggregator's directory, in case it is on this computer too."""


def _split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname or "", _DEFAULT_PORT if parts.port is None else parts.port
        usable = re.fullmatch(r"[a-z0-9.:_-]+", host) and host not in ("0.0.0.0", "::")
        if usable and parts.netloc == address and "@" not in address and 0 < port < 65535:
            return host, port
    except ValueError:
        pass
    raise UserError(f"{address!r} is no address to dial; write one like fleet.example.org:7443")


def create_fleet(owner: Path, server: Path, address: str, **settings: Any) -> "Owner":
    """Make both directories. Keywords are keys of `aggregator.toml`. Raises `UserError`."""
    host, port = _split_address(address)
    if owner.resolve().is_relative_to(server.resolve()):
        raise UserError("the owner's key must stay out of the server's directory; name another")
    for path in (owner, server):
        if path.exists() and any(path.iterdir()):
            raise UserError(
                f"{path} is not empty, and may hold a fleet's keys; name a new directory"
            )
    directory, secret = ServerPaths(server), secrets.token_bytes(32)
    signer = Signer(secret)
    roster = Roster.issue_signed(signer, 1, []).signed.SerializeToString()
    write_self_signed_certificate(
        directory.certificate, directory.key, SERVER_NAME, local_names=False
    )
    wildcard_host = "::" if ":" in host else "0.0.0.0"
    server_settings = {
        "version": SETTINGS_VERSION,
        "owner_key": signer.public.hex(),
        "host": host.replace("localhost", "127.0.0.1") if is_loopback(host) else wildcard_host,
        "port": port,
        "page_port": port + 1,
    }
    owner_settings = {
        "version": SETTINGS_VERSION,
        "address": join_address(host, port),
        "server": str(server.resolve()),
    }
    for path, data in {
        directory.password: f"{secrets.token_urlsafe(15)}\n".encode(),
        directory.roster: roster,
        directory.settings_path: tomlkit.dumps(server_settings | settings).encode(),
        owner / "owner.key": f"{secret.hex()}\n".encode(),
        owner / "certificate.pem": directory.certificate.read_bytes(),
        owner / "roster.pb": roster,
        owner / "owner.toml": tomlkit.dumps(owner_settings).encode(),
    }.items():
        write_atomically(path, data)
    return Owner(owner)


class Owner:
    """Each method raises `UserError`."""

    def __init__(self, directory: Path) -> None:
        if not (directory / "owner.toml").exists():
            raise UserError(
                f"{directory} is not an owner's directory; name it with --owner, "
                "or make one with `edge-aggregator init`"
            )
        self.directory = directory
        self.settings = load_settings(OwnerSettings, directory / "owner.toml")
        try:
            self.signer = Signer(bytes.fromhex(read_text(directory / "owner.key")))
            self.certificate = ssl.PEM_cert_to_DER_cert(read_text(directory / "certificate.pem"))
        except ValueError:
            raise UserError(f"{directory}: a key is damaged; restore it from a backup") from None

    def _read_roster(self, path: Path) -> Roster:
        try:
            return Roster(parse_message(pb.Signed, path.read_bytes()), self.signer.public)
        except ProtocolError as error:
            raise UserError(f"{path}: {error}; restore it from a backup") from None

    def load_roster(self) -> Roster:
        return self._read_roster(self.directory / "roster.pb")

    @contextmanager
    def _edit_roster(self) -> Iterator[tuple[int, list[pb.RosterEntry]]]:
        with (self.directory / "owner.toml").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            roster = self.load_roster()
            number, entries = roster.number + 1, list(roster.entries)
            yield number, entries
            signed = Roster.issue_signed(self.signer, number, entries).signed
            write_atomically(self.directory / "roster.pb", signed.SerializeToString())

    def list_unused_names(self, stem: str, count: int) -> list[str]:
        """Return `stem`-1, `stem`-2 and so on, skipping names that the roster has ever held."""
        used = {entry.name for entry in self.load_roster().entries}
        numbered = (f"{stem}-{number}" for number in range(1, 2 * MAX_DEVICES))
        return [name for name in numbered if name not in used][:count]

    def create_invites(self, names: Sequence[str], valid_days: float = 14) -> dict[str, str]:
        """Add a roster entry for each name, and return the invites. No copy of them is kept."""
        invites = {}
        with self._edit_roster() as (number, entries):
            if len(entries) + len(names) > MAX_DEVICES:
                raise UserError(f"a roster holds {MAX_DEVICES:,} cameras; start a second fleet")
            taken = {entry.name for entry in entries if not entry.revoked}
            expires = int(time.time() + 86_400 * valid_days)
            for name in names:
                if not _NAME.fullmatch(name):
                    raise UserError(f"{name!r}: name a camera with up to 63 letters, digits, - . _")
                if name in taken:
                    raise UserError(f"the name {name} is taken; choose another, or revoke it first")
                taken.add(name)
                secret = secrets.token_bytes(32)
                entries.append(
                    pb.RosterEntry(key=Signer(secret).public, name=name, expires=expires)
                )
                invite = pb.Invite(
                    format_version=FORMAT_VERSION,
                    owner_key=self.signer.public,
                    address=self.settings.address,
                    certificate=self.certificate,
                    name=name,
                    device_secret=secret,
                    roster_number=number,
                )
                invites[name] = write_invite(self.signer, invite)
        return invites

    def revoke_devices(self, names: Sequence[str]) -> None:
        with self._edit_roster() as (_, entries):
            if unknown := set(names) - {entry.name for entry in entries}:
                raise UserError(f"no camera is called {min(unknown)}; see `edge-aggregator status`")
            for entry in entries:
                entry.revoked |= entry.name in names

    async def _bind_used_invites(self) -> None:
        """Write each enrolled camera's identity into the roster, which voids its invite."""
        roster, identities = self.load_roster(), {}
        for text in (await self.get_status()).get("unbound_credentials", ()):
            with suppress(ProtocolError, ValueError):  # Revoked since, or not signed by the invite.
                credential = parse_message(pb.Credential, bytes.fromhex(text))
                roster.verify_credential(credential)
                identities[credential.device_key] = credential.identity
        if identities:
            with self._edit_roster() as (_, entries):
                for entry in entries:
                    entry.identity = entry.identity or identities.get(entry.key, b"")

    async def publish_roster(self, *, urgent: bool = False) -> str:
        """Void the used invites, give the aggregator the latest roster, and say what happened.

        If none answers, the roster goes into the server's directory on this computer. An `urgent`
        one counts as delivered only if that directory has been served from, and so is no stale
        copy.
        """
        try:
            await self._bind_used_invites()
            return await self.send_command(pb.Command(roster=self.load_roster().signed))
        except UnreachableError as error:
            roster, server = self.load_roster(), ServerPaths(self.settings.server)
            local, proof = server.roster, server.database if urgent else server.roster
            if not proof.exists() or self._read_roster(local).number > roster.number:
                raise UserError(
                    f"the roster is saved but not in force: {error}, "
                    "then run `edge-aggregator publish`"
                ) from None
        write_atomically(local, roster.signed.SerializeToString())
        return (
            f"No aggregator answers at {self.settings.address}, so the roster went into "
            f"{local.parent}. If it runs from a copy, run `edge-aggregator publish` once it is up."
        )

    async def get_status(self) -> Any:
        return json.loads(await self.send_command(pb.Command(status=pb.Empty())))

    async def send_command(self, command: pb.Command) -> str:
        """Sign and send `command`, and return the aggregator's reply."""
        with translate_protocol_errors():
            async with open_stream(self.settings.address, self.certificate, "Manage") as stream:
                command.nonce = (await stream.receive(pb.ToOwner, 20)).challenge.nonce
                await stream.send(self.signer.sign_message("command", command.SerializeToString()))
                return (await stream.receive(pb.ToOwner, HANDSHAKE_TIMEOUT_S)).result
