"""Faults to inject in a soak, in a seeded order. They affect only what the soak started."""

import math
import random
import time
from collections import Counter
from contextlib import suppress

import psutil

DAEMON_WITH_CLOCK = """
import sys, time
from pathlib import Path
offset, true_time = Path(sys.argv[1]), time.time
time.time = lambda: true_time() + float(offset.read_text())
from edge_agent.cli import main
sys.exit(main(sys.argv[2:]))
"""
"""Runs `edge-agent` with its wall clock shifted by the seconds in a file."""
_INTERVAL_S, _OUTAGE_S, _RECOVERY_S = 45, 20, 8
_FULL_DISK_S = 130
"""Longer than the time between two writes of the history."""


class FaultInjector:
    def __init__(self, camera, broker, aggregator, daemon, state, clock):
        self._camera, self._broker, self._aggregator = camera, broker, aggregator
        self._daemon, self._state, self._clock = daemon, state, clock
        self._rng, self._camera_restart_s = random.Random(0), 0.0
        self.injected_counts = Counter()

    def was_camera_up_since(self, time_s):
        return time_s > self._camera_restart_s + _RECOVERY_S

    def inject_faults(self, seconds, stop):
        faults = [
            self.restart_camera,
            self.restart_broker,
            self.restart_aggregator,
            self.kill_workers,
            self.fill_disk,
            self.shift_clock,
        ]
        end_s, pending = time.monotonic() + seconds, []
        while not stop.wait(_INTERVAL_S) and time.monotonic() < end_s:
            pending = pending or self._rng.sample(faults, len(faults))
            (fault := pending.pop())()
            self.injected_counts[fault.__name__] += 1
        stop.set()

    def _restart_process(self, kill, start):
        kill()
        time.sleep(_OUTAGE_S)
        start()

    def restart_camera(self):
        self._camera_restart_s = math.inf
        self._restart_process(self._camera.stop, self._camera.start)
        self._camera_restart_s = time.monotonic()

    def restart_broker(self):
        self._restart_process(self._broker.stop, self._broker.start)

    def restart_aggregator(self):
        self._restart_process(self._aggregator.kill_process, self._aggregator.start)

    def kill_workers(self):
        """Kill the daemon's children: the engine's worker, and the trainer if it runs."""
        for child in self._daemon.children():
            with suppress(psutil.NoSuchProcess):
                child.kill()

    def fill_disk(self):
        filler, end_s = self._state / "filler", time.monotonic() + _FULL_DISK_S
        with filler.open("wb", buffering=0) as file:
            while time.monotonic() < end_s:
                try:
                    file.write(bytes(1 << 20))
                except OSError:
                    time.sleep(0.5)
        filler.unlink()

    def shift_clock(self):
        """Jump ahead by more than any label is kept, then to 1970, then back to the true time."""
        for offset_s in (400 * 86_400, 86_400 - time.time(), 0):
            (temporary_path := self._clock.with_suffix(".new")).write_text(str(offset_s))
            temporary_path.replace(self._clock)
            time.sleep(_OUTAGE_S if offset_s else 0)
