import errno
import json
import shutil
import sqlite3
import threading
import time
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from edge_agent.cli import main
from edge_agent.common.storage import lock_directory
from edge_agent.daemon import restore
from edge_agent.daemon.config import load_config
from edge_agent.federation.enrollment import DeviceFiles, _prepare_ledger
from edge_agent.federation.privacy.ledger import Ledger
from edge_agent.federation.privacy.statement import read_statement
from tests.helpers.agent import raise_event, run_daemon, write_config
from tests.helpers.waiting import wait_until

RELEASED_STATE = Path(__file__).parents[1] / "upgrade/state_4077a4a/gate"


def run_cli(*arguments):
    return main(list(map(str, arguments)))


def read_tree(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def dump_database(path):
    with closing(sqlite3.connect(path)) as connection:
        return [*connection.execute("PRAGMA user_version"), *connection.iterdump()]


@pytest.fixture
def config_path(tmp_path):
    (tmp_path / "device/state/cameras/main").mkdir(parents=True)
    (tmp_path / "device/state/cameras/main/heads.json").write_text("archived")
    (tmp_path / "device/password").write_text("secret")
    return write_config(tmp_path / "device", web={"password_file": "password"})


@pytest.fixture
def state_directory(config_path):
    return config_path.with_name("state")


@pytest.fixture
def archive_path(tmp_path, config_path):
    assert run_cli("backup", tmp_path / "backup.zip", "--config", config_path) == 0
    return tmp_path / "backup.zip"


def test_running_daemon_is_backed_up_and_restored_on_another_device(tmp_path, model, capsys):
    path, archive_path = write_config(tmp_path), tmp_path / "backup.zip"
    with run_daemon(path, model) as agent:
        raise_event(agent, "crush")
        assert agent.send_request("/api/incidents/crush/acknowledge", "POST", {}).status == 200
        assert run_cli("backup", archive_path, "--config", path) == 0
        assert run_cli("restore", archive_path, "--config", path) == 1
        assert "edge-agent is running on" in capsys.readouterr().err
    assert archive_path.stat().st_mode & 0o777 == 0o600
    new_path = tmp_path / "new/edge.toml"
    assert run_cli("restore", archive_path, "--config", new_path) == 0
    assert new_path.read_bytes() == path.read_bytes()
    assert not any(p.stat().st_mode & 0o077 for p in new_path.parent.rglob("*") if p.is_file())
    with run_daemon(new_path, model) as agent:
        assert agent.send_request("/api/incidents/crush").json()["acknowledgement"]
        assert "edge-agent restore" in agent.send_request("/api/audit").body.decode()


@pytest.mark.parametrize("journal_mode", ["WAL", "DELETE"])
def test_database_is_consistent_under_writes(tmp_path, config_path, state_directory, journal_mode):
    stop, commit_counts = threading.Event(), []

    def write_rows():
        with closing(sqlite3.connect(state_directory / "a.db", timeout=60)) as connection:
            connection.executescript(f"PRAGMA journal_mode = {journal_mode}; CREATE TABLE t (x, y)")
            while not stop.wait(0.002):
                with connection:
                    for value in (1, -1):
                        connection.execute("INSERT INTO t VALUES (?, zeroblob(9000))", [value])
                commit_counts.append(1)

    writer = threading.Thread(target=write_rows)
    writer.start()
    try:
        wait_until(lambda: len(commit_counts) >= 20)
        assert run_cli("backup", tmp_path / "a.zip", "--config", config_path) == 0
    finally:
        stop.set()
        writer.join()
    assert run_cli("restore", tmp_path / "a.zip", "--config", tmp_path / "new/a.toml") == 0
    with closing(sqlite3.connect(tmp_path / "new/state/a.db")) as connection:
        assert connection.execute("SELECT sum(x), count(*) >= 40 FROM t").fetchone() == (0, 1)
        assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)


