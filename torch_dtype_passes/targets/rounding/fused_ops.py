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
    keys = next(x for x in (*others[:1], values, wide[0]) if x is not None and x.name != "")
    terms = op.up(op.whole("Gather", op.whole("Shape", keys), -2))
    squares = op.wide("Mul", total, total)
    if values is not None:  # The more alike they are, the more terms make up the total.
        shared = _mean_square(op, op.reduce("ReduceMean", values, [-2]))
        share = op.wide("Div", shared, op.wide("Add", _mean_square(op, values), 1e-36))
        squares = op.wide("Div", squares, op.wide("Max", op.wide("Mul", share, terms), 1))
    return op.in_half(Sum(total, squares, terms), order)


def _mean_square(op: Steps, x: ir.Value) -> ir.Value:
    return op.wide("ReduceMean", op.wide("Mul", x, x), keepdims=0)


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
    for value, own in zip(copy.outputs, node.outputs, strict=True):
        value.type, value.name = ir.TensorType(DataType.FLOAT), "" if own.name == "" else None
    insert_before(node, copy)
    op.emitted.append(copy)
    return wide, copy.outputs
