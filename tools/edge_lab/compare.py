"""Time our whole path beside other networks, interleaved so that all meet the same machine."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
from matplotlib.figure import Figure
from onnx import TensorProto, helper

from edge_agent.common.arrays import Image
from edge_agent.engines.onnx_runtime import open_session
from edge_agent.errors import UserError
from edge_agent.profiling.latency import summarize_latencies

Runner = Callable[[], object]
_RUNS_PER_ROUND = 5
_SLOW_S = 0.3


def make_network_runner(path: Path, frame: Image, threads: int | None) -> Runner:
    """Return a call of an ONNX file on ready input. Free sides take the frame's size."""
    session, feeds = open_session(path, threads), {}
    for port in session.get_inputs():
        if len(port.shape) != 4:
            raise UserError(f"{path}: input {port.name} is not an image; give an image network")
        height, width = frame.shape[:2]
        default_shape = (1, height, width, 3) if port.shape[3] in (3, 4) else (1, 3, height, width)
        shape = [
            n if isinstance(n, int) else u for n, u in zip(port.shape, default_shape, strict=True)
        ]
        element_type = TensorProto.DataType.Value(port.type.removeprefix("tensor(")[:-1].upper())
        dtype = helper.tensor_dtype_to_np_dtype(element_type)
        feeds[port.name] = np.resize(frame if dtype.kind in "iu" else frame / 255, shape).astype(
            dtype
        )
    return partial(session.run, None, feeds)


def benchmark_interleaved(
    runners: Mapping[str, Runner], rounds: Iterable[int]
) -> dict[str, dict[str, float]]:
    """Return each runner's latency in ms. Every round times each one after a warm-up run."""
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for _ in rounds:
        for name, runner in runners.items():
            times_s: list[float] = []
            while len(times_s) < 2 or (len(times_s) <= _RUNS_PER_ROUND and times_s[-1] < _SLOW_S):
                started_s = perf_counter()
                runner()
                times_s.append(perf_counter() - started_s)
            samples[name] += [1000 * time_s for time_s in times_s[1:]]
    return {name: summarize_latencies(times_ms) for name, times_ms in samples.items()}


def plot_errors(latency_ms: Mapping[str, float], errors: Mapping[str, float], path: Path) -> None:
    """Plot each model's MAE in `errors` against its `latency_ms`, to the image file `path`."""
    figure = Figure((7, 4), dpi=110, layout="constrained")
    axes = figure.subplots(subplot_kw={"xscale": "log", "yscale": "log"})
    for name, error in errors.items():
        marker = "o" if "int8" in name else "s"
        axes.plot(latency_ms[name], error, marker, markersize=8, label=name.replace("$", r"\$"))
    axes.set(xlabel="median latency (ms)", ylabel="mean absolute error (people)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25, which="both")
    axes.legend(fontsize=8)
    figure.savefig(path)
