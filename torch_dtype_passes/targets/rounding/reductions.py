"""Half reductions that round inside, and that more than one backend has."""

import math

import onnx_ir as ir

from ...onnx.graph.nodes import DataType, constant_of
from .half_accumulator import Order, Sum
from .steps import Steps


def running_sum(op: Steps, x: ir.Value, axis: ir.Value) -> ir.Value:
    """Models a CumSum that adds each term to a half total, so that a small one is lost."""
    if (given := constant_of(axis)) is None:  # A Scan must know its axis.
        return op("CumSum", x, axis, **op.options)
    options, dim = op.node.attributes, int(given.numpy().item())
    total, term = (ir.Value(type=ir.TensorType(op.dtype)) for _ in range(2))
    add = ir.node("Add", [total, term])
    emit = ir.node("Identity", [total if options.get_int("exclusive") else add.outputs[0]])
    results = add.outputs[0], emit.outputs[0]
    for value in results:
        value.type = ir.TensorType(op.dtype)
    body = ir.Graph([total, term], results, nodes=[add, emit], name="running_sum")

    first = op("Gather", x, op.constant(0, DataType.INT64), axis=dim)
    zeros = op("Expand", 0, op("Shape", first, to_dtype=DataType.INT64))
    direction = [options.get_int("reverse", 0)]
    op(
        "Scan",
        zeros,
        x,
        body=body,
        num_scan_inputs=1,
        scan_input_axes=[dim],
        scan_output_axes=[dim],
        scan_input_directions=direction,
        scan_output_directions=direction,
    )
    op.emitted[-1].resize_outputs(2)
    return op.emitted[-1].outputs[1]


def divided_by_count(op: Steps, x: ir.Value, total: ir.Value) -> ir.Value:
    """Models a mean that stores both the sum and the count in half before it divides."""
    return op("Div", total, op.show(op.down(op.terms_in_each(x, total))))


def average_pool(op: Steps, x: ir.Value) -> ir.Value:
    """Models a pool that keeps each window's sum, and its count, in half."""
    wide = op.up(x)
    means = [op.wide(op.node.op_type, v, **op.options) for v in (wide, op.wide("Mul", wide, wide))]
    window = math.prod(op.options.get("kernel_shape", [0]))
    count = op.constant(window, DataType.FLOAT) if window else op.terms_in_each(x, means[0])
    total, squares = (op.wide("Mul", mean, count) for mean in means)
    return op("Div", op.in_half(Sum(total, squares, count), Order()), op.show(op.down(count)))
