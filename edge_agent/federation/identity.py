"""Fleet membership. The owner signs the roster, and each entry's key signs one camera's identity.

The aggregator holds none of these keys, so it cannot forge a camera's peers.
"""

import base64
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from edge_agent.common.schema import read_text
from edge_agent.common.versions import check_format_version
from edge_agent.errors import UserError
from edge_agent.federation.protocol import SERVICE, ProtocolError, parse_message, pb

FORMAT_VERSION = 1
"""Of rosters and of invites."""
MAX_DEVICES = 20_000
_INVITE_PREFIX = "edge-invite-"


def compute_digest(purpose: str, *parts: bytes) -> bytes:
    """Hash byte strings so that no other purpose or division into parts gives the same result."""
    state = hashlib.sha256()
    for part in (f"{SERVICE} {purpose}".encode(), *parts):
        state.update(len(part).to_bytes(8, "little"))
        state.update(part)
    return state.digest()


class Signer:
    def __init__(self, secret: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(secret)
        self.public = self._key.public_key().public_bytes_raw()

    def sign_parts(self, purpose: str, *parts: bytes) -> bytes:
        return self._key.sign(compute_digest(purpose, *parts))

    def sign_message(self, purpose: str, body: bytes) -> pb.Signed:
        return pb.Signed(body=body, signature=self.sign_parts(purpose, body))


def verify_signature(public: bytes, signature: bytes, purpose: str, *parts: bytes) -> None:
    """Raises `ProtocolError` unless `public` signed `parts` for `purpose`."""
    try:
        digest = compute_digest(purpose, *parts)
        Ed25519PublicKey.from_public_bytes(public).verify(signature, digest)
    except (InvalidSignature, ValueError):
        raise ProtocolError(f"a wrong signature on the {purpose}") from None


def issue_credential(invite_signer: Signer, identity: Signer) -> pb.Credential:
    """Sign the public key of `identity` with the invite's key."""
    signature = invite_signer.sign_parts("credential", identity.public)
    return pb.Credential(
        device_key=invite_signer.public, identity=identity.public, signature=signature
    )


@dataclass(frozen=True)
class Identity:
    signer: Signer
    credential: pb.Credential


class Roster:
    def __init__(self, signed: pb.Signed, owner_key: bytes) -> None:
        """Raises `ProtocolError` unless the owner signed it."""
        verify_signature(owner_key, signed.signature, "roster", signed.body)
        body = parse_message(pb.Roster, signed.body)
        if body.format_version != FORMAT_VERSION:
            raise ProtocolError(f"unsupported roster format {body.format_version}; upgrade")
        self.signed = signed
        self.number = body.number
        self.entries = body.entries
        self._active = {entry.key: entry.identity for entry in body.entries if not entry.revoked}
        self.pinned_identities: dict[bytes, bytes] = {}
        """The first identity seen for each device key. The owner's binding takes precedence."""
        self._verified_identities: dict[bytes, bytes] = {}

    @classmethod
    def issue_signed(cls, owner: Signer, number: int, entries: list[pb.RosterEntry]) -> "Roster":
        body = pb.Roster(format_version=FORMAT_VERSION, number=number, entries=entries)
        return cls(owner.sign_message("roster", body.SerializeToString()), owner.public)

    def __contains__(self, device_key: bytes) -> bool:
        return device_key in self._active

    def verify_credential(self, credential: pb.Credential) -> None:
        """Raises `ProtocolError` unless this is the one identity of an unrevoked roster entry."""
        if credential.device_key not in self:
            raise ProtocolError("a camera that is revoked or not on the roster")
        key = credential.device_key
        bound_identity = self._active[key] or self.pinned_identities.get(key)
        if bound_identity and bound_identity != credential.identity:
            raise ProtocolError("an invite that was already used by another camera")
        if self._verified_identities.get(credential.device_key) != credential.identity:
            verify_signature(
                credential.device_key, credential.signature, "credential", credential.identity
            )
            self._verified_identities[credential.device_key] = credential.identity
        self.pinned_identities[key] = credential.identity


def write_invite(owner: Signer, invite: pb.Invite) -> str:
    """Return `invite` as one line of text, signed by `owner`."""
    signed = owner.sign_message("invite", invite.SerializeToString()).SerializeToString()
    return _INVITE_PREFIX + base64.urlsafe_b64encode(signed).decode().rstrip("=")


def read_invite(text: str) -> pb.Invite:
    """Accept an invite as mail or a terminal wraps it. Raises `UserError`."""
    text = "".join(text.split())
    if not text.startswith(_INVITE_PREFIX) or text.count(_INVITE_PREFIX) > 1:
        raise UserError(f"expected one invite, which starts with `{_INVITE_PREFIX}`")
    try:
        data = base64.urlsafe_b64decode(text[len(_INVITE_PREFIX) :] + "==")
        signed = parse_message(pb.Signed, data)
        invite = parse_message(pb.Invite, signed.body)
        verify_signature(invite.owner_key, signed.signature, "invite", signed.body)
    except (ProtocolError, ValueError):
        raise UserError("the invite is cut short or altered; copy all of it again") from None
    check_format_version(invite.format_version, FORMAT_VERSION, "the invite")
    return invite


def resolve_invite_text(argument: str) -> str:
    """Return the argument if it is an invite, or else the text of the file that it names."""
    if argument.lstrip().startswith(_INVITE_PREFIX) and not os.path.isfile(argument):  # noqa: PTH113
        return argument
    if not os.path.exists(argument):  # noqa: PTH110 (Path's own raises for a long name)
        # Not quoted, because it may be most of a secret.
        raise UserError(f"that is neither a file nor an invite, which starts `{_INVITE_PREFIX}`")
    return read_text(Path(argument))
