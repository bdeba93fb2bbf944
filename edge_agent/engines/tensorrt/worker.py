# ruff: noqa: UP006, UP035, UP045
"""Build and run TensorRT engines, under JetPack's own Python.

This file runs on Python 3.6, and needs only tensorrt, pycuda, numpy and `common/framing.py`, which
it loads by path. It answers each message on standard input with one on standard output.
Tensors pass through the shared file whose descriptor is its argument.
"""

import ctypes
import mmap
import os
import runpy
import select
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional, Tuple

import numpy as np

_framing = runpy.run_path(str(Path(__file__).resolve().parents[2] / "common/framing.py"))

Message = Tuple[Dict[str, Any], bytes]
Launcher = Callable[[], Any]
OPTIMIZATIONS = ("page_locking", "gpu_conversion", "cuda_graph")
_WORKSPACE_BYTES = 256 << 20  # A Nano's GPU shares 2 or 4 GB with everything else.
_CAPTURE_MODE_THREAD_LOCAL = 1
_BLOCK_SIZE = 256
# floats[i] = float(pixels[i]) for i < size. The driver compiles PTX, so nvcc is not required.
_CONVERSION_PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry convert_to_float(.param .u64 floats, .param .u64 pixels, .param .u32 size) {
    .reg .pred is_outside;
    .reg .u32 index, block, width, limit, pixel;
    .reg .u64 address;
    .reg .f32 value;
    mov.u32 index, %tid.x;
    mov.u32 block, %ctaid.x;
    mov.u32 width, %ntid.x;
    mad.lo.u32 index, block, width, index;
    ld.param.u32 limit, [size];
    setp.ge.u32 is_outside, index, limit;
    @is_outside ret;
    ld.param.u64 address, [pixels];
    mad.wide.u32 address, index, 1, address;
    ld.global.u8 pixel, [address];
    cvt.rn.f32.u32 value, pixel;
    ld.param.u64 address, [floats];
    mad.wide.u32 address, index, 4, address;
    st.global.f32 [address], value;
    ret;
}
"""


def make_logger(trt: Any, errors: List[str]) -> Any:
    """Return a logger that keeps errors, since TensorRT reports failure only as None or False."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                errors.append(message)

    return Logger()


