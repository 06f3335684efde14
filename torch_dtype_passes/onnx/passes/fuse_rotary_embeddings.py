"""Writes a rotary embedding that is spelled out as the one op, from opset 23.

    y = x * cos + Concat(-x[..., half:], x[..., :half]) * sin
    y = RotaryEmbedding(x, cos[..., :half], sin[..., :half])

The op takes one angle for each pair, so the two halves of ``cos`` must be known to be equal.
"""

import numpy as np
import onnx_ir as ir

from ..graph.builder import Builder, replace_pattern
from ..graph.nodes import DataType, constant_of, integers_in, is_op, number_in, operand, opset_of
from ..graph.patterns import PATTERN_DTYPES, Rotary, patterns_to_fuse, rotary_at


class FuseRotaryEmbeddings(ir.passes.InPlacePass):
    """The layers' copies of the same table are for common subexpression elimination to merge."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for rotary in patterns_to_fuse(model, rotary_at) if opset_of(model) >= 23 else ():
            if _fits_the_op(rotary):
                last = rotary.nodes[-1]
                op = Builder(last, rotary.x.dtype)
                tables = (_table(op, angles, rotary.x) for angles in (rotary.cos, rotary.sin))
                replace_pattern(last, op("RotaryEmbedding", rotary.x, *tables), "model")
                modified = True
        return ir.passes.PassResult(model, modified)


def _fits_the_op(rotary: Rotary) -> bool:
    x, joined = rotary.x.shape, rotary.nodes[3]
    dtypes = {rotary.x.dtype, *(node.outputs[0].dtype for node in rotary.nodes)}
    if not x or len(x) != 4 or x.has_unknown_dim() or len(dtypes) > 1:
        return False
    if not isinstance(depth := x[3], int) or depth % 2 or 0 in list(x) or dtypes - PATTERN_DTYPES:
        return False
    halves = [_cut(node, depth) for node in (rotary.low, rotary.high)]
    return (
        halves == [range(depth // 2), range(depth // 2, depth)]
        and joined.attributes.get_int("axis") in (-1, 3)
        and all(_is_a_table(angles, x) for angles in (rotary.cos, rotary.sin))
    )


def _cut(node: ir.Node, depth: int) -> range | None:
    """Returns the positions that a Slice takes from the last of four axes, if it cuts only that."""
    starts, ends, axes, steps = (*map(integers_in, node.inputs[1:]), [1], [1], [1])[:4]
    is_plain = len(node.inputs) > 3 and axes in ([-1], [3]) and steps == [1]
    return range(depth)[starts[0] : ends[0]] if is_plain and starts and ends else None


def _is_a_table(angles: ir.Value, x: ir.Shape) -> bool:
    """Whether all heads share it, and it has each of its numbers in both halves of a row."""
    shape = angles.shape
    is_shared = shape and len(shape) == 4 and shape[0] in (1, x[0]) and shape[1:] == (1, *x[2:])
    return bool(is_shared) and _has_equal_halves(angles)


def _has_equal_halves(value: ir.Value) -> bool:
    if (stored := constant_of(value)) is not None:
        first, second = np.split(stored.numpy(), 2, -1)
        return np.array_equal(first, second)
    if (node := value.producer()) is None or not value.shape or not node.inputs:
        return False
    if is_op(node, "Concat"):
        is_last = node.attributes.get_int("axis") in (-1, len(value.shape) - 1)
        return is_last and len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
    source = operand(node)
    keeps_rows = is_op(node, "Cast", "Cos", "Sin", "Expand", "Identity", "Reshape", "Unsqueeze")
    keeps_rows |= is_op(node, "Mul") and number_in(node.inputs[1]) is not None
    if is_op(node, "Gather") and source.shape:  # It looks positions up in a stored table.
        keeps_rows = node.attributes.get_int("axis", 0) == 0 and len(source.shape) > 1
    is_as_wide = source.shape and source.shape[-1] == value.shape[-1]
    return bool(keeps_rows and is_as_wide) and _has_equal_halves(source)


def _table(op: Builder, angles: ir.Value, x: ir.Value) -> ir.Value:
    """Returns the first half, as [batch, length, depth / 2]. The op broadcasts nothing."""
    assert x.shape is not None and angles.shape is not None
    sizes = Builder(op.node, DataType.INT64)
    half = op("Slice", angles, *map(sizes.constant, ([0], [x.shape[3] // 2], [3])))
    table = op("Squeeze", half, sizes.constant([1]))
    if angles.shape[0] == x.shape[0]:
        return table
    batch = sizes("Shape", _first_with(x.shape[0], x), end=1)
    return op("Expand", table, sizes("Concat", batch, [1, 1], axis=0))


def _first_with(batch: int | ir.SymbolicDim, x: ir.Value) -> ir.Value:
    """Prefers an input with that batch size, so that all layers can share one table."""
    inputs = x.graph.inputs if x.graph else ()
    return next((value for value in inputs if value.shape and value.shape[0] == batch), x)
