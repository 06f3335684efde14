"""Random numbers for onnxruntime from opset 22, where only Dropout has a kernel."""

import math

import onnx_ir as ir

from ...onnx.graph.builder import Builder
from ...onnx.graph.nodes import DataType, cast_before


def _uniforms(op: Builder, like: ir.Value, count: int) -> list[ir.Value]:
    """Emits uniform numbers, one random bit for each element of a Dropout mask.

    The masks of two nodes can be correlated.
    """
    op.dtype = DataType.DOUBLE if op.node.outputs[0].dtype == DataType.DOUBLE else DataType.FLOAT
    digits, integer = 53 if op.dtype == DataType.DOUBLE else 24, DataType.INT64
    sizes = op("Shape", like, to_dtype=integer), op.constant([count, digits], integer)
    shape = op("Concat", *sizes, to_dtype=integer, axis=0)
    # Dropout doubles what it keeps, which makes these the values of the bits.
    halves = op("Expand", [2.0 ** -(bit + 2) for bit in range(digits)], shape)
    kept = op("Dropout", halves, 0.5, op.constant(True, DataType.BOOL))
    op.emitted[-1].resize_outputs(2)
    mask = op.emitted[-1].outputs[1]
    mask.name, mask.type = f"{kept.name}_mask", ir.TensorType(DataType.BOOL)
    bits = op("Where", mask, kept, 0)  # The optimizer removes a Dropout whose mask is not read.
    numbers = op("ReduceSum", bits, op.constant([-1], integer), keepdims=0)
    return [op("Gather", numbers, op.constant(i, integer), axis=-1) for i in range(count)]


def _scaled_noise(op: Builder, noise: ir.Value, scale: float, shift: float) -> ir.Value:
    noise = op("Add", op("Mul", noise, scale), shift)
    dtype = op.node.outputs[0].dtype
    return noise if dtype in (None, op.dtype) else cast_before(op.node, noise, dtype, "target")


def random_uniform(op: Builder, like: ir.Value) -> ir.Value:
    low, high = op.node.attributes.get_float("low", 0.0), op.node.attributes.get_float("high", 1.0)
    return _scaled_noise(op, _uniforms(op, like, 1)[0], high - low, low)


def random_normal(op: Builder, like: ir.Value) -> ir.Value:
    """Emits normal numbers by the Box-Muller transform."""
    first, second = _uniforms(op, like, 2)
    radius = op("Sqrt", op("Mul", op("Log", op("Sub", 1, first)), -2))
    noise = op("Mul", radius, op("Sin", op("Mul", second, math.tau)))
    attributes = op.node.attributes
    return _scaled_noise(
        op, noise, attributes.get_float("scale", 1.0), attributes.get_float("mean", 0.0)
    )
