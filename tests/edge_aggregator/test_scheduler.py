import asyncio
import threading
from unittest.mock import patch

import numpy as np
import pytest

from edge_agent.errors import UserError
from edge_agent.federation.channel import UnreachableError
from edge_agent.federation.client import FleetClient
from edge_agent.federation.privacy.statement import read_statement
from edge_agent.federation.protocol import pb
from tests.edge_aggregator.running import QUICK, has_version, run_async, start_fleet, wait_until
from tests.federation.fleets import TARGET

START = pb.Command(start=pb.Empty())


def has_model_everywhere(cameras, version):
    return wait_until(lambda: all(camera.data_source.version == version for camera in cameras))


@run_async
async def test_fleet_trains_serves_a_new_device_and_rolls_back(tmp_path):
    async with start_fleet(tmp_path, rounds=8) as fleet:
        cameras = await fleet.connect_cameras(5)
        await has_model_everywhere(cameras, 1)
        learned = cameras[0].data_source.models[1]
        assert np.linalg.norm(learned - TARGET) < 0.6 * np.linalg.norm(TARGET)
        statement = read_statement(tmp_path / "camera-0", QUICK)
        assert (statement.windows_trained, statement.uploads) == (80, 10)
        assert len(cameras[0].files.load_peer_identities()) == 5
        assert 0.99 < statement.epsilon_spent <= 1

        cameras += await fleet.connect_cameras(1, "newcomer", windows=0)
        await has_model_everywhere(cameras, 1)
        assert (cameras[-1].data_source.models[1] == learned).all()

        await fleet.owner.send_command(START)
        status = await fleet.wait_until(lambda s: s["rounds"][0]["outcome"] == "too few labels")
        assert status["models"][0]["version"] == 1

        await fleet.owner.send_command(pb.Command(rollback=pb.Rollback()))
        await has_model_everywhere(cameras, 0)
        assert not cameras[0].data_source.models[0].any()
        await wait_until(lambda: cameras[0].data_source.withdrawal_count == 1)
        with pytest.raises(UserError, match="no version 7"):
            await fleet.owner.send_command(pb.Command(rollback=pb.Rollback(version=7)))
        await fleet.owner.send_command(pb.Command(rollback=pb.Rollback(version=1)))
        await has_model_everywhere(cameras, 1)

        # A camera that was offline applies a rollback, and one that has applied it does not again.
        await fleet.disconnect(cameras[0])
        await fleet.owner.send_command(pb.Command(rollback=pb.Rollback()))
        for expected_count in (1, 0):
            camera = fleet.connect(tmp_path / "camera-0")
            await has_model_everywhere([camera], 0)
            assert camera.data_source.withdrawal_count == expected_count
            await fleet.disconnect(camera)


@run_async
async def test_upload_waits_for_public_values_and_not_for_its_windows(tmp_path):
    release, departures = threading.Event(), []

    async def record_departure(start_time_s, pass_count):
        departures.append(pass_count)

    training = {"rounds": 1, "local_epochs": 3}
    async with start_fleet(tmp_path, training=training) as fleet:
        cameras = await fleet.connect_cameras(5, windows=200)
        blocked = cameras[0]
        blocked.settings = QUICK.model_copy(update={"pace_s": 0.2})
        blocked.data_source.compute_gradient = lambda *_: release.wait()
        blocked.wait_for_departure = record_departure
        try:
            await has_model_everywhere(cameras, 1)
        finally:
            release.set()
        assert departures == [1, 3, 1]


@pytest.mark.parametrize(("elapsed_s", "expected_s"), [(0, 180), (100, 80), (190, 50)])
@run_async
async def test_departure_is_pace_s_for_each_pass(tmp_path, elapsed_s, expected_s):
    with patch("time.monotonic", return_value=elapsed_s), patch("asyncio.sleep") as sleep:
        await FleetClient(tmp_path, QUICK, None).wait_for_departure(0, 3)
    sleep.assert_awaited_once_with(expected_s)


@run_async
async def test_run_resumes_after_the_aggregator_is_killed(tmp_path):
    async with start_fleet(tmp_path, rounds=8) as fleet:
        kill_at = {0, 3}

        class Killer(FleetClient):
            async def handle_request(self, handler, request):
                reply = await super().handle_request(handler, request)
                if request.HasField("confirm") and handler.round_config.round in kill_at:
                    kill_at.remove(handler.round_config.round)
                    fleet.aggregator.kill_process()
                    fleet.aggregator.start()
                return reply

        cameras = await fleet.connect_cameras(5, kind=Killer)
        await has_model_everywhere(cameras, 1)
        assert not kill_at
        assert np.linalg.norm(cameras[0].data_source.models[1] - TARGET) < 0.7 * np.linalg.norm(
            TARGET
        )
        statement = read_statement(tmp_path / "camera-0", QUICK)
        assert statement.epsilon_spent <= 1
        assert statement.uploads == 11
        status = await fleet.owner.get_status()
        assert [record["round"] for record in status["rounds"]] == [9, 8, 7, 6, 5, 4, 2, 1, 0]


@run_async
async def test_broken_link_is_retried_with_the_same_upload_and_one_charge(tmp_path):
    uploads = []

    class Flaky(FleetClient):
        async def handle_request(self, handler, request):
            reply = await super().handle_request(handler, request)
            if request.HasField("upload"):
                uploads.append(reply.SerializeToString())
                if len(uploads) == 1:
                    raise UnreachableError("the link broke")
            return reply

    async with start_fleet(tmp_path, rounds=1, reconnect_s=60) as fleet:
        directories = await fleet.enroll_devices([f"camera-{number}" for number in range(5)])
        fleet.connect(directories[0], kind=Flaky)
        await has_model_everywhere([fleet.connect(directory) for directory in directories[1:]], 1)
        assert uploads[0] == uploads[1]
        assert read_statement(directories[0], QUICK).uploads == 3


@run_async
async def test_round_completes_without_an_unresponsive_camera(tmp_path):
    class Silent(FleetClient):
        async def handle_request(self, handler, request):
            if request.HasField("upload"):
                await asyncio.Future()
            return await super().handle_request(handler, request)

    async with start_fleet(tmp_path, rounds=1, upload_deadline_s=2, deadline_s=2) as fleet:
        await fleet.connect_cameras(1, "silent", kind=Silent)
        await fleet.connect_cameras(4)
        await fleet.wait_until(lambda s: s["rounds"] and "aborted" in s["rounds"][-1]["outcome"])
        await fleet.connect_cameras(2, "more", windows=200)
        status = await fleet.wait_until(has_version(1))
        assert status["rounds"][0]["survivors"] < status["rounds"][0]["invited"]


@run_async
async def test_upgraded_fleet_starts_a_new_model_and_keeps_its_ledgers(tmp_path):
    async with start_fleet(tmp_path, rounds=2) as fleet:
        old = await fleet.connect_cameras(5)
        await has_model_everywhere(old, 1)
        await fleet.disconnect(*old)
        new = [fleet.connect(tmp_path / f"camera-{n}", trunk="newer") for n in range(5)]
        status = await fleet.wait_until(lambda s: s["rounds"][0]["trunk"] == "newer")
        assert status["rounds"][0]["outcome"] == "too few labels"
        for camera in new:
            camera.data_source.held += [f"new {minute}" for minute in range(80)]
        await fleet.owner.send_command(START)
        await has_model_everywhere(new, 1)
        statement = read_statement(tmp_path / "camera-0", QUICK)
        assert statement.windows_trained == 160
        assert statement.epsilon_spent <= 1
