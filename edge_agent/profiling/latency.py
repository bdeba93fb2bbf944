"""Time the stages of each frame, and summarize the times."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np


def summarize_latencies(samples_ms: Sequence[float]) -> dict[str, float]:
    """Return the `p50`, `p95`, `p99` and `mean` of at least one time."""
    percentiles = {f"p{rank}": np.percentile(samples_ms, rank) for rank in (50, 95, 99)}
    statistics = percentiles | {"mean": np.mean(samples_ms)}
    return {name: round(float(value), 3) for name, value in statistics.items()}


class StageTimer:
    """Call `start` before a frame, `lap` as each stage ends, and `finish` after the frame."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.samples_ms: dict[str, list[float]] = defaultdict(list, total=[])
        self._clock = clock
        self._start = self._last = 0.0

    def start(self) -> None:
        """Begin timing a frame."""
        self._start = self._last = self._clock()

    def lap(self, stage: str) -> None:
        """Record the milliseconds since the previous `lap` or `start` under `stage`."""
        now = self._clock()
        self.samples_ms[stage].append((now - self._last) * 1000)
        self._last = now

    def finish(self) -> None:
        """Record the milliseconds since `start` under "total"."""
        self._last = self._start
        self.lap("total")
