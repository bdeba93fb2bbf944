"""Enrollment in a fleet, and the credentials that a device stores."""

import asyncio
import secrets
from contextlib import AbstractAsyncContextManager, closing
from pathlib import Path

from edge_agent.common.database import DamagedError
from edge_agent.common.records import JsonRecord
from edge_agent.common.storage import write_atomically
from edge_agent.common.versions import Version1
from edge_agent.federation.channel import (
    HANDSHAKE_TIMEOUT_S,
    AggregatorStream,
    open_stream,
    translate_protocol_errors,
)
from edge_agent.federation.identity import Identity, Roster, Signer, issue_credential, read_invite
from edge_agent.federation.privacy.ledger import Ledger
from edge_agent.federation.protocol import ProtocolError, parse_message, pb
from edge_agent.federation.settings import get_enrollment_path


class _EnrollmentRecord(JsonRecord):
    remedy = "If it is damaged, remove it and enrol again with a new invite"
    format_version: Version1 = 1


class Enrollment(_EnrollmentRecord):
    name: str
    address: str
    certificate: bytes
    owner_key: bytes
    roster_number: int
    """The oldest roster to accept."""
    secret: bytes
    seat: bytes
    """The device key: the public key of the invite."""
    seat_signature: bytes
    inherits: bool
    """Whether the device was in a fleet before, so that its windows may have been used."""

    def build_identity(self) -> Identity:
        signer = Signer(self.secret)
        credential = pb.Credential(
            device_key=self.seat, identity=signer.public, signature=self.seat_signature
        )
        return Identity(signer, credential)

    def open_stream(self) -> AbstractAsyncContextManager[AggregatorStream]:
        return open_stream(self.address, self.certificate, "Connect")

    async def perform_handshake(self, stream: AggregatorStream, hello: pb.Hello) -> None:
        """Sign `hello` with the aggregator's challenge, send it, and wait for acceptance."""
        identity = self.build_identity()
        hello.nonce = (await stream.receive(pb.ToCamera, HANDSHAKE_TIMEOUT_S)).challenge.nonce
        hello.credential.CopyFrom(identity.credential)
        signed = identity.signer.sign_message("hello", hello.SerializeToString())
        await stream.send(pb.FromCamera(hello=signed))
        if not (await stream.receive(pb.ToCamera, HANDSHAKE_TIMEOUT_S)).HasField("welcome"):
            raise ProtocolError("an unexpected reply to the handshake")


class Tokens(_EnrollmentRecord):
    """Each is a count of connections in 8 bytes, and 8 random ones.

    `next` is stored before it is sent, so a crash never leaves the real camera behind.
    """

    seat: bytes
    current: bytes = b""
    next: bytes


class _PeerIdentities(_EnrollmentRecord):
    pairs: list[tuple[bytes, bytes]]
    """Each is a device key, and the identity that first used it in one of this camera's cohorts."""


class _AppliedRollbacks(_EnrollmentRecord):
    nonces: list[bytes]


