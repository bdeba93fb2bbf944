import json
import time

import numpy as np
import psutil

from edge_agent.cli import main
from edge_agent.profiling.board import BoardSensors
from edge_agent.trainer.samples import SampleStore
from edge_agent.trainer.scheduler import ResourceMonitor
from edge_agent.trainer.settings import LearningSettings
from tests.helpers.agent import LEFT, run_daemon, write_config
from tests.helpers.waiting import wait_until

BASE = "/api/cameras/main"
KEEPING = {
    "keep_frames": True,
    "sample_every_s": 1,
    "min_free_memory_mb": 0,
    "max_temperature_c": 200,
}


def list_sample_names(client):
    return [sample["name"] for sample in client.send_request(f"{BASE}/samples").json()["samples"]]


def get_learning_status(client):
    return client.send_request(f"{BASE}/learning").json()


def save_doubled_labels(client):
    wait_until(lambda: len(list_sample_names(client)) >= 8)
    for name in list_sample_names(client)[:8]:
        points = client.send_request(f"{BASE}/samples/{name}").json()["points"]
        assert (
            client.send_request(f"{BASE}/samples/{name}", "PUT", {"points": points * 2}).status
            == 200
        )


def list_trainers():
    children = psutil.Process().children()
    return [c for c in children if c.status() != "zombie" and "trainer.worker" in str(c.cmdline())]


def test_frames_are_not_stored_by_default(tmp_path, model):
    with run_daemon(write_config(tmp_path), model) as client:
        client.wait_for_count()
        assert (
            "keep_frames = true"
            in client.send_request(f"{BASE}/samples", "POST", {}).json()["error"]
        )
    assert not list(tmp_path.rglob("*.jpg"))


def test_kept_frames_are_masked_and_one_command_erases_them(tmp_path, model, capsys):
    masks = {"masks": {"window": {"kind": "privacy", "points": LEFT}}}
    config = write_config(tmp_path, masks, learning=KEEPING)
    with run_daemon(config, model) as client:
        name = wait_until(lambda: list_sample_names(client))[0]
        sample = client.daemon.learning.stores["main"].samples.find_sample(name)
        assert np.ptp(sample.load_image()[:, :360]) == 0
        assert (
            client.send_request(f"{BASE}/samples/{name}", "PUT", {"points": [[2, 0]]}).status == 400
        )
        assert client.send_request(f"{BASE}/samples/1-1-abcdefabcdef").status == 404
        client.send_request(f"{BASE}/samples/{name}", "PUT", {"points": [[0.7, 0.5]]})
    assert main(["labels", "erase", "--config", str(config)]) == 0
    assert "main: erased" in capsys.readouterr().out
    assert not list(tmp_path.rglob(f"{name}*"))


def test_training_resumes_after_the_trainer_is_killed(tmp_path, model, capsys):
    config = write_config(tmp_path, learning=KEEPING)
    with run_daemon(config, model) as client:
        save_doubled_labels(client)
        client.send_request(f"{BASE}/learning/train", "POST", {})
        (trainer,) = wait_until(list_trainers)
        wait_until(lambda: trainer.nice() >= 5)
        trainer.kill()
        wait_until(lambda: "did not train" in (get_learning_status(client)["problem"] or ""))
        assert (get_learning_status(client)["labelled"], get_learning_status(client)["live"]) == (
            8,
            None,
        )

    # The schedule finds the labels by itself.
    with run_daemon(config, model) as client:
        camera = client.daemon.device.cameras["main"]
        client.wait_for_count()

        def get_swapped_head():
            assert camera.state.result, "the count was unknown during training"
            return camera.head

        wait_until(get_swapped_head, 180)
        live = get_learning_status(client)["live"]
        assert live["mae_after"] < live["mae_before"]
        wait_until(lambda: not list_trainers())
        assert main(["learn", "--rollback", "--config", str(config), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["main"]["live"] is None
        wait_until(lambda: camera.head is None)


def test_alert_interrupts_the_trainer(tmp_path, model):
    with run_daemon(write_config(tmp_path, learning=KEEPING), model) as client:
        save_doubled_labels(client)
        client.send_request(f"{BASE}/learning/train", "POST", {})
        (trainer,) = wait_until(list_trainers)
        trainer.suspend()  # So that it cannot finish first.
        levels = {"count": [1, 2, 3], "hold_s": 0}
        assert client.send_request(f"{BASE}/alerts", "PUT", levels).status == 200
        wait_until(lambda: "an alert is live" in (get_learning_status(client)["activity"] or ""))
        wait_until(lambda: not list_trainers())
        assert get_learning_status(client)["problem"] is None


def test_high_temperature_or_low_memory_blocks_training(tmp_path):
    zone = tmp_path / "sys/class/thermal/thermal_zone0"
    zone.mkdir(parents=True)

    def get_blocking_reason(millidegrees, **settings):
        (zone / "temp").write_text(str(millidegrees))
        return ResourceMonitor(
            LearningSettings(**settings), lambda: False, BoardSensors(tmp_path)
        ).get_blocking_reason()

    assert get_blocking_reason(50_000, min_free_memory_mb=0) is None
    assert get_blocking_reason(85_000) == "the device is at 85 °C"
    assert "memory is free" in get_blocking_reason(50_000, min_free_memory_mb=10**9)


def test_stored_head_that_fails_the_reference_check_is_not_served(tmp_path, model):
    outcome = {"time_s": 0, "message": "", "went_live": True}
    head = {"trunk_hash": model.bundle.trunk_hash, "correction": [-9] * 97, "held_out": {}}
    (tmp_path / "state/cameras/main").mkdir(parents=True)
    heads = {"version": 1, "stack": [head | {"outcome": outcome}]}
    (tmp_path / "state/cameras/main/heads.json").write_text(json.dumps(heads))
    with run_daemon(write_config(tmp_path), model) as client:
        assert "the model is refused" in client.wait_for_count()["health"]["learning"]
        assert client.daemon.device.cameras["main"].head is None


def test_importing_and_training_from_the_command_line(samples, tmp_path, capsys):
    config = ["--config", str(write_config(tmp_path))]
    assert main(["labels", "import", str(samples / "mall"), "--split", "train", *config]) == 0
    assert "imported 15 of 15" in capsys.readouterr().out
    assert main(["learn", "--json", *config]) == 0
    last = json.loads(capsys.readouterr().out)["main"]["last"]
    assert last["labelled"] == 15
    assert 0 < last["mae_after"] <= last["mae_before"]


def test_heat_only_camera_keeps_and_shows_no_pixels(tmp_path, model, street):
    with run_daemon(write_config(tmp_path, {"heat_only": True}, learning=KEEPING), model) as client:
        client.wait_for_count()
        assert "heat_only" in client.send_request(f"{BASE}/samples", "POST", {}).json()["error"]
        old = client.daemon.learning.stores["main"].samples.save_frame(street, 10**6, time.time())
        assert list_sample_names(client) == [old.name]
        assert client.send_request(f"{BASE}/samples/{old.name}.jpg").status == 403


def test_frames_of_a_removed_camera_expire(tmp_path, model, street):
    with run_daemon(write_config(tmp_path, learning=KEEPING), model) as client:
        directory = client.daemon.learning.stores["removed"].samples.directory.parent
        samples = SampleStore(directory, LearningSettings())
        samples.save_frame(street, 64 * 64, 0)
        wait_until(lambda: not samples.list_samples())
