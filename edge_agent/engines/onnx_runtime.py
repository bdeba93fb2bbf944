"""The CPU engine."""

import os
import threading
from pathlib import Path
from typing import Any

import psutil
from numpy.typing import NDArray

from edge_agent.common.arrays import Floats
from edge_agent.engines.engine import Graphs, PendingOutput, Precision
from edge_agent.engines.head import Head
from edge_agent.errors import UserError


class OnnxRuntimeEngine:
    """Opens one session for the graph as stored and one with the head, each on first use."""

    backend = "onnxruntime"
    notice: str | None = None

    def __init__(
        self,
        graphs: Graphs,
        precision: Precision | None = None,
        threads: int | None = None,
        *,
        with_head: bool = False,
    ) -> None:
        """`with_head` selects the session to open now, so that a bad file fails at start-up."""
        if precision == "fp16":
            raise UserError("precision fp16 needs TensorRT; on a CPU choose int8 or fp32")
        self.precision: Precision = precision or ("int8" if "cpu-int8" in graphs else "fp32")
        path = graphs.get("cpu-int8" if self.precision == "int8" else "float")
        if path is None:
            raise UserError(f"the model has no {self.precision} graph; leave the precision unset")
        self._path, self._threads = path, threads
        self._sessions = {with_head: open_session(path, threads, with_head=with_head)}
        self._sessions_lock = threading.Lock()
        self._input_name = self._sessions[with_head].get_inputs()[0].name

    def get_input_buffer(self, shape: tuple[int, ...]) -> None:
        return None

    def start(self, tensor: NDArray[Any], head: Head | None = None) -> PendingOutput:
        # The session's threads already use every core, so there is nothing to overlap with.
        output = self.run(tensor, head)
        return lambda: output

    def run(self, tensor: NDArray[Any], head: Head | None = None) -> Floats:
        inputs = {self._input_name: tensor, **(head.engine_inputs if head else {})}
        output: Floats = self._get_session(head is not None).run(None, inputs)[0]
        return output

    def _get_session(self, with_head: bool) -> Any:
        with self._sessions_lock:
            if with_head not in self._sessions:
                session = open_session(self._path, self._threads, with_head=with_head)
                self._sessions[with_head] = session
            return self._sessions[with_head]

    def close(self) -> None:
        self._sessions.clear()


def get_default_thread_count() -> int:
    """One for each core that this process may use, up to the four that a light network fills."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4
    return min(allowed, psutil.cpu_count(logical=False) or 4, 4)


def load_with_head(path: Path) -> bytes:
    """Return the trunk at `path`, serialized, with the head appended as its last layer."""
    import onnx

    from edge_agent.engines.cpu_upsampling import replace_quantized_resizes
    from edge_agent.engines.head_graph import append_head

    model = onnx.load(path)
    append_head(model.graph)
    replace_quantized_resizes(model.graph)
    return bytes(model.SerializeToString())


def open_session(path: Path, threads: int | None, *, with_head: bool = False) -> Any:
    """Return an ONNX Runtime session on the CPU. Raises `UserError` for a bad file."""
    # Imported late: some releases abort on import on Jetsons that have cores switched off.
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # For programs that imported it before us.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or get_default_thread_count()
    options.log_severity_level = 3
    # Threads spin between the operators of one run, but leave the cores alone between runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        model = load_with_head(path) if with_head else str(path)
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no base class.
        cause = " ".join(str(error).split())
        raise UserError(f"{path}: not a usable ONNX model ({cause}); export it again") from None