class DeviceFiles:
    """The federation's files in a state directory."""

    def __init__(self, state_dir: Path) -> None:
        self.enrollment_path = get_enrollment_path(state_dir)
        self.directory = self.enrollment_path.parent
        # Outside the directory, so that removing it to leave a fleet keeps what was spent.
        self.ledger = state_dir / "privacy-ledger.sqlite"

    def load_enrollment(self) -> Enrollment | None:
        return Enrollment.load(self.enrollment_path)

    def load_tokens(self, enrollment: Enrollment) -> Tokens:
        tokens = Tokens.load(self.directory / "tokens.json")
        if tokens and tokens.seat == enrollment.seat:
            return tokens
        return self.store_token(enrollment, b"")

    def store_token(self, enrollment: Enrollment, current: bytes) -> Tokens:
        """Store `current` together with a new successor token, and return both."""
        count = int.from_bytes(current[:8], "big") + 1
        next_token = count.to_bytes(8, "big") + secrets.token_bytes(8)
        tokens = Tokens(seat=enrollment.seat, current=current, next=next_token)
        tokens.save(self.directory / "tokens.json")
        return tokens

    def load_roster(self, enrollment: Enrollment) -> Roster | None:
        """Return the stored roster, or None if it is missing, invalid or outdated."""
        try:
            signed = parse_message(pb.Signed, (self.directory / "roster.pb").read_bytes())
            roster = Roster(signed, enrollment.owner_key)
        except (FileNotFoundError, ProtocolError):
            return None
        return roster if roster.number >= enrollment.roster_number else None

    def store_roster(self, roster: Roster) -> None:
        write_atomically(self.directory / "roster.pb", roster.signed.SerializeToString())

    def load_peer_identities(self) -> dict[bytes, bytes]:
        """Return the pinned identity of each device key that this camera has met."""
        record = _PeerIdentities.load(self.directory / "peers.json")
        return dict(record.pairs) if record else {}

    def store_peer_identities(self, identities: dict[bytes, bytes]) -> None:
        """Store `identities`, by device key, if they have changed."""
        if identities != self.load_peer_identities():
            _PeerIdentities(pairs=list(identities.items())).save(self.directory / "peers.json")

    def load_rollbacks(self) -> list[bytes]:
        """Return the nonces of the owner's rollback commands that have been applied."""
        record = _AppliedRollbacks.load(self.directory / "rollbacks.json")
        return record.nonces if record else []

    def store_rollbacks(self, nonces: list[bytes]) -> None:
        """Replace the list of `load_rollbacks`."""
        _AppliedRollbacks(nonces=nonces).save(self.directory / "rollbacks.json")


def retire_restored_windows(state_dir: Path) -> None:
    """Make every window that began before now unusable for fleet training.

    Call it on a state directory that came from a backup or a disk image, whose ledger may omit
    charges. Labels still train the camera's own model. Without a ledger it does nothing, since a
    device then has never enrolled or refuses to connect. Raises `UserError`.
    """
    if (path := DeviceFiles(state_dir).ledger).exists():
        with closing(Ledger(path, 0)) as ledger:
            ledger.invalidate_existing_windows()


async def enroll_device(state_dir: Path, invite_text: str) -> Enrollment:
    """Join the invite's fleet. After a failure nothing has changed, and it can be run again."""
    invite, files = read_invite(invite_text), DeviceFiles(state_dir)
    invite_signer = Signer(invite.device_secret)
    previous = files.load_enrollment()
    if previous and previous.seat == invite_signer.public:
        return previous
    # The key is stored first: the aggregator may accept it even if its answer never arrives.
    pending = files.directory / f"pending-{invite_signer.public.hex()[:16]}.json"
    enrollment = Enrollment.load(pending)
    if not enrollment:
        secret = secrets.token_bytes(32)
        enrollment = Enrollment(
            name=invite.name,
            address=invite.address,
            certificate=invite.certificate,
            owner_key=invite.owner_key,
            roster_number=invite.roster_number,
            secret=secret,
            seat=invite_signer.public,
            seat_signature=issue_credential(invite_signer, Signer(secret)).signature,
            inherits=bool(previous) or files.ledger.exists(),
        )
        enrollment.save(pending)
    with translate_protocol_errors():
        async with enrollment.open_stream() as stream:
            await enrollment.perform_handshake(stream, pb.Hello())
    _prepare_ledger(files.ledger, inherits=enrollment.inherits or bool(previous))
    enrollment.save(files.enrollment_path)
    pending.unlink()
    return enrollment


def _prepare_ledger(path: Path, *, inherits: bool) -> None:
    try:
        ledger = Ledger(path, 0, create=True)
        ledger.get_spending()
    except DamagedError:
        path.replace(path.with_suffix(".damaged"))
        ledger, inherits = Ledger(path, 0, create=True), True
    with closing(ledger):
        ledger.verify_anchor()
        if inherits:
            # The ledger may be a copy, an old backup or new, beside windows that were spent.
            ledger.invalidate_existing_windows()


def check_link(state_dir: Path) -> str | None:
    """Return a status line, or None if not enrolled. Raises `UserError` if the connection fails."""
    enrollment = DeviceFiles(state_dir).load_enrollment()
    if not enrollment:
        return None

    async def probe_aggregator() -> None:
        async with enrollment.open_stream() as stream:
            await stream.receive(pb.ToCamera, 10)

    with translate_protocol_errors():
        asyncio.run(probe_aggregator())
    return f"enrolled as {enrollment.name}; the aggregator at {enrollment.address} answers"
