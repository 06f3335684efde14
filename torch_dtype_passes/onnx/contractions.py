"""Matmuls and convolutions: what they sum over, and how much work that is."""

import math
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from ..reasons import ON_CPU_KEY
from ..rules.einsum import summed_by_einsum
from .graphs import HALVES, DataType, is_op, operand
from .metadata import example_sizes, size_at

PRODUCTS = ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose")
_RECURRENT = ("RNN", "GRU", "LSTM")


def summed_axes(node: ir.Node) -> list[tuple[ir.Value, int]]:
    """The operands and their axes whose lengths multiply to the number of terms in a sum.

    For a transposed convolution, its groups and strides share those terms out.
    """
    if is_op(node, "Einsum"):
        shapes = [list(value.shape or ()) for value in node.inputs if value is not None]
        places = summed_by_einsum(node.attributes.get_string("equation", ""), shapes)
        return [(operand(node, position), axis) for position, axis in places]
    if is_op(node, "Conv", "ConvTranspose"):
        weight = operand(node, 1)
        rank = len(weight.shape or operand(node).shape or ())
        return [(weight, axis) for axis in (int(is_op(node, "Conv")), *range(2, rank))]
    return [(operand(node), -2 if node.attributes.get_int("transA") else -1)]


def work_of(node: ir.Node, examples: Mapping[str, int]) -> int:
    """Its multiplications at the example sizes. A size that is unknown counts as 1."""

    def count(sizes: Iterable[int | ir.SymbolicDim]) -> int:
        return math.prod(size_at(size, examples) or 1 for size in sizes)

    first, *others = (list(value.shape or ()) for value in node.inputs if value is not None)
    if is_op(node, "ConvTranspose"):
        return count((*first, *others[0][1:]))
    if is_op(node, "Attention"):
        return 2 * count((*first, *others[0][-2:-1]))
    if is_op(node, *_RECURRENT):
        return count(first[:-1]) * (count(others[0]) + count(others[1]))
    lengths = (value.shape[axis] for value, axis in summed_axes(node) if value.shape)
    return count((*(node.outputs[0].shape or ()), *lengths))


def share_of_work_in_half(model: ir.Model) -> float | None:
    """None for a graph with no such work. What a GPU leaves to the CPU is not in half."""
    examples, in_half, total = example_sizes(model), 0, 0
    for node in model.graph.all_nodes():
        if is_op(node, *PRODUCTS, *_RECURRENT, "Attention"):
            dtype, work = operand(node).dtype, work_of(node, examples)
            total += work * (dtype in HALVES or dtype == DataType.FLOAT)
            in_half += work * (dtype in HALVES and ON_CPU_KEY not in node.metadata_props)
    return in_half / total if total else None
