import json
import os
import shutil
import socket
from types import SimpleNamespace

import pytest

from edge_agent.assets import DEMO_CLIP
from edge_agent.cli import main
from edge_agent.daemon import doctor
from edge_agent.outputs.clock import WallClock

CAMERA = f'[cameras.gate]\nsource = "{DEMO_CLIP}"\n'


@pytest.fixture
def run_doctor(tmp_path, capsys):
    """Runs the command on a config, and returns each check's status and message as one line."""

    def run(tables=CAMERA, mode=0o600):
        config = tmp_path / "config.toml"
        config.write_text(f'state_dir = "state"\n[model]\nbackend = "onnxruntime"\n{tables}')
        config.chmod(mode)
        status = main(["doctor", "--config", str(config), "--json"])
        result = json.loads(capsys.readouterr().out)
        assert result["ok"] == (status == 0) == all(c["status"] != "fail" for c in result["checks"])
        return {c["check"]: f"{c['status']} {c['message']}" for c in result["checks"]}

    return run


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_valid_setup_passes_and_nothing_is_written(run_doctor, tmp_path):
    found = run_doctor()
    assert found["camera gate"] == "ok demo.mp4 gives 768x576 frames"
    assert all(found[name].startswith("ok") for name in ("config", "permissions", "backend"))
    assert all(found[name].startswith("skip") for name in ("broker", "aggregator"))
    assert {"disk", "clock"} < set(found)
    assert not (tmp_path / "state").exists()


def test_invalid_config_is_the_only_finding(run_doctor):
    (message,) = run_doctor('[cameras.gate]\nsorce = "usb://0"').values()
    assert message.startswith("fail") and "did you mean `source`" in message


def test_every_fault_is_named_and_no_password_shown(run_doctor, closed_port, tmp_path):
    tmp_path.chmod(0o755)
    found = run_doctor(
        f'bundle = "absent"\n[mqtt]\nhost = "127.0.0.1"\nport = {closed_port}\n'
        f'[cameras.gate]\nsource = "rtsp://admin:hunter2@127.0.0.1:{closed_port}/1"\n'
        '[cameras.door]\nsource = "/dev/no-such-camera"\n',
        mode=0o644,
    )
    assert all(found[name].startswith("fail") for name in ("camera gate", "backend", "broker"))
    assert "plug the camera in" in found["camera door"]
    assert "chmod 600" in found["permissions"]
    assert "hunter2" not in str(found)


def test_readable_config_with_a_restream_login_is_reported(run_doctor, closed_port, tmp_path):
    tmp_path.chmod(0o755)
    table = f'[restream]\nurl = "rtsp://wall:hunter2@127.0.0.1:{closed_port}"\n'
    found = run_doctor(f'{table}[cameras.door]\nsource = "/dev/no-such-camera"\n', mode=0o644)
    assert "chmod 600" in found["permissions"]


def test_uncreatable_state_directory_fails(run_doctor, tmp_path):
    (tmp_path / "state").touch()
    assert run_doctor()["permissions"].startswith("fail cannot write")


def test_state_directory_of_another_user_stops_the_checks(run_doctor, tmp_path, monkeypatch):
    (tmp_path / "state").mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    found = run_doctor()
    assert list(found) == ["config", "permissions"] and "sudo -Hu" in found["permissions"]


def test_full_disk_and_unset_clock_fail(run_doctor, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5 * 10**6))
    monkeypatch.setattr(doctor, "WallClock", lambda: WallClock(wall=lambda: 60))
    found = run_doctor()
    assert found["disk"].startswith("fail 5 MB") and "time server" in found["clock"]
