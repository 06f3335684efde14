"""Fused kernels that keep a sum in half: attention, and a product with quantized weights.

Their inner terms are no value of the graph, so the size of those is estimated from the result.
"""

from collections.abc import Sequence

import onnx_ir as ir

from ...onnx.graph.nodes import DataType, insert_before, new_node
from .half_accumulator import Order, Sum
from .steps import Steps

ATTENTIONS = ("Attention", "GroupQueryAttention", "MultiHeadAttention")


def attention_in_steps(order: Order, op: Steps, *operands: ir.Value | None) -> ir.Value:
    """Models the sum over the keys. It leaves out the shorter ones that make the scores."""
    wide, (total, *others) = _in_float32(op, operands)
    has_projections = op.node.domain and op.node.op_type == "Attention"
    values = None if has_projections or len(wide) < 3 else wide[2]
    # The axis before the last is the keys' in each layout, and a new cache has them all.
    keys = next(x for x in (*others[:1], values, wide[0]) if x is not None)
    terms, alike = op.up(op.whole("Gather", op.whole("Shape", keys), -2)), op.wide("Identity", 0)
    if values is not None:
        mean = op.reduce("ReduceMean", values, [-2])
        sizes = (op.wide("ReduceMean", op.wide("Mul", x, x), keepdims=0) for x in (mean, values))
        alike = op.wide(
            "Div", op.wide("Mul", next(sizes), terms), op.wide("Add", next(sizes), 1e-36)
        )
    squares = op.wide("Div", op.wide("Mul", total, total), op.wide("Max", alike, 1))
    return op.in_half(Sum(total, squares, terms), order)


def quantized_product_in_steps(order: Order, op: Steps, *operands: ir.Value | None) -> ir.Value:
    """Takes the weights to have no sign in common, so a row's results show its terms' size."""
    _, (total,) = _in_float32(op, operands)
    squares, terms = op.reduce("ReduceMean", op.wide("Mul", total, total), [-1]), op.options["K"]
    return op.in_half(Sum(total, squares, op.constant(terms, DataType.FLOAT), 0), order)


def _in_float32(
    op: Steps, operands: Sequence[ir.Value | None]
) -> tuple[list[ir.Value | None], Sequence[ir.Value]]:
    """Emits the node itself in float32, and returns its operands and its results."""
    node, wide = op.node, [op.up(x) if x and x.dtype == op.dtype else x for x in operands]
    copy = new_node(node.op_type, wide, node, DataType.FLOAT)
    copy.domain = node.domain
    copy.attributes.update(node.attributes)
    copy.resize_outputs(len(node.outputs))
    for value in copy.outputs:
        value.type = ir.TensorType(DataType.FLOAT)
    insert_before(node, copy)
    op.emitted.append(copy)
    return wide, copy.outputs
