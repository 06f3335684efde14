"""Workarounds for the nodes that onnxruntime's WebGPU provider gets wrong or fails on."""

import itertools
import math
from typing import Any

import onnx_ir as ir

from ...onnx.graph.builder import Builder
from ...onnx.graph.nodes import (
    DataType,
    cast_before,
    cast_result,
    constant_of,
    drop_unused_outputs,
    is_used,
    operand,
    values_read,
)

# WebGPU promises a shader 8 buffers, and one of them is the input. A device may have more.
_MOST_RESULTS = 7


def broadcasts_bools(node: ir.Node) -> bool:
    first, *others = (value.shape for value in values_read(node))
    may_differ = first is None or first.has_unknown_dim() or any(s != first for s in others)
    return may_differ and node.outputs[0].dtype == DataType.BOOL


def broadcast_in_int32(node: ir.Node) -> None:
    """Broadcasts bools in int32.

    A Where of bools fails if it broadcasts, and two such Ands can get the same compiled shader.
    """
    if broadcasts_bools(node):
        for position in range(int(node.op_type == "Where"), len(node.inputs)):
            number = cast_before(node, operand(node, position), DataType.INT32, "target")
            node.replace_input_with(position, number)
        node.op_type = "Mul" if node.op_type == "And" else node.op_type
        cast_result(node.outputs[0], DataType.INT32, "target")


def expand_a_byte_in_int32(expand: ir.Node) -> None:
    """Expands a uint8 scalar in int32, since the shader fails on one."""
    if (x := operand(expand)).dtype == DataType.UINT8 and not x.shape:
        expand.replace_input_with(0, cast_before(expand, x, DataType.INT32, "target"))
        cast_result(expand.outputs[0], DataType.INT32, "target")


def _constant_operand(node: ir.Node, index: int) -> list[int] | None:
    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = None if value is None else constant_of(value)
    return None if tensor is None else tensor.numpy().tolist()


def reverses_from_within(node: ir.Node) -> bool:
    """Whether a Slice goes backwards from within.

    The shader is right only if it starts at the last element.
    """
    steps = _constant_operand(node, 4) or []
    starts = _constant_operand(node, 1) or [0] * len(steps)
    return any(step < 0 and start != -1 for start, step in zip(starts, steps, strict=False))


def flip_before_slicing(node: ir.Node) -> None:
    """Flips the tensor first. There the index ``i`` is ``-1 - i``, and the Slice goes forwards."""
    if not reverses_from_within(node):
        return
    op, steps = Builder(node, operand(node, 1).dtype), _constant_operand(node, 4) or []
    x, signs = operand(node), [-1 if step < 0 else 1 for step in steps]
    firsts = [min(sign, 0) for sign in signs]
    beyond = [sign * op.dtype.max for sign in signs]
    flipped = op("Slice", x, firsts, beyond, node.inputs[3], signs, to_dtype=x.dtype)
    flipped.shape = x.shape
    node.replace_input_with(0, flipped)
    for index in (1, 2):
        node.replace_input_with(index, op("Add", op("Mul", operand(node, index), signs), firsts))
    node.replace_input_with(4, op.constant(list(map(abs, steps))))
    # Going backwards, a start before the first element still takes that one.
    sizes = op("Shape", x, to_dtype=DataType.INT64)
    sizes = sizes if sizes.dtype == op.dtype else cast_before(node, sizes, op.dtype, "target")
    latest = op("Add", op("Gather", sizes, node.inputs[3] or list(range(len(steps)))), firsts)
    node.replace_input_with(1, op("Min", operand(node, 1), latest))


def split_in_stages(split: ir.Node) -> None:
    """Splits into a few groups of results, and then splits each group."""
    if len(split.outputs) <= _MOST_RESULTS:
        return
    op, count = Builder(split, DataType.INT64), len(split.outputs)
    axis, sizes = split.attributes.get_int("axis", 0), _sizes_of_parts(op)
    in_each = math.ceil(count / _MOST_RESULTS)
    bounds = list(itertools.pairwise([*range(0, count, in_each), count]))
    parts, totals = _grouped(op, sizes, bounds)

    def new_split(x: ir.Value, lengths: Any, results: int) -> ir.Node:
        node = ir.node("Split", [x], {"axis": axis}, num_outputs=results, version=split.version)
        if isinstance(lengths, list) and op.opset < 13:
            node.attributes.add(ir.AttrInt64s("split", lengths))
        else:
            op.require("a Split of computed sizes", since=13)
            node.resize_inputs(2)
            node.replace_input_with(
                1, op.constant(lengths) if isinstance(lengths, list) else lengths
            )
        node.metadata_props.update(split.metadata_props)
        for value in node.outputs:
            value.type = x.type
        split.prepend(node)
        return node

    groups = new_split(operand(split), totals, len(bounds)).outputs
    counts = (end - start for start, end in bounds)
    stages = list(map(new_split, groups, parts, counts))
    results = [value for stage in stages for value in stage.outputs]
    assert split.graph is not None
    ir.convenience.replace_nodes_and_values(split.graph, split, [split], [], split.outputs, results)
    for stage in stages:
        split_in_stages(stage)


def _sizes_of_parts(op: Builder) -> ir.Value | list[int]:
    split, count = op.node, len(op.node.outputs)
    if given := split.attributes.get_ints("split"):
        return list(given)
    if len(split.inputs) > 1 and (sizes := split.inputs[1]) is not None:
        return sizes if (known := constant_of(sizes)) is None else known.numpy().tolist()
    x, axis = operand(split), split.attributes.get_int("axis", 0)
    if x.shape is not None and isinstance(size := x.shape[axis], int):
        usual = [math.ceil(size / count)] * (count - 1)
        return [*usual, size - sum(usual)]
    length = op("Gather", op("Shape", x), [axis])
    each = op("Div", op("Add", length, count - 1), count)
    last = op("Sub", length, op("Mul", each, count - 1))
    return op("Concat", op("Expand", each, [count - 1]), last, axis=0)


def _grouped(
    op: Builder, sizes: ir.Value | list[int], bounds: list[tuple[int, int]]
) -> tuple[list[Any], Any]:
    """Returns the sizes in each group, and the size of each group."""
    if isinstance(sizes, list):
        groups = [sizes[start:end] for start, end in bounds]
        return groups, list(map(sum, groups))
    parts = [op("Gather", sizes, list(range(*bound))) for bound in bounds]
    return parts, op("Concat", *(op("ReduceSum", part) for part in parts), axis=0)


def on_the_cpu_if_it_has_more_results(node: ir.Node) -> None:
    """Moves a node with several results to the CPU, since its shader gives only the first.

    The provider does so for float64.
    """
    if node.op_type == "MaxPool":
        drop_unused_outputs(node)
    if len(node.outputs) == 1 or operand(node).dtype == DataType.DOUBLE:
        return
    for position, value in enumerate(node.inputs):
        if value is not None:
            node.replace_input_with(position, cast_before(node, value, DataType.DOUBLE, "target"))
    for value in (value for value in node.outputs if value.dtype != DataType.INT64):
        if is_used(value):
            cast_result(value, DataType.DOUBLE, "target")
        value.type = ir.TensorType(DataType.DOUBLE)


def has_negative_pads(pad: ir.Node) -> bool:
    return any(amount < 0 for amount in _constant_operand(pad, 1) or ())
