"""Moves attention's zeroing of empty rows behind the merge of its heads.

    y = Reshape(Transpose(Where(is_empty, 0, heads)))
    y = Where(Squeeze(is_empty), 0, Reshape(Transpose(heads)))

Optimizers fuse attention together with that Transpose and Reshape, and stop at an op in between.
"""

import onnx_ir as ir

from ..graph.builder import Builder
from ..graph.nodes import (
    DataType,
    follow_with,
    integers_in,
    is_op,
    new_node,
    number_in,
    only_reader,
    operand,
)


class ZeroRowsLast(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for where in list(filter(_zeroes_rows_of_all_heads, model.graph.all_nodes())):
            transpose = only_reader(where.outputs[0])
            if not transpose or list(transpose.attributes.get_ints("perm", ())) != [0, 2, 1, 3]:
                continue
            reshape = only_reader(transpose.outputs[0])
            if reshape and is_op(reshape, "Reshape") and (merged := _merged_heads(where, reshape)):
                _move(where, merged)
                modified = True
        return ir.passes.PassResult(model, modified)


def _zeroes_rows_of_all_heads(node: ir.Node) -> bool:
    if not is_op(node, "Where") or not is_op(operand(node, 2).producer(), "MatMul"):
        return False
    rows, zero, heads = (operand(node, position).shape for position in range(3))
    if rows is None or heads is None or zero is None or len(zero) or len(heads) != 4:
        return False
    is_by_row = len(rows) in (2, 4) and rows[-1] == 1 and (len(rows) == 2 or rows[1] == 1)
    return is_by_row and number_in(operand(node, 1)) == 0 and node.outputs[0].shape == heads


def _merged_heads(where: ir.Node, reshape: ir.Node) -> ir.Value | None:
    """Returns the result as [batch, length, heads * depth], with a new Reshape if need be."""
    batch, heads, length, depth = sizes = operand(where, 2).shape or ir.Shape(())
    if sizes.has_unknown_dim() or not (isinstance(heads, int) and isinstance(depth, int)):
        return None
    if reshape.outputs[0].shape == (shape := ir.Shape([batch, length, heads * depth])):
        return reshape.outputs[0]
    if not heads * depth or _copies_sizes(reshape):
        return None
    op = Builder(reshape)
    merged = op("Reshape", operand(reshape), op.constant([0, 0, heads * depth], DataType.INT64))
    merged.shape = shape
    reshape.replace_input_with(0, merged)
    return merged


def _copies_sizes(reshape: ir.Node) -> bool:
    """Whether a 0 in its shape may stand for a size of its operand."""
    return not reshape.attributes.get_int("allowzero") and 0 in (
        integers_in(reshape.inputs[1]) or [0]
    )


def _move(where: ir.Node, merged: ir.Value) -> None:
    rows, zero, heads = (operand(where, position) for position in range(3))
    assert rows.shape is not None and merged.dtype is not None
    if len(sizes := list(rows.shape)) == 4:
        op = Builder(where)
        rows = op("Squeeze", rows, op.constant([1], DataType.INT64))
        rows.shape = ir.Shape([sizes[0], *sizes[2:]])
    where.outputs[0].replace_all_uses_with(heads)
    moved = new_node("Where", [rows, zero, merged], where, merged.dtype)
    moved.outputs[0].shape = merged.shape
    follow_with(merged, moved, "with_empty_rows")
