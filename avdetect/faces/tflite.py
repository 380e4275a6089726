"""A TensorFlow Lite model as a batched torch module. Only the operators of the three face networks are supported."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
DTYPES = {schema.TensorType.FLOAT32: "<f4", schema.TensorType.FLOAT16: "<f2", schema.TensorType.INT32: "<i4"}
CONSTANT_OPERATORS = ("DEQUANTIZE", "DENSIFY")  # these only decompress a weight


def _pad_input(x: Tensor, kernel: tuple[int, ...], options: Any, value: float = 0) -> Tensor:
    """Pad the NHWC tensor `x` and return it as NCHW. An odd "same" padding has its extra pixel at the end."""
    axes = zip(x.shape[1:3], kernel, (options.strideH, options.strideW), strict=True)
    rows, columns = (max((math.ceil(size / stride) - 1) * stride + taps - size, 0) for size, taps, stride in axes)
    x = x.permute(0, 3, 1, 2)
    if options.padding == schema.Padding.VALID or rows == columns == 0:
        return x
    return F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2), value=value)


def _apply_conv(options: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    padded = _pad_input(x, weight.shape[1:3], options)
    groups = x.shape[3] // weight.shape[3]
    output = F.conv2d(padded, weight.permute(0, 3, 1, 2), bias, (options.strideH, options.strideW), groups=groups)
    return output.permute(0, 2, 3, 1)


def _apply_max_pool(options: Any, x: Tensor) -> Tensor:
    kernel = (options.filterHeight, options.filterWidth)
    stride = (options.strideH, options.strideW)
    return F.max_pool2d(_pad_input(x, kernel, options, -math.inf), kernel, stride).permute(0, 2, 3, 1)


def _apply_resize(options: Any, x: Tensor, size: list[int]) -> Tensor:
    output = F.interpolate(x.permute(0, 3, 1, 2), size, mode="bilinear", align_corners=options.alignCorners)
    return output.permute(0, 2, 3, 1)


def _apply_depth_to_space(options: Any, x: Tensor) -> Tensor:
    return rearrange(x, "n h w (i j c) -> n (h i) (w j) c", i=options.blockSize, j=options.blockSize)


def _apply_reshape(options: Any, x: Tensor, shape: list[int] | None = None) -> Tensor:
    return x.reshape(len(x), *(shape or options.newShape)[1:])


# Each operator takes its options and then its NHWC inputs.
OPERATORS: dict[str, Callable[..., Tensor]] = {
    "CONV_2D": _apply_conv,
    "DEPTHWISE_CONV_2D": lambda options, x, weight, bias: _apply_conv(options, x, weight.transpose(0, 3), bias),
    "MAX_POOL_2D": _apply_max_pool,
    "RESIZE_BILINEAR": _apply_resize,
    "DEPTH_TO_SPACE": _apply_depth_to_space,
    "RESHAPE": _apply_reshape,
    "PAD": lambda _, x, paddings: F.pad(x, [width for axis in reversed(paddings) for width in axis]),
    "ADD": lambda _, x, y: x + y,
    "RELU": lambda _, x: x.relu(),
    "PRELU": lambda _, x, slopes: F.prelu(x.permute(0, 3, 1, 2), slopes.flatten()).permute(0, 2, 3, 1),
    "CONCATENATION": lambda options, *tensors: torch.cat(tensors, options.axis),
}


def _decode_constant(tensor: Any, data: np.ndarray) -> np.ndarray:
    """Return the dense values of `tensor`. A sparse tensor is in CSR format along its last axis."""
    values = np.frombuffer(data.tobytes(), DTYPES[tensor.type])
    if tensor.sparsity is None:
        return values.reshape(tensor.shape)
    last_axis = tensor.sparsity.dimMetadata[-1]
    row_lengths = np.diff(last_axis.arraySegments.values)
    dense = np.zeros((len(row_lengths), tensor.shape[-1]), values.dtype)
    dense[np.arange(len(row_lengths)).repeat(row_lengths), last_axis.arrayIndices.values] = values
    return dense.reshape(tensor.shape)


class TfliteModule(nn.Module):
    """Maps float images [batch, height, width, 3] to the outputs of the model at `path`, each with a batch axis."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
        graph = model.subgraphs[0]
        constants = {}
        for index, tensor in enumerate(graph.tensors):
            data = model.buffers[tensor.buffer].data
            if data is not None and len(data):
                constants[index] = _decode_constant(tensor, data)
        self._input_index = int(graph.inputs[0])
        self._output_indices = graph.outputs.tolist()
        self._steps: list[tuple[Callable[..., Tensor], Any, list[int], int]] = []
        for operator in graph.operators:
            code = model.operatorCodes[operator.opcodeIndex]
            name = OPERATOR_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
            inputs = operator.inputs.tolist()
            output = int(operator.outputs[0])
            options = operator.builtinOptions
            if name in CONSTANT_OPERATORS:
                constants[output] = constants[inputs[0]]
                continue
            self._steps.append((OPERATORS[name], options, inputs, output))
            if getattr(options, "fusedActivationFunction", None) == schema.ActivationFunctionType.RELU:
                self._steps.append((OPERATORS["RELU"], None, [output], output))

        self._last_use = {index: step for step, (_, _, inputs, _) in enumerate(self._steps) for index in inputs}
        self._shapes = {index: values.tolist() for index, values in constants.items() if values.dtype.kind == "i"}
        for index in (constants.keys() - self._shapes.keys()) & self._last_use.keys():
            self.register_buffer(str(index), torch.tensor(constants[index], dtype=torch.float32))

    def forward(self, images: Tensor) -> list[Tensor]:
        values: dict[int, Any] = {int(name): weight for name, weight in self.named_buffers()}
        values |= self._shapes | {self._input_index: images}
        for step, (operator, options, inputs, output) in enumerate(self._steps):
            values[output] = operator(options, *(values[index] for index in inputs))
            for index in set(inputs) - {output, *self._output_indices}:
                if self._last_use[index] == step:  # a large batch's activations would exhaust the device's memory
                    del values[index]
        return [values[index] for index in self._output_indices]
