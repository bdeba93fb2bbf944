"""Sample power, heat and load in the background while something runs."""

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import psutil

from edge_agent.profiling.board import BoardSensors
from edge_agent.profiling.power import PowerSensor

_INTERVAL_S = 0.2


@dataclass(frozen=True)
class SensorSample:
    time_s: float
    power_w: float | None
    temperature_c: float | None
    throttled: bool | None
    gpu_percent: float | None
    cpu_percent: float
    """Of one core, for this process and its workers."""
    memory_mb: float
    """Resident, for this process and its workers."""


class SensorMonitor:
    """Samples during a `with` block, and once at its end."""

    def __init__(self, board: BoardSensors, sensors: Sequence[PowerSensor]) -> None:
        self.samples: list[SensorSample] = []
        self._board, self._sensors = board, sensors
        self._processes = [psutil.Process(), *psutil.Process().children()]
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run_sample_loop, name="monitor", daemon=True)

    def __enter__(self) -> "SensorMonitor":
        self._start = time.perf_counter()
        self._read_sample()  # Counters report what happened since they were last read.
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()

    def _run_sample_loop(self) -> None:
        while not self._stop.wait(_INTERVAL_S):
            self.samples.append(self._read_sample())
        self.samples.append(self._read_sample())

    def _read_sample(self) -> SensorSample:
        watts = [w for sensor in self._sensors if (w := sensor.read_w()) is not None]
        cpu_percent = memory_mb = 0.0
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                cpu_percent += process.cpu_percent()
                memory_mb += process.memory_info().rss / 1e6
        return SensorSample(
            time.perf_counter() - self._start,
            sum(watts) if watts and len(watts) == len(self._sensors) else None,
            self._board.read_temperature_c(),
            self._board.is_throttled(),
            self._board.read_gpu_percent(),
            cpu_percent,
            memory_mb,
        )

    def compute_mean(self, field: str) -> float | None:
        """Return a field's mean, with each sample weighted by the time since the one before."""
        spans_s = np.diff([0, *(sample.time_s for sample in self.samples)])
        values = np.array([getattr(sample, field) for sample in self.samples], float)
        known = ~np.isnan(values)
        return float(np.average(values[known], weights=spans_s[known])) if known.any() else None

    def compute_peak(self, field: str) -> float | None:
        """Return the maximum of the samples' attribute `field`, or None without a reading."""
        values = (getattr(sample, field) for sample in self.samples)
        return max((value for value in values if value is not None), default=None)