class PageLock:
    """Page-locks `memory` for its own lifetime. pycuda 2025's `register_host_memory` raises."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._array = np.frombuffer(memory, np.uint8)
        self._address = ctypes.c_void_p(self._array.ctypes.data)
        status = self._driver.cuMemHostRegister_v2(self._address, ctypes.c_size_t(len(memory)), 0)
        if status:
            raise RuntimeError("cuMemHostRegister returned CUDA error " + str(status))

    def __del__(self) -> None:
        self._driver.cuMemHostUnregister(self._address)


class CudaGraphs:
    """CUDA graph capture through the driver library, for which pycuda has no API."""

    def __init__(self, stream_handle: int) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._stream = ctypes.c_void_p(stream_handle)

    def _call_driver(self, function_name: str, *arguments: Any) -> None:
        status = getattr(self._driver, function_name)(*arguments)
        if status:
            raise RuntimeError(f"{function_name} failed with status {status}")

    def capture_launches(self, enqueue_work: Launcher) -> Launcher:
        """Return a function that replays all that `enqueue_work` enqueues, in one launch."""
        graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
        self._call_driver("cuStreamBeginCapture_v2", self._stream, _CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue_work()
        finally:
            self._call_driver("cuStreamEndCapture", self._stream, ctypes.byref(graph))
        # The driver of CUDA 10.2 has only the unversioned name. Both take these arguments.
        suffix = "_v2" if hasattr(self._driver, "cuGraphInstantiate_v2") else ""
        arguments = ctypes.byref(executable), graph, None, None, ctypes.c_size_t(0)
        self._call_driver("cuGraphInstantiate" + suffix, *arguments)
        return partial(self._call_driver, "cuGraphLaunch", executable, self._stream)


class Binding:
    """An input or output of an engine, in device memory."""

    def __init__(self, cuda: Any, name: str, shape: Any, data_type: Any, is_input: bool) -> None:
        self.name, self.shape, self.is_input = name, tuple(shape), is_input
        # Not trt.nptype, which before 8.6 uses an alias that NumPy 1.24 removed.
        self.dtype = np.dtype({"FLOAT": "float32", "UINT8": "uint8"}[data_type.name])
        self.size = int(np.prod(self.shape))
        self.device = cuda.mem_alloc(self.size * self.dtype.itemsize)


class LoadedEngine:
    """An engine of fixed size, and the transfers between it and each slot of shared memory."""

    def __init__(self, trt: Any, cuda: Any, stream: Any, engine: Any) -> None:
        self._cuda, self._stream, self._engine = cuda, stream, engine
        self._context = engine.create_execution_context()
        if self._context is None:
            raise RuntimeError("no memory for the engine")
        self._has_named_tensors = hasattr(engine, "num_io_tensors")  # From TensorRT 8.5.
        self.bindings: List[Binding] = []
        if self._has_named_tensors:
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
                shape, dtype = engine.get_tensor_shape(name), engine.get_tensor_dtype(name)
                is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
                self.bindings.append(Binding(cuda, name, shape, dtype, is_input))
                if not self._context.set_tensor_address(name, int(self.bindings[-1].device)):
                    raise RuntimeError("cannot bind " + name)
        else:
            for index in range(engine.num_bindings):
                shape, dtype = engine.get_binding_shape(index), engine.get_binding_dtype(index)
                name, is_input = engine.get_binding_name(index), engine.binding_is_input(index)
                self.bindings.append(Binding(cuda, name, shape, dtype, is_input))
        self.failures: Dict[str, str] = {}
        """The error of each optimization that is unavailable, by its name."""
        self._slot_steps: List[List[Launcher]] = []
        self._registration: Any = None
        self._retained: List[Any] = []
        """Owners of the memory and code that CUDA graphs refer to by address."""

    def _try_optimization(self, name: str, enable: Callable[[], Any]) -> Any:
        if name not in self.failures:
            try:
                return enable()
            except Exception as error:
                self.failures[name] = str(error)
        return None

    def enqueue_network(self) -> None:
        """Queue one run on the stream, without transfers or synchronization."""
        if self._has_named_tensors:
            started = self._context.execute_async_v3(self._stream.handle)
        else:
            addresses = [int(binding.device) for binding in self.bindings]
            started = self._context.execute_async_v2(addresses, self._stream.handle)
        if not started:
            raise RuntimeError("the engine did not run")

    def make_launcher(self, steps: List[Launcher]) -> Launcher:
        """Return a function that enqueues `steps`, as a CUDA graph if possible."""
        enqueue_steps = partial(run_steps, steps)
        # TensorRT initializes lazily, which a capture must not include.
        enqueue_steps()
        self._stream.synchronize()
        replay_graph: Optional[Launcher] = self._try_optimization(
            "cuda_graph", lambda: CudaGraphs(self._stream.handle).capture_launches(enqueue_steps)
        )
        return replay_graph or enqueue_steps

    def attach_slots(self, memory: mmap.mmap, slots: List[Dict[str, Any]], optimize: bool) -> None:
        """Prepare each of `slots`, which gives each tensor's `offset` and `dtype` in `memory`."""
        cuda, stream = self._cuda, self._stream
        if not optimize:
            self.failures = dict.fromkeys(OPTIMIZATIONS, "disabled after a failed check")
        self._registration = self._try_optimization("page_locking", lambda: PageLock(memory))
        for slot in slots:
            stage_inputs: List[Launcher] = []
            stage_outputs: List[Launcher] = []
            device_steps: List[Launcher] = [self.enqueue_network]
            for binding in self.bindings:
                host = shared = np.ndarray(binding.shape, buffer=memory, **slot[binding.name])
                device, dtype, conversion = binding.device, binding.dtype, None
                if shared.dtype != dtype:
                    make_conversion = partial(self._make_conversion, binding)
                    conversion = self._try_optimization("gpu_conversion", make_conversion)
                if conversion:
                    device, dtype = conversion[0], shared.dtype
                    device_steps.insert(0, conversion[1])
                if self._registration is None or shared.dtype != dtype:
                    host = cuda.pagelocked_empty(binding.shape, dtype)
                    if binding.is_input:
                        stage_inputs.append(partial(np.copyto, host, shared))
                    else:
                        stage_outputs.append(partial(np.copyto, shared, host))
                if binding.is_input:
                    device_steps.insert(0, partial(cuda.memcpy_htod_async, device, host, stream))
                else:
                    device_steps.append(partial(cuda.memcpy_dtoh_async, host, device, stream))
            self._retained.append(device_steps)
            launch = self.make_launcher(device_steps)
            self._slot_steps.append([*stage_inputs, launch, stream.synchronize, *stage_outputs])

    def _make_conversion(self, binding: Binding) -> Tuple[Any, Launcher]:
        """Return a uint8 device buffer, and a function that converts it into `binding`."""
        module = self._cuda.module_from_buffer(_CONVERSION_PTX)
        self._retained.append(module)
        kernel = module.get_function("convert_to_float")
        kernel.prepare("PPI")
        source = self._cuda.mem_alloc(binding.size)
        grid, block = (-(-binding.size // _BLOCK_SIZE), 1), (_BLOCK_SIZE, 1, 1)
        arguments = int(binding.device), int(source), binding.size
        return source, partial(kernel.prepared_async_call, grid, block, self._stream, *arguments)

    def run_slot(self, slot_index: int) -> None:
        """Run the transfers and the network for the shared-memory slot `slot_index`."""
        run_steps(self._slot_steps[slot_index])


def run_steps(steps: List[Launcher]) -> None:
    for step in steps:
        step()


class Worker:
    """Each public method answers the message of its name."""

    def __init__(self, shared_descriptor: int, errors: List[str]) -> None:
        import pycuda.driver as cuda
        import tensorrt as trt

        self._trt, self._cuda = trt, cuda
        self._logger = make_logger(trt, errors)
        cuda.init()
        self._device = cuda.Device(0)
        # TensorRT works in the primary context; pycuda.autoinit would make a second one.
        self._context = self._device.retain_primary_context()
        self._context.push()
        self._stream = cuda.Stream()
        self._runtime: Any = None
        self._engines: List[LoadedEngine] = []
        self._descriptor = shared_descriptor

    def describe_gpu(self, request: Dict[str, Any], payload: bytes) -> Message:
        """Reply with the versions and the compute capability that identify a plan."""
        return {
            "tensorrt": self._trt.__version__,
            "name": self._device.name(),
            "capability": self._device.compute_capability(),
            "driver": self._cuda.get_driver_version(),
        }, b""

    def build_plan(self, request: Dict[str, Any], payload: bytes) -> Message:
        """Map a graph followed by a timing cache to a plan followed by the updated cache."""
        trt = self._trt
        graph, timings = payload[: request["graph_size"]], payload[request["graph_size"] :]
        major = int(trt.__version__.split(".")[0])
        builder = trt.Builder(self._logger)
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH) if major < 10 else 0
        network = builder.create_network(flags)
        parser = trt.OnnxParser(network, self._logger)
        if not parser.parse(graph):
            errors = [parser.get_error(index).desc() for index in range(parser.num_errors)]
            raise RuntimeError("cannot parse the graph: " + "; ".join(errors))
        config = builder.create_builder_config()
        if hasattr(config, "set_memory_pool_limit"):
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)
        else:
            config.max_workspace_size = _WORKSPACE_BYTES
        # From TensorRT 11 these flags are gone, and the graph's own types decide.
        if major < 11 and request["precision"] != "fp32":
            config.set_flag(trt.BuilderFlag.FP16)
            if request["precision"] == "int8":
                config.set_flag(trt.BuilderFlag.INT8)
        timing_cache = config.create_timing_cache(timings)
        if timing_cache is None or not config.set_timing_cache(timing_cache, False):
            timing_cache = config.create_timing_cache(b"")
            config.set_timing_cache(timing_cache, False)
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise RuntimeError("the build failed")
        plan = bytes(plan)
        return {"plan_size": len(plan)}, plan + bytes(timing_cache.serialize())

    def load_plan(self, request: Dict[str, Any], plan: bytes) -> Message:
        """Deserialize `plan`, and reply with its `engine_index` and bindings."""
        if self._runtime is None:
            self._runtime = self._trt.Runtime(self._logger)
        engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise RuntimeError("cannot load the engine")
        loaded = LoadedEngine(self._trt, self._cuda, self._stream, engine)
        self._engines.append(loaded)
        return {
            "engine_index": len(self._engines) - 1,
            "bindings": [(b.name, b.shape, b.dtype.name, b.is_input) for b in loaded.bindings],
        }, b""

    def attach_slots(self, request: Dict[str, Any], payload: bytes) -> Message:
        """Map the request's shared memory, and reply with the optimizations that failed."""
        loaded = self._engines[request["engine_index"]]
        memory = mmap.mmap(self._descriptor, request["size"], offset=request["offset"])
        loaded.attach_slots(memory, request["slots"], request["optimize"])
        return {"failures": loaded.failures}, b""

    def run_slot(self, request: Dict[str, Any], payload: bytes) -> Message:
        """Run the request's `engine_index` on its `slot_index`."""
        self._engines[request["engine_index"]].run_slot(request["slot_index"])
        return {}, b""

    def time_network(self, request: Dict[str, Any], payload: bytes) -> Message:
        """Time `run_count` runs of the engine alone, on the inputs in device memory."""
        loaded = self._engines[request["engine_index"]]
        steps = [loaded.make_launcher([loaded.enqueue_network]), self._stream.synchronize]
        times_ms = []
        for _ in range(request["run_count"]):
            start_time_s = time.perf_counter()
            run_steps(steps)
            times_ms.append(1000 * (time.perf_counter() - start_time_s))
        return {"times_ms": times_ms}, b""


def exit_on_hangup() -> None:
    """Exit when the parent closes standard input, even during a build."""
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    poller.poll()
    # The driver frees a dead process's resources, whereas Python's own exit would abort in
    # pycuda while the context is pushed.
    os._exit(0)


def main() -> None:
    """Serve requests from standard input until it closes."""
    # NVIDIA's libraries print to standard output, which would corrupt the replies.
    out = _framing["open_reply_stream"]()
    threading.Thread(target=exit_on_hangup, daemon=True).start()
    errors: List[str] = []
    worker = None
    while True:
        received = _framing["read_message"](sys.stdin.buffer.read)
        if received is None:
            return
        request, payload = received
        errors.clear()
        try:
            worker = worker or Worker(int(sys.argv[1]), errors)
            answer = getattr(worker, request["op"])(request, payload)
        except Exception as error:
            answer = {"error": "; ".join([str(error) or repr(error), *errors[:2]])}, b""
        _framing["write_message"](out, *answer)


if __name__ == "__main__":
    try:
        main()
    finally:  # Reached only when a pipe to the parent is closed.
        os._exit(0)
