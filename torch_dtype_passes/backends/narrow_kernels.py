"""Kernels that keep their sum in half, written out so that the strict runner rounds like them."""

import functools

import onnx_ir as ir

from ..onnx.backend import Backend
from ..onnx.graphs import HALVES, DataType, cast_before, constant_of, is_op, operand, opset_of
from ..onnx.identities import Builder, apply_rewrite

STANDS_FOR = "stands_for"  # In a node's meta: the op of the user's graph that it is a part of.


def write_out_narrow_kernels(model: ir.Model, backend: Backend) -> None:
    for node in list(model.graph.all_nodes()):
        if is_op(node, *backend.narrow_kernels) and operand(node).dtype in HALVES:
            if is_op(node, "CumSum") and constant_of(operand(node, 1)) is None:
                continue  # A Scan must know its axis.
            mean = functools.partial(_mean, opset_of(model))
            for part in apply_rewrite(node, mean if is_op(node, "ReduceMean") else _running_sum):
                part.meta[STANDS_FOR] = node.op_type


def _mean(opset: int, op: Builder, x: ir.Value, axes: ir.Value | None = None) -> ir.Value:
    """Both the sum and the count are stored in half before one is divided by the other."""
    options = {name: attribute.value for name, attribute in op.node.attributes.items()}
    if "axes" in options and opset >= 13:  # ReduceSum took them as an input sooner.
        axes = op.constant(options.pop("axes"), DataType.INT64)
    total = op("ReduceSum", x, *filter(None, [axes]), **options)
    terms, sums = (op("Size", value, to_dtype=DataType.INT64) for value in (x, total))
    sums = op("Max", sums, op.constant(1, DataType.INT64), to_dtype=DataType.INT64)
    count = op("Div", terms, sums, to_dtype=DataType.INT64)
    return op("Div", total, cast_before(op.node, count, op.dtype, "target"))


def _running_sum(op: Builder, x: ir.Value, axis: ir.Value) -> ir.Value:
    """Each term is added to a half total, so a small one is lost."""
    options, dim = op.node.attributes, int(constant_of(axis).numpy().item())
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
