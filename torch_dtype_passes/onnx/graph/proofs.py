"""What the graph alone shows about its values, whatever the inputs."""

import math

import numpy as np
import onnx_ir as ir

from .nodes import MOVES_VALUES, READS_SHAPE, DataType, constant_of, is_op, operand, values_read

_WITHIN_ONE = ("Cos", "Erf", "HardSigmoid", "Sigmoid", "Sign", "Sin", "Softmax", "Softsign", "Tanh")
# The size of these results is a value, so they are as large as any tensor.
_MAKES_TENSORS = ("ConstantOfShape", "Expand", "Range", "Tile")


def shape_arithmetic(model: ir.Model) -> set[ir.Node]:
    """Returns the nodes that compute from sizes and small constants alone."""
    nodes: set[ir.Node] = set()

    def is_size(value: ir.Value | None) -> bool:
        tensor = None if value is None or value.producer() in nodes else constant_of(value)
        return (
            value is None or value.producer() in nodes or (tensor is not None and tensor.size <= 16)
        )

    for node in model.graph.all_nodes():
        is_random = node.op_type.startswith("Random")
        if is_op(node, *READS_SHAPE) or (
            node.inputs
            and all(map(is_size, node.inputs))
            and not is_random
            and not is_op(node, *_MAKES_TENSORS)
        ):
            nodes.add(node)
    return nodes


def depends_on_inputs(value: ir.Value) -> bool:
    """Whether the value depends on the inputs' numbers, and not only on their shapes."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        if (node := value.producer()) is None:
            if not value.is_initializer():
                return True
        elif not is_op(node, *READS_SHAPE):
            pending += (read := set(values_read(node)) - seen)
            seen |= read
    return False


def computed_by(value: ir.Value) -> ir.Node | None:
    """Returns the node that made these numbers, before they were reshaped or sliced."""
    source = value.producer()
    while source is not None and is_op(source, *MOVES_VALUES - {"Concat"}):
        source = operand(source).producer()
    return source


def sums_safely_in_half(node: ir.Node) -> bool:
    """Whether a sum or a mean is right even if its total and its count are kept in half."""
    count, dtype = _term_count(node), operand(node).dtype
    assert dtype is not None
    if count is None or count > 2 / float(dtype.eps):  # The first whole number that half may round.
        return False
    source = computed_by(operand(node))
    counts_bools = source and is_op(source, "Cast") and operand(source).dtype == DataType.BOOL
    # A mean rounds its sum once, and so needs only range. A scan rounds at every step.
    is_bounded = is_op(node, "ReduceMean") and is_op(source, *_WITHIN_ONE)
    return count <= 1 or bool(counts_bools) or is_bounded


def reduced_axes(node: ir.Node) -> list[int] | None:
    """Returns the reduced axes, counted from the front, or None if the graph does not show them."""
    shape, given = operand(node).shape, (*node.inputs, None)[1]
    tensor = None if given is None else constant_of(given)
    if shape is None or (given is not None and tensor is None):
        return None
    axes = node.attributes.get_ints("axes", ()) if tensor is None else np.ravel(tensor.numpy())
    return [int(axis) % len(shape) for axis in axes if len(shape)] or list(range(len(shape)))


def _term_count(node: ir.Node) -> int | None:
    shape, axes = operand(node).shape, reduced_axes(node)
    if shape is None or axes is None:
        return None
    known = [size for axis in axes if isinstance(size := shape[axis], int)]
    return math.prod(known) if len(known) == len(axes) else None
