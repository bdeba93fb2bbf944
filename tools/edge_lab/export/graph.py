"""Write a trunk as an ONNX graph in the form that one runtime needs."""

import itertools
import operator
from typing import Any, cast

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import fx, nn

from edge_agent.common.arrays import INPUT_NAME, OUTPUT_NAME, PIXEL_SCALE, PIXEL_ZERO, Floats
from edge_agent.engines.engine import Target
from edge_lab.export.tracing import Ranges, trace_trunk
from edge_lab.networks.layers import ConvUnit, Network

OPSET = 13  # The newest that TensorRT 8.2 parses.
_IR_VERSION = 7


def round_weights(weight: Floats) -> tuple[Floats, Floats]:
    """Return a convolution's weights as whole numbers in [-127, 127], and each filter's step."""
    scale = np.maximum(np.abs(weight).max(axis=(1, 2, 3)) / 127, 1e-7).astype(np.float32)
    return np.round(weight / scale[:, None, None, None]), scale


def compute_uint8_grid(low: float, high: float) -> tuple[float, int]:
    """Return the step and zero point of the uint8 grid that spans a range and zero."""
    scale = max(max(high, 0) - min(low, 0), 1e-6) / 255
    return scale, round(-min(low, 0) / scale)


class FloatWriter:
    """Emits plain operators. The INT8 writers add quantization through its hooks."""

    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._numbers = itertools.count()

    def add_constant(self, value: Any, dtype: type = np.float32) -> str:
        """Add `value` as an initializer, and return its name."""
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add a node on the tensors named `inputs`, and return its output's name."""
        name = f"{op_type}_{next(self._numbers)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def add_input(self, first: nn.Module) -> str:
        """Convert the uint8 (1, H, W, 3) frame for the layer `first`, and return the name."""
        pixels = self.add_node("Cast", INPUT_NAME, to=TensorProto.FLOAT)
        centred = self.add_node(
            "Sub", self.to_channels_first(pixels), self.add_constant(PIXEL_ZERO)
        )
        return self.add_node("Mul", centred, self.add_constant(PIXEL_SCALE))

    def to_channels_first(self, x: str) -> str:
        return self.add_node("Transpose", x, perm=[0, 3, 1, 2])

    def add_parameters(self, weight: Floats, bias: Floats, x: str) -> tuple[str, str]:
        """Add the `weight` and `bias` of a convolution on `x`, and return their names."""
        return self.add_constant(weight), self.add_constant(bias)

    def quantize_output(self, x: str, node: fx.Node) -> str:
        """Return the tensor that later nodes read in place of a node's raw output."""
        return x

    def quantize_input(self, x: str) -> str:
        """Return the tensor that one node reads in place of an earlier node's result."""
        return x

    def add_output(self, x: str) -> str:
        """Return the name of `x` as (1, rows, columns, channels)."""
        return self.add_node("Transpose", x, perm=[0, 2, 3, 1])

    def add_conv(self, x: str, weight: Floats, bias: Floats, **attributes: Any) -> str:
        # The parser of TensorRT 8 cannot infer `kernel_shape` from dequantized weights.
        parameters = self.add_parameters(weight, bias, x)
        return self.add_node("Conv", x, *parameters, kernel_shape=weight.shape[2:], **attributes)

    def add_upsample(self, x: str, factor: int) -> str:
        rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        scales = self.add_constant([1, 1, factor, factor])
        return self.add_node("Resize", x, "", scales, mode="nearest", **rule)

    def build_model(self, network: Network) -> onnx.ModelProto:
        """Return the model whose output is the last node's."""
        self.nodes[-1].output[0] = OUTPUT_NAME
        frame = helper.make_tensor_value_info(
            INPUT_NAME, TensorProto.UINT8, [1, "height", "width", 3]
        )
        shape: list[int | str] = [1, "rows", "columns", network.head.in_channels]
        features = helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, shape)
        graph = helper.make_graph(self.nodes, network.name, [frame], [features], self.constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def add_module(self, module: nn.Module, x: str) -> str:
        """Add the nodes that apply `module` to `x`, and return the result's name."""
        if isinstance(module, ConvUnit):
            weight, bias = (tensor.detach().numpy() for tensor in module.fold_batch_norm())
            conv = module.conv
            x = self.add_conv(
                x, weight, bias, strides=conv.stride, pads=conv.padding * 2, group=conv.groups
            )
            return self.add_node("Relu", x) if module.relu else x
        if isinstance(module, nn.Upsample):
            return self.add_upsample(x, round(cast(float, module.scale_factor)))
        if isinstance(module, nn.MaxPool2d):
            size, stride = [module.kernel_size] * 2, [module.stride] * 2
            return self.add_node("MaxPool", x, kernel_shape=size, strides=stride)
        if isinstance(module, nn.ConvTranspose2d) and module.bias is not None:
            tensors = (self.add_constant(t.detach().numpy()) for t in (module.weight, module.bias))
            pads = module.padding * 2
            return self.add_node("ConvTranspose", x, *tensors, strides=module.stride, pads=pads)
        if isinstance(module, nn.ReLU):
            return self.add_node("Relu", x)
        raise NotImplementedError(f"the exporter has no rule for {module}")


class _CpuWriter(FloatWriter):
    """uint8 on every edge, so that ONNX Runtime fuses each operator into an integer kernel."""

    def __init__(self, ranges: Ranges) -> None:
        super().__init__(ranges)
        self.sources: dict[str, tuple[str, float, int]] = {}
        self.patch = 1

    def add_dequantize(self, x: str, scale: float, zero: int) -> str:
        name = self.add_node(
            "DequantizeLinear", x, self.add_constant(scale), self.add_constant(zero, np.uint8)
        )
        self.sources[name] = (x, scale, zero)
        return name

    def add_input(self, first: nn.Module) -> str:
        x = INPUT_NAME
        if isinstance(first, ConvUnit) and first.conv.kernel_size == first.conv.stride:
            # The fast kernels want a multiple of four channels. A patch's row of pixels is
            # already that in memory, so it becomes one wide pixel without a copy.
            self.patch = first.conv.stride[1]
            x = self.add_node("Reshape", x, self.add_constant([0, 0, -1, 3 * self.patch], np.int64))
        return self.add_dequantize(self.to_channels_first(x), PIXEL_SCALE, PIXEL_ZERO)

    def add_conv(self, x: str, weight: Floats, bias: Floats, **attributes: Any) -> str:
        if self.patch > 1:
            weight = weight.transpose(0, 3, 1, 2).reshape(len(weight), -1, self.patch, 1)
            attributes["strides"] = (self.patch, 1)
            self.patch = 1
        return super().add_conv(x, weight, bias, **attributes)

    def add_parameters(self, weight: Floats, bias: Floats, x: str) -> tuple[str, str]:
        quantized, scale = round_weights(weight)
        bias_scale = scale * np.float32(self.sources[x][1])
        quantized_bias = np.clip(np.round(bias / bias_scale), -(2**30), 2**30)
        return self._add_quantized_constant(
            quantized, scale, np.int8
        ), self._add_quantized_constant(quantized_bias, bias_scale, np.int32)

    def _add_quantized_constant(self, quantized: Any, scale: Floats, dtype: type) -> str:
        values, zero = (
            self.add_constant(quantized, dtype),
            self.add_constant(np.zeros_like(scale), dtype),
        )
        return self.add_node("DequantizeLinear", values, self.add_constant(scale), zero, axis=0)

    def quantize_output(self, x: str, node: fx.Node) -> str:
        if node.name not in self.ranges:
            return x
        scale, zero = compute_uint8_grid(*self.ranges[node.name])
        quantized = self.add_node(
            "QuantizeLinear", x, self.add_constant(scale), self.add_constant(zero, np.uint8)
        )
        return self.add_dequantize(quantized, scale, zero)

    def add_output(self, x: str) -> str:
        if x not in self.sources:
            return super().add_output(x)
        # Transposing the bytes cancels against the kernels' own channels-last layout.
        quantized, scale, zero = self.sources[x]
        # Nothing reads `x` then, but the runtime would still compute it.
        self.nodes = [node for node in self.nodes if node.output[0] != x]
        return self.add_dequantize(super().add_output(quantized), scale, zero)


class _TensorRtWriter(FloatWriter):
    """Symmetric int8 at the inputs of convolutions, float weights behind Q and DQ, float bias."""

    def __init__(self, ranges: Ranges) -> None:
        super().__init__(ranges)
        self.scales: dict[str, float] = {}

    def quantize_input(self, x: str) -> str:
        # Each reader gets a pair of its own, since TensorRT fuses a pair into one reader.
        return self.add_qdq_pair(x, self.scales[x]) if x in self.scales else x

    def add_qdq_pair(self, x: str, scale: Any, **attributes: Any) -> str:
        grid = self.add_constant(scale), self.add_constant(np.zeros_like(scale), np.int8)
        quantized = self.add_node("QuantizeLinear", x, *grid, **attributes)
        return self.add_node("DequantizeLinear", quantized, *grid, **attributes)

    def add_input(self, first: nn.Module) -> str:
        x = super().add_input(first)
        self.scales[x] = PIXEL_SCALE
        return x

    def add_parameters(self, weight: Floats, bias: Floats, x: str) -> tuple[str, str]:
        quantized, scale = round_weights(weight)
        rounded = self.add_constant(quantized * scale[:, None, None, None])
        return self.add_qdq_pair(rounded, scale, axis=0), self.add_constant(bias)

    def quantize_output(self, x: str, node: fx.Node) -> str:
        # A convolution that feeds only an Add or the output stays unquantized, so the two fuse.
        ends = all(user.op == "output" or user.target is operator.add for user in node.users)
        if node.name in self.ranges and (not ends or x.startswith("Resize")):
            low, high = self.ranges[node.name]
            self.scales[x] = max(-low, high, 1e-6) / 127
        return x


_WRITERS = {"float": FloatWriter, "cpu-int8": _CpuWriter, "tensorrt-int8": _TensorRtWriter}


def build_graph(network: Network, target: Target, ranges: Ranges) -> onnx.ModelProto:
    """Return the trunk's graph for frames of any size that divides by `network.multiple`."""
    traced = trace_trunk(network.trunk)
    writer = _WRITERS[target](ranges)
    tensors: dict[fx.Node, str] = {}
    for node in traced.graph.nodes:
        inputs = [writer.quantize_input(tensors[source]) for source in node.all_input_nodes]
        if node.op == "placeholder":
            tensors[node] = writer.add_input(traced.get_submodule(str(node.next.target)))
        elif node.op == "output":
            writer.add_output(*inputs)
        elif node.target is operator.add:
            tensors[node] = writer.quantize_output(writer.add_node("Add", *inputs), node)
        else:
            module = traced.get_submodule(str(node.target))
            tensors[node] = writer.quantize_output(writer.add_module(module, *inputs), node)
    return writer.build_model(network)
