import shutil

import pytest

from edge_agent.errors import UserError
from edge_agent.federation.channel import MAX_MESSAGE_BYTES, RefusedError, open_stream
from edge_agent.federation.enrollment import DeviceFiles, enroll_device
from edge_agent.federation.identity import Roster, Signer, issue_credential, read_invite
from edge_agent.federation.privacy.statement import read_statement
from edge_agent.federation.protocol import ProtocolError, pb
from edge_aggregator.owner import create_fleet
from tests.edge_aggregator.running import (
    QUICK,
    has_version,
    run_async,
    start_fleet,
    wait_for_state,
    wait_until,
)


async def connect_once(fleet, directory):
    camera = fleet.connect(directory)
    await wait_for_state(camera, "connected")
    await fleet.disconnect(camera)


def get_states(status):
    return {camera["name"]: camera["state"] for camera in status["cameras"]}


@run_async
async def test_invites_work_once_expire_and_can_be_revoked(tmp_path):
    async with start_fleet(tmp_path) as fleet:
        invites = fleet.owner.create_invites(["gate", "hall"]) | fleet.owner.create_invites(
            ["late"], -1
        )
        with pytest.raises(UserError, match="edge-aggregator publish"):
            await enroll_device(tmp_path / "gate", invites["gate"])
        await fleet.owner.publish_roster()
        first = await enroll_device(tmp_path / "gate", invites["gate"])
        assert await enroll_device(tmp_path / "gate", invites["gate"]) == first
        with pytest.raises(UserError, match="already used"):
            await enroll_device(tmp_path / "thief", invites["gate"])
        with pytest.raises(UserError, match="expired"):
            await enroll_device(tmp_path / "gate", invites["late"])
        assert DeviceFiles(tmp_path / "gate").load_enrollment() == first

        gate = fleet.connect(tmp_path / "gate")
        await wait_for_state(gate, "connected")
        await fleet.owner.publish_roster()
        before = fleet.owner.load_roster()
        await wait_until(lambda: gate.handler.roster.number == before.number)
        invite_signer = Signer(read_invite(invites["gate"]).device_secret)
        with pytest.raises(ProtocolError, match="already used"):
            gate.handler.roster.verify_credential(
                issue_credential(invite_signer, Signer(bytes(32)))
            )
        gate.handler.roster.verify_credential(first.build_identity().credential)
        fleet.owner.revoke_devices(["gate"])
        await fleet.owner.publish_roster()
        assert "revoked" in await wait_for_state(gate, "stopped")
        forked = Roster.issue_signed(fleet.owner.signer, 99, list(before.entries))
        for stale in (before, forked):
            with pytest.raises(UserError, match="newer roster"):
                await fleet.owner.send_command(pb.Command(roster=stale.signed))
        expected = {"gate": "revoked", "hall": "invited", "late": "expired"}
        assert get_states(await fleet.owner.get_status()) == expected


@run_async
async def test_cloned_device_is_rejected_and_the_original_stays_connected(tmp_path):
    async with start_fleet(tmp_path) as fleet:
        (original,) = await fleet.connect_cameras(1)
        await wait_for_state(original, "connected")
        shutil.copytree(tmp_path / "camera-0", tmp_path / "clone")
        clone = fleet.connect(tmp_path / "clone")
        assert "a copy" in await wait_for_state(clone, "stopped")
        assert original.status.state == "connected"
        assert (await fleet.owner.get_status())["cameras"][0]["cloned"]


@run_async
async def test_cloned_device_is_rejected_while_the_original_is_offline(tmp_path):
    async with start_fleet(tmp_path) as fleet:
        (directory,) = await fleet.enroll_devices(["gate"])
        shutil.copytree(directory, tmp_path / "clone")
        for _ in range(2):
            await connect_once(fleet, directory)
        assert "a copy" in await wait_for_state(fleet.connect(tmp_path / "clone"), "stopped")


