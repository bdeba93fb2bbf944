"""Timeouts on a data source, so that an upload's departure time does not depend on its windows."""

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

from edge_agent.common.arrays import Floats
from edge_agent.federation.algorithms.base import AlignmentTerm
from edge_agent.federation.round_handler import WindowSource

_WORK_FRACTION = 0.8
"""The part of `pace_s` that windows may use. The rest is for noise and masks."""


class DeadlineSource:
    """A `WindowSource` for one upload. Each pass over the windows has its own timeout.

    A call that would outlast its pass raises `TimeoutError`, and later calls of that pass raise it
    at once. A call that has started keeps running on `executor`.
    """

    def __init__(self, source: WindowSource, executor: Executor, pace_s: float) -> None:
        self._source, self._executor = source, executor
        self._timeout_s = _WORK_FRACTION * pace_s
        self._deadlines_s: dict[int, float] = {}
        self._call_counts = Counter[str]()
        self.has_timed_out = False

    def is_busy(self) -> bool:
        return self._source.is_busy()

    def list_windows(self) -> Sequence[str]:
        """Return the windows in random order, so that a timeout omits others in each round."""
        windows = self._call_with_timeout(0, self._source.list_windows)
        return random.SystemRandom().sample(windows, len(windows))

    def compute_gradient(
        self, window: str, weights: Floats, alignment: AlignmentTerm | None = None
    ) -> Floats:
        return self._call_with_timeout(
            self._advance_pass(window),
            lambda: self._source.compute_gradient(window, weights, alignment),
        )

    def compute_prototypes(self, window: str, weights: Floats) -> Floats:
        return self._call_with_timeout(
            self._advance_pass(window), lambda: self._source.compute_prototypes(window, weights)
        )

    def compute_count_errors(self, window: str, weights: Floats) -> Floats:
        return self._call_with_timeout(
            self._advance_pass(window), lambda: self._source.compute_count_errors(window, weights)
        )

    def _advance_pass(self, window: str) -> int:
        self._call_counts[window] += 1
        return self._call_counts[window] - 1

    def _call_with_timeout[Result](self, pass_index: int, call: Callable[[], Result]) -> Result:
        now_s = time.monotonic()
        remaining_s = self._deadlines_s.setdefault(pass_index, now_s + self._timeout_s) - now_s
        if remaining_s > 0:
            future = self._executor.submit(call)
            try:
                return future.result(remaining_s)
            except TimeoutError:
                future.cancel()
        self.has_timed_out = True
        raise TimeoutError(f"pass {pass_index} exceeded timeout_s={self._timeout_s:g}")