def test_restore_keeps_the_replaced_files(tmp_path, config_path, state_directory, archive_path):
    archived_files = read_tree(config_path.parent)
    (state_directory / "cameras/main/heads.json").write_text("newer")
    config_path.write_text("not TOML")
    config_path.with_name("password").unlink()
    assert run_cli("restore", archive_path, "--config", config_path) == 0
    (replaced_directory,) = state_directory.glob("before-restore-*")
    assert read_tree(replaced_directory) == {
        "state/cameras/main/heads.json": b"newer",
        "config/config.toml": b"not TOML",
    }
    assert archived_files.items() <= read_tree(config_path.parent).items()
    assert run_cli("backup", tmp_path / "second.zip", "--config", config_path) == 0
    with zipfile.ZipFile(tmp_path / "second.zip") as archive:
        assert not [name for name in archive.namelist() if "before-restore" in name]


def test_keep_config_restores_into_the_present_directory(tmp_path, archive_path):
    (tmp_path / "other").mkdir()
    path = write_config(tmp_path / "other", state_dir=".")
    text = path.read_text()
    assert run_cli("restore", archive_path, "--config", path, "--keep-config") == 0
    assert path.read_text() == text
    assert (tmp_path / "other/cameras/main/heads.json").read_text() == "archived"


def test_default_state_directory_needs_no_config(tmp_path, state_directory, monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", str(state_directory))
    assert run_cli("backup", tmp_path / "a.zip") == 0
    shutil.rmtree(state_directory)
    assert run_cli("restore", tmp_path / "a.zip") == 0
    assert (state_directory / "cameras/main/heads.json").read_text() == "archived"


def test_failed_restore_is_rolled_back(config_path, archive_path, monkeypatch):
    write_atomically = restore.write_atomically

    def fail_on_config(path, *arguments):
        if path == config_path:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_atomically(path, *arguments)

    config_path.write_text(config_path.read_text() + "# Edited.\n")
    config_path.with_name("password").write_text("changed")
    expected_files = read_tree(config_path.parent)
    monkeypatch.setattr(restore, "write_atomically", fail_on_config)
    assert run_cli("restore", archive_path, "--config", config_path) == 1
    assert read_tree(config_path.parent) == expected_files


def rewrite_archive(path, manifest_changes=None, added_name=None, removed_name=None):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if name != removed_name}
    if "manifest.json" in members:
        manifest = json.loads(members["manifest.json"]) | (manifest_changes or {})
        if added_name:
            members[added_name], manifest["modified_ns"][added_name] = b"x", 0
        members["manifest.json"] = json.dumps(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def corrupt_member(path):
    rewrite_archive(path)
    path.write_bytes(path.read_bytes().replace(b"archived", b"archivez"))


@pytest.mark.parametrize(
    ("change_archive", "expected_message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (corrupt_member, "damaged"),
        (lambda path: rewrite_archive(path, removed_name="config/password"), "damaged"),
        (lambda path: rewrite_archive(path, removed_name="manifest.json"), "is not from"),
        (lambda path: rewrite_archive(path, {"format_version": 2, "new_key": 1}), "newer release"),
        (lambda path: rewrite_archive(path, {"release": "999.0.0"}), "newer release"),
        *(
            (lambda path, name=name: rewrite_archive(path, added_name=name), "unsafe member")
            for name in ("state/../x", "config/../x", "../x", "state//x", "state/a/..", "/state/x")
        ),
    ],
)
def test_invalid_archive_changes_nothing(
    tmp_path, config_path, archive_path, capsys, change_archive, expected_message
):
    change_archive(archive_path)
    expected_files = read_tree(tmp_path)
    for path in (config_path, tmp_path / "new/config.toml"):
        assert run_cli("restore", archive_path, "--config", path) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert expected_message in line
    assert read_tree(tmp_path) == expected_files
    assert not (tmp_path / "new").exists()


def test_restore_refuses_a_daemon_on_the_present_config(tmp_path, config_path, archive_path):
    write_config(config_path.parent, state_dir="moved")
    with lock_directory(config_path.with_name("moved"), ""):
        assert run_cli("restore", archive_path, "--config", config_path) == 1
    assert load_config(config_path).state_dir.name == "moved"


def test_backup_never_overwrites_and_names_omitted_files(tmp_path, archive_path, capsys):
    path = write_config(tmp_path / "device", web={"password_file": str(tmp_path / "elsewhere")})
    expected_bytes = archive_path.read_bytes()
    assert run_cli("backup", archive_path, "--config", path) == 1
    assert run_cli("backup", tmp_path / "device/state/a.zip", "--config", path) == 1
    assert archive_path.read_bytes() == expected_bytes
    assert run_cli("backup", tmp_path / "b.zip", "--config", path) == 0
    assert "elsewhere is not in the archive" in capsys.readouterr().err


def test_damaged_databases_do_not_block_a_round_trip(tmp_path, config_path, state_directory):
    for name in ("history.db", "privacy-ledger.sqlite"):
        (state_directory / name).write_bytes(b"damaged" * 999)
    assert run_cli("backup", tmp_path / "a.zip", "--config", config_path) == 0
    assert run_cli("restore", tmp_path / "a.zip", "--config", config_path) == 0
    assert (state_directory / "history.db").read_bytes() == b"damaged" * 999
    assert spend_windows(state_directory, ["main/1"]) == []


def spend_windows(state_directory, windows):
    """Return the windows that the ledger admits to a release that costs the whole budget."""
    with closing(Ledger(DeviceFiles(state_directory).ledger, 1.001)) as ledger:
        ledger.retire_invalidated_windows(windows)
        return ledger.charge_round(windows, run=b"a", rho=1.0, rounds=1, admit=True)


@pytest.mark.parametrize("is_enrolled", [True, False])
def test_restores_never_spend_a_window_twice(
    tmp_path, config_path, state_directory, monkeypatch, is_enrolled
):
    ledger_path, minute = DeviceFiles(state_directory).ledger, int(time.time() // 60)

    def enroll_device():
        _prepare_ledger(ledger_path, inherits=ledger_path.exists())

    if is_enrolled:
        Ledger(ledger_path, 0, create=True).close()  # No anchor yet, as in 4077a4a.
    assert run_cli("backup", tmp_path / "a.zip", "--config", config_path) == 0
    if not is_enrolled:
        enroll_device()
    windows = [f"main/{minute}"]
    assert spend_windows(state_directory, windows) == windows
    for elapsed_minutes in (10, 20):
        now_s = (minute + elapsed_minutes) * 60
        monkeypatch.setattr(time, "time", lambda now_s=now_s: now_s)
        assert run_cli("restore", tmp_path / "a.zip", "--config", config_path) == 0
        if not is_enrolled:
            enroll_device()
        assert spend_windows(state_directory, windows[:1]) == []
        windows.append(f"main/{minute + elapsed_minutes + 1}")
        assert spend_windows(state_directory, windows) == windows[-1:]


@pytest.mark.parametrize("target_name", ["gate", "new"])
def test_state_of_4077a4a_survives_a_round_trip(tmp_path, target_name):
    source = shutil.copytree(RELEASED_STATE, tmp_path / "gate")
    reference = shutil.copytree(RELEASED_STATE, tmp_path / "reference")
    target = tmp_path / target_name
    assert run_cli("backup", tmp_path / "a.zip", "--config", source / "config.toml") == 0
    assert run_cli("restore", tmp_path / "a.zip", "--config", target / "config.toml") == 0
    for name, data in read_tree(reference).items():
        if not name.endswith((".db", ".sqlite")):
            assert (target / name).read_bytes() == data
        if name.startswith("cameras"):
            assert (target / name).stat().st_mtime_ns == (reference / name).stat().st_mtime_ns
    assert dump_database(target / "history.db") == dump_database(reference / "history.db")
    statement = read_statement(target, load_config(target / "config.toml").federation)
    assert (statement.name, statement.windows_trained, statement.uploads) == ("gate", 60, 3)