@run_async
async def test_restored_aggregator_accepts_its_devices(tmp_path):
    async with start_fleet(tmp_path) as fleet:
        (directory,) = await fleet.enroll_devices(["gate"])
        backup = fleet.server.database.read_bytes()
        for _ in range(2):
            await connect_once(fleet, directory)
        fleet.aggregator.stop()
        fleet.server.database.write_bytes(backup)
        fleet.aggregator.start()
        await connect_once(fleet, directory)
        assert not (await fleet.owner.get_status())["cameras"][0]["cloned"]


@run_async
async def test_restored_or_lost_ledger_never_lets_a_window_be_spent_twice(tmp_path):
    async with start_fleet(tmp_path, rounds=1) as fleet:
        cameras = await fleet.connect_cameras(5)
        ledgers = [camera.files.ledger for camera in cameras]
        backup = ledgers[0].read_bytes()
        await fleet.wait_until(has_version(1))
        await fleet.disconnect(*cameras[:2])
        ledgers[0].write_bytes(backup)
        ledgers[1].unlink()
        restored, lost = (fleet.connect(ledger.parent) for ledger in ledgers[:2])
        assert "old backup" in await wait_for_state(restored, "stopped")
        assert "ledger is missing" in await wait_for_state(lost, "stopped")

        invites = fleet.owner.create_invites(["a", "b"]).values()
        await fleet.owner.publish_roster()
        for client, invite in zip((restored, lost), invites, strict=True):
            await enroll_device(client.files.ledger.parent, invite)
            await wait_for_state(client, "connected")
        fleet.owner.revoke_devices(["camera-0", "camera-1"])
        await fleet.owner.publish_roster()
        await fleet.owner.send_command(pb.Command(start=pb.Empty()))
        await fleet.wait_until(lambda status: status["rounds"][0]["outcome"] == "too few labels")
        for ledger in ledgers[:2]:
            statement = read_statement(ledger.parent, QUICK)
            assert (statement.windows_retired, statement.epsilon_spent) == (80, 0)


@run_async
async def test_bad_messages_are_rejected_and_the_fleet_still_trains(tmp_path):
    async with start_fleet(tmp_path, rounds=1) as fleet:
        directories = await fleet.enroll_devices([f"camera-{number}" for number in range(5)])
        enrollment = DeviceFiles(directories[0]).load_enrollment()
        identity, stranger = enrollment.build_identity(), Signer(bytes(32))
        hello = pb.Hello(nonce=b"from an earlier call", credential=identity.credential)
        status = pb.Command(nonce=b"from an earlier call", status=pb.Empty())

        def build_hello(signer):
            signed = signer.sign_message("hello", hello.SerializeToString())
            return pb.FromCamera(hello=signed).SerializeToString()

        def sign_command(signer):
            return signer.sign_message("command", status.SerializeToString()).SerializeToString()

        for method, data, reason in [
            ("Connect", b"\xff\xff\xff", "malformed"),
            ("Connect", pb.FromCamera(confirm=b"x").SerializeToString(), "wrong signature"),
            ("Connect", build_hello(stranger), "wrong signature"),
            ("Connect", build_hello(identity.signer), "replayed"),
            ("Connect", bytes(MAX_MESSAGE_BYTES + 1), None),
            ("Manage", sign_command(identity.signer), "wrong signature"),
            ("Manage", sign_command(fleet.owner.signer), "replayed"),
        ]:
            async with open_stream(enrollment.address, enrollment.certificate, method) as stream:
                await stream.receive(pb.Empty)
                with pytest.raises(RefusedError if reason else UserError, match=reason):
                    await stream.send_bytes(data)
                    await stream.receive(pb.Empty)

        cameras = [fleet.connect(directory) for directory in directories]
        await wait_until(lambda: all(camera.data_source.version == 1 for camera in cameras))


@run_async
async def test_server_with_another_certificate_is_not_trusted(tmp_path):
    async with start_fleet(tmp_path) as fleet:
        other = create_fleet(tmp_path / "o", tmp_path / "s", fleet.owner.settings.address)
        with pytest.raises(UserError, match="not this fleet's aggregator"):
            await enroll_device(tmp_path / "gate", other.create_invites(["gate"])["gate"])
