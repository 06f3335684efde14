"""Matmuls and convolutions: what they sum over, and how much work that is."""

import math
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from ...formats.keys import ON_CPU_KEY
from ...rules.einsum import summed_by_einsum
from .metadata import example_sizes, size_at
from .nodes import ONNX_HALVES, DataType, is_op, only_reader, operand, values_read

PRODUCTS = ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose")
_RECURRENT = ("RNN", "GRU", "LSTM")


Shapes = Mapping[ir.Value, Sequence[int]]  # Those that a run showed.


def _shape(value: ir.Value, seen: Shapes | None) -> list[int | ir.SymbolicDim]:
    return list((seen or {}).get(value, value.shape) or ())


def summed_axes(node: ir.Node, seen: Shapes | None = None) -> list[tuple[ir.Value, int]]:
    """Returns the operands and their axes whose lengths multiply to the number of terms in a sum.

    For a transposed convolution, its groups and strides share those terms out.
    """
    if is_op(node, "Einsum"):
        shapes = [_shape(value, seen) for value in node.inputs if value is not None]
        places = summed_by_einsum(node.attributes.get_string("equation", ""), shapes)
        return [(operand(node, position), axis) for position, axis in places]
    if node.op_type.endswith(("Conv", "ConvTranspose", "ConvInteger")):
        weight = operand(node, 3 if is_op(node, "QLinearConv") else 1)
        rank = len(_shape(weight, seen) or _shape(operand(node), seen))
        return [(weight, axis) for axis in (int(not is_op(node, "ConvTranspose")), *range(2, rank))]
    return [(operand(node), -2 if node.attributes.get_int("transA") else -1)]


def work_of(node: ir.Node, examples: Mapping[str, int], seen: Shapes | None = None) -> int:
    """Returns its multiplications at the example sizes. A size that is unknown counts as 1."""

    def count(sizes: Iterable[int | ir.SymbolicDim]) -> int:
        return math.prod(size_at(size, examples) or 1 for size in sizes)

    first, *others = (_shape(value, seen) for value in node.inputs if value is not None)
    if is_op(node, "ConvTranspose"):
        return count((*first, *others[0][1:]))
    if is_op(node, "Attention"):
        return 2 * count((*first, *others[0][-2:-1]))
    if is_op(node, *_RECURRENT):
        return count(first[:-1]) * (count(others[0]) + count(others[1]))
    lengths = (shape[axis] for v, axis in summed_axes(node, seen) if (shape := _shape(v, seen)))
    return count((*_shape(node.outputs[0], seen), *lengths))


def share_of_work_in_half(model: ir.Model) -> float | None:
    """Returns the share of multiplications in half, or None if there are none.

    What a GPU leaves to the CPU does not count as half.
    """
    examples, in_half, total = example_sizes(model), 0, 0
    for node in model.graph.all_nodes():
        if is_op(node, *PRODUCTS, *_RECURRENT, "Attention"):
            dtype, work = operand(node).dtype, work_of(node, examples)
            total += work * (dtype in ONNX_HALVES or dtype == DataType.FLOAT)
            in_half += work * (dtype in ONNX_HALVES and ON_CPU_KEY not in node.metadata_props)
    return in_half / total if total else None


def bias_after(matmul: ir.Node) -> ir.Value | None:
    """Returns the vector that the one reader of a MatMul adds to its rows."""
    product = matmul.outputs[0]
    if not is_op(matmul, "MatMul") or not (add := only_reader(product)) or not is_op(add, "Add"):
        return None
    others = (value for value in values_read(add) if value is not product)
    return next((value for value in others if value.shape and len(value.shape) == 1), None)
