"""Authenticates devices against the roster, and detects reused invites and cloned devices."""

import logging
import time

from edge_agent.common.storage import write_atomically
from edge_agent.errors import UserError
from edge_agent.federation.identity import Roster, verify_signature
from edge_agent.federation.protocol import ProtocolError, parse_message, pb
from edge_agent.federation.round_config import ModelSpec
from edge_aggregator.metrics import AggregatorMetrics
from edge_aggregator.sessions import DeviceSession, SessionManager
from edge_aggregator.settings import AggregatorSettings, ServerPaths
from edge_aggregator.store import AggregatorStore, DeviceRecord

logger = logging.getLogger(__name__)
_REVOKED = "this camera was revoked; ask the fleet's owner for a new invite"
_MAX_RELEASES = 1 << 62


class DeviceRegistry:
    def __init__(
        self, paths: ServerPaths, settings: AggregatorSettings, store: AggregatorStore
    ) -> None:
        self._paths, self.settings, self.store = paths, settings, store
        self.owner_key, self.metrics = bytes.fromhex(settings.owner_key), AggregatorMetrics()
        self.sessions = SessionManager(settings.reconnect_s, self.metrics, self._record_upload)
        self.cameras = store.load_devices()
        self.credentials: dict[bytes, pb.Credential] = {}
        """By device key, of the cameras that have connected since the aggregator started."""
        self._changed: set[bytes] = set()
        try:
            signed = parse_message(pb.Signed, paths.roster.read_bytes())
            self._set_roster(Roster(signed, self.owner_key))
        except ProtocolError as error:
            raise UserError(
                f"{paths.roster}: {error}; copy it from the owner's directory"
            ) from None
        self.metrics.enrolled.set_function(lambda: len(self.list_enrolled_devices()))

    def _set_roster(self, roster: Roster) -> None:
        self.roster = roster
        self.entries = {entry.key: entry for entry in roster.entries}

    def list_enrolled_devices(self) -> list[DeviceRecord]:
        return [camera for device_key, camera in self.cameras.items() if device_key in self.roster]

    def publish_roster(self, signed: pb.Signed) -> None:
        """Take the owner's next roster, tell the cameras, and drop revoked ones."""
        roster = Roster(signed, self.owner_key)
        if signed == self.roster.signed:
            return
        entries = {entry.key: entry for entry in roster.entries}
        if roster.number <= self.roster.number or any(
            key not in entries
            or entry.revoked > entries[key].revoked
            or entry.identity not in (b"", entries[key].identity)
            for key, entry in self.entries.items()
        ):
            raise ProtocolError(
                "the aggregator has a newer roster; copy its roster.pb to the owner's directory, "
                "then repeat the command"
            )
        write_atomically(self._paths.roster, signed.SerializeToString())
        self._set_roster(roster)
        message = pb.ToCamera(roster=signed)
        for session in list(self.sessions.by_key.values()):
            if session.device_key in roster:
                session.send(message)
            else:
                session.close(_REVOKED)
                self.sessions.remove_session(session)

    async def authenticate_device(self, signed: pb.Signed, nonce: bytes) -> DeviceSession | None:
        """Verify a `Hello` for `nonce`, and return a session, or None if the camera only enrolls.

        The caller registers the session. Raises `ProtocolError`.
        """
        hello = parse_message(pb.Hello, signed.body)
        verify_signature(hello.credential.identity, signed.signature, "hello", signed.body)
        if hello.nonce != nonce:
            raise ProtocolError("a replayed handshake")
        camera = self._get_or_enroll_device(hello.credential)
        if not hello.HasField("shape"):
            return None
        shape = ModelSpec.from_wire(hello.shape)
        if len(hello.next_token) != 16:
            raise ProtocolError("a handshake without a 16-byte next_token")
        # An active session takes precedence. After a power cut it does not answer the ping.
        active_session = self.sessions.by_key.get(camera.device_key)
        in_use = active_session and await active_session.is_alive(self.settings.deadline_s)
        self._get_or_enroll_device(hello.credential)
        name = self.entries[camera.device_key].name
        # The camera may have died before it stored its last token. If its count is ahead, it is
        # the aggregator that came from a backup.
        is_token_current = (
            camera.token in (hello.token, hello.next_token) or hello.token[:8] > camera.token[:8]
        )
        if in_use or not is_token_current or hello.releases < camera.releases:
            camera.cloned = time.time()
            self._changed.add(camera.device_key)
            self.metrics.clones.inc()
            raise ProtocolError(
                f"this device is a copy or an old backup of {name}; enrol it with a new invite"
            )
        camera.token, camera.trunk, camera.seen = hello.next_token, shape.trunk, time.time()
        self.store.save_devices([camera])
        session = DeviceSession(camera.device_key, name, shape)
        if hello.roster_number < self.roster.number:
            session.send(pb.ToCamera(roster=self.roster.signed))
        return session

    def _get_or_enroll_device(self, credential: pb.Credential) -> DeviceRecord:
        entry = self.entries.get(credential.device_key)
        if not entry:
            raise ProtocolError(
                "the aggregator does not know this invite; "
                "ask the fleet's owner to run `edge-aggregator publish`"
            )
        if entry.revoked:
            raise ProtocolError(_REVOKED)
        camera = self.cameras.get(entry.key)
        bound_identity = camera.identity if camera else entry.identity
        if bound_identity and bound_identity != credential.identity:
            raise ProtocolError("the invite was already used; ask the fleet's owner for a new one")
        if not bound_identity and time.time() > entry.expires:
            raise ProtocolError("the invite has expired; ask the fleet's owner for a new one")
        self.roster.verify_credential(credential)
        self.credentials[entry.key] = credential
        if not camera:
            camera = DeviceRecord(entry.key, credential.identity)
            self.store.save_devices([camera])
            self.cameras[entry.key] = camera
            logger.info("%s enrolled", entry.name)
        return camera

    def _record_upload(self, device_key: bytes, releases: int) -> None:
        camera = self.cameras[device_key]
        camera.releases = max(camera.releases, min(releases, _MAX_RELEASES))
        self._changed.add(device_key)

    def close_session(self, session: DeviceSession) -> None:
        self.sessions.remove_session(session)
        self.cameras[session.device_key].seen = time.time()
        self._changed.add(session.device_key)

    def flush(self) -> None:
        """Store the changes that were too frequent for a transaction each."""
        if self._changed:
            self.store.save_devices(self.cameras[device_key] for device_key in self._changed)
            self._changed.clear()
