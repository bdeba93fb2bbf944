import shutil
import sqlite3
import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.errors import UserError
from edge_agent.federation.enrollment import DeviceFiles, retire_restored_windows
from edge_agent.federation.privacy.ledger import Ledger

RUN = {"run": b"a", "rho": 0.2499, "rounds": 4, "admit": True}
requests = st.lists(
    st.tuples(
        st.booleans(),
        st.sampled_from([b"a", b"b", b"c"]),
        st.sampled_from([0.01, 0.06, 0.2, 0.9, float("inf")]),
        st.integers(1, 6),
        st.lists(st.sampled_from("wxyz"), max_size=6),
    ),
    max_size=60,
)


def replay_requests(sequence, without=""):
    ledger = Ledger(None, 1, create=True)
    for count_round, run, rho, rounds, windows in sequence:
        held = [window for window in windows if window != without]
        if count_round:
            yield rho, ledger.charge_count_round(held, run=run, rho=rho, reserve=0.5)
        else:
            yield rho, ledger.charge_round(held, run=run, rho=rho, rounds=rounds, admit=True)


@given(requests)
def test_no_sequence_of_requests_takes_more_than_a_windows_budget(sequence):
    taken = Counter()
    for rho, chosen in replay_requests(sequence):
        for window in chosen:
            taken[window] += rho
    assert all(total <= 1 for total in taken.values())


@given(requests)
def test_removing_a_window_changes_nothing_for_the_others(sequence):
    for (_, everyone), (_, rest) in zip(
        replay_requests(sequence), replay_requests(sequence, "w"), strict=True
    ):
        assert [window for window in everyone if window != "w"] == rest


def test_run_is_paid_up_front_and_resumes_after_a_restart(tmp_path):
    path = tmp_path / "ledger"
    assert Ledger(path, 1, create=True).charge_round(["w"], **RUN) == ["w"]
    assert Ledger(path, 1).get_spending().max_rho == pytest.approx(0.9996)
    assert [Ledger(path, 1).charge_round(["w"], **RUN) for _ in range(4)] == [["w"]] * 3 + [[]]
    assert Ledger(path, 1).charge_round(["w", "new"], **RUN | {"run": b"b"}) == ["new"]


def test_repeated_count_round_is_charged_again():
    ledger = Ledger(None, 1, create=True)
    count_round = {"rho": 0.1, "reserve": 0.75}
    assert [
        ledger.charge_count_round(["w"], run=run, **count_round) for run in (b"a", b"b", b"a", b"a")
    ] == [["w"], [], ["w"], []]
    assert [ledger.charge_round(["w"], **RUN) for _ in range(4)] == [["w"]] * 3 + [[]]


def test_invalidation_retires_only_existing_windows():
    ledger = Ledger(None, 1, create=True)
    ledger.invalidate_existing_windows()
    ledger.retire_invalidated_windows(["old"])
    ledger.retire_invalidated_windows(["old", "new"])
    assert ledger.charge_round(["old", "new"], **RUN) == ["new"]


@pytest.mark.parametrize("content", [None, b"", b"not a database" * 100])
def test_missing_or_damaged_ledger_is_never_replaced_by_a_fresh_one(tmp_path, content):
    path = tmp_path / "ledger"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UserError, match="enrol again"):
        Ledger(path, 1)


def test_newer_ledger_is_rejected(tmp_path):
    sqlite3.connect(tmp_path / "ledger").execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(UserError, match="newer release"):
        Ledger(tmp_path / "ledger", 1, create=True)


def charge_windows(state_dir, windows):
    ledger = Ledger(DeviceFiles(state_dir).ledger, 1)
    ledger.retire_invalidated_windows(windows)
    return ledger.charge_round(windows, **RUN)


@pytest.mark.parametrize("restored", ["copy", "directory", "overlay", "ledger"])
def test_copied_ledger_cannot_spend_a_window_again(tmp_path, restored):
    state_dir, backup = tmp_path / "state", tmp_path / "backup"
    path, minute = DeviceFiles(state_dir).ledger, int(time.time()) // 60
    Ledger(path, 1, create=True).verify_anchor()
    shutil.copytree(state_dir, backup)
    spent, labelled_later, future = (f"main/{minute + offset}" for offset in (-9, -8, 9))
    assert charge_windows(state_dir, [spent, labelled_later]) == [spent, labelled_later]
    if restored == "copy":
        state_dir = backup
    elif restored == "ledger":
        path.write_bytes((backup / path.name).read_bytes())
    else:
        if restored == "directory":
            shutil.rmtree(state_dir)
        shutil.copytree(backup, state_dir, dirs_exist_ok=True)
    assert charge_windows(state_dir, [spent]) == []
    assert charge_windows(state_dir, [spent, labelled_later, future]) == [future]


def test_restore_function_retires_every_earlier_window(tmp_path):
    retire_restored_windows(tmp_path)
    assert not list(tmp_path.iterdir())
    Ledger(DeviceFiles(tmp_path).ledger, 1, create=True).verify_anchor()
    retire_restored_windows(tmp_path)
    assert charge_windows(tmp_path, []) == []
    future = f"main/{int(time.time()) // 60 + 9}"
    assert charge_windows(tmp_path, ["main/5", future]) == [future]
