import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from edge_agent.federation import deadline
from edge_agent.federation.local_steps import map_windows
from edge_lab.simulation.data_sources import SyntheticDataSource
from tests.federation.fleets import TARGET


def test_each_pass_stops_at_its_own_timeout(monkeypatch):
    source, completed = SyntheticDataSource(TARGET, 50), []
    monkeypatch.setattr(deadline.time, "monotonic", lambda: 10 * len(completed))
    source.compute_gradient = lambda window, *_: completed.append(window) or TARGET
    with ThreadPoolExecutor(1) as executor:
        timed = deadline.DeadlineSource(source, executor, pace_s=100)
        windows = timed.list_windows()
        for _ in range(3):
            rows = map_windows(windows, lambda w: timed.compute_gradient(w, TARGET), len(TARGET))
            assert len(list(rows)) == 8
    assert timed.has_timed_out


def test_blocked_call_times_out():
    source, release = SyntheticDataSource(TARGET, 1), threading.Event()
    source.list_windows = release.wait
    with ThreadPoolExecutor(1) as executor:
        with pytest.raises(TimeoutError):
            deadline.DeadlineSource(source, executor, pace_s=0.01).list_windows()
        release.set()
