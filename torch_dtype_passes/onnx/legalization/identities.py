"""Exact rewrites, for ops that a target runs in no dtype wide enough."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ...formats.keys import MENDED_KEY, REASON_KEY
from ..graph.builder import Builder, apply_rewrite
from ..graph.nodes import (
    PICKS_VALUES,
    DataType,
    cast_before,
    is_lossless_in_onnx,
    is_op,
    operand,
    set_dtype,
)


def _clip(op: Builder, x: ir.Value, low: Any = None, high: Any = None) -> ir.Value:
    low, high = op.options.get("min", low), op.options.get("max", high)  # So before opset 11.
    x = op("Identity", x) if low is None else op("Max", x, low)
    return x if high is None else op("Min", x, high)


def _unchanged(op: Builder, x: ir.Value) -> ir.Value:
    return op("Identity", x)


def _atan(op: Builder, x: ir.Value) -> ir.Value:
    """Computes a float64 Atan as the float32 angle plus the rest.

    That rest is so small that it equals its tangent.
    """
    x = op("Min", op("Max", x, -1e300), 1e300)
    rough = op("Atan", cast_before(op.node, x, DataType.FLOAT, "target"))
    set_dtype(rough, DataType.FLOAT)
    angle = cast_before(op.node, rough, DataType.DOUBLE, "target")
    sin, cos = op("Sin", angle), op("Cos", angle)
    rest = op("Div", op("Sub", op("Mul", x, cos), sin), op("Add", cos, op("Mul", x, sin)))
    return op("Add", angle, rest)


def _cosh(op: Builder, x: ir.Value) -> ir.Value:
    root = op("Exp", op("Mul", op("Abs", x), 0.5))  # exp(x) itself would overflow too early.
    return op("Add", op("Mul", op("Mul", root, 0.5), root), op("Div", op("Div", 0.5, root), root))


def wrap_before_cast(cast: ir.Node) -> None:
    """Wraps the operand of a cast between integers into range, so that the cast need not."""
    source, to = operand(cast), cast.outputs[0].dtype
    if not (to and to.is_integer() and source.dtype and source.dtype.is_integer()):
        return
    is_ours = cast.metadata_props.get(REASON_KEY) == "target"
    is_in_range = is_ours and is_op(source.producer(), *PICKS_VALUES)
    if is_in_range or is_lossless_in_onnx(source.dtype, to) or MENDED_KEY in cast.metadata_props:
        return
    wide = DataType.INT32 if to.itemsize < 4 else DataType.INT64
    if source.dtype.itemsize < wide.itemsize:
        source = cast_before(cast, source, wide, "target")
    op, size = Builder(cast, source.dtype), 2**to.bitwidth
    wrapped = op("Mod", source, size)
    if to.is_signed():
        wrapped = op("Sub", op("Mod", op("Add", wrapped, size // 2), size), size // 2)
    cast.replace_input_with(0, wrapped)
    cast.metadata_props[MENDED_KEY] = "1"


def subtract_the_maximum(node: ir.Node) -> None:
    """Subtracts the maximum before a ReduceLogSumExp.

    A kernel that does not overflows from 89 on.
    """
    dtype = operand(node).dtype
    if dtype and dtype.is_floating_point() and MENDED_KEY not in node.metadata_props:
        node.metadata_props[MENDED_KEY] = "1"  # New nodes inherit it.
        apply_rewrite(node, _shifted_log_sum_exp)


def _shifted_log_sum_exp(op: Builder, x: ir.Value, *axes: ir.Value | None) -> ir.Value:
    keeping: dict[str, Any] = op.options | {"keepdims": 1}
    top = op("ReduceMax", x, *axes, **keeping)
    top = op("Max", op("Min", top, op.dtype.max), op.dtype.min)  # Or inf - inf would be NaN.
    rest = op("ReduceLogSumExp", op("Sub", x, top), *axes, **op.options)
    return op("Add", rest, op("ReduceMax", top, *axes, **op.options))


Rewrite = Callable[..., ir.Value]
_FOR_ALL: dict[str, Rewrite] = {
    "Relu": lambda op, x: op("Max", x, 0),
    "Clip": _clip,
    "Neg": lambda op, x: op("Sub", 0, x),
    "NonZero": lambda op, x: op("NonZero", op("Not", op("Equal", x, 0)), to_dtype=DataType.INT64),
}
_FOR_INTEGERS: dict[str, Rewrite] = {
    "BitwiseNot": lambda op, x: op("Sub", -1 if op.dtype.is_signed() else op.dtype.max, x),
    "Floor": _unchanged,
    "Ceil": _unchanged,
    "Round": _unchanged,
    "IsNaN": lambda op, x: op("Less", x, x),
    "IsInf": lambda op, x: op("Less", x, x),
}
# Identities that hold to the last digits of float64.
_FOR_DOUBLES: dict[str, Rewrite] = {
    "PRelu": lambda op, x, slope: op("Where", op("Less", x, 0), op("Mul", x, slope), x),
    "Tan": lambda op, x: op("Div", op("Sin", x), op("Cos", x)),
    "Atan": _atan,
    "Asin": lambda op, x: op(
        "Atan", op("Div", x, op("Sqrt", op("Mul", op("Sub", 1, x), op("Add", 1, x))))
    ),
    "Acos": lambda op, x: op(
        "Mul", op("Atan", op("Sqrt", op("Div", op("Sub", 1, x), op("Add", 1, x)))), 2
    ),
    "Cosh": _cosh,
    "Sinh": lambda op, x: op("Mul", op("Tanh", x), op("Cosh", x)),
}


def reduce_bools(op: Builder, x: ir.Value, *axes: ir.Value | None) -> ir.Value:
    """Reduces bools as integers.

    Over no element the maximum is the lowest int32, which a cast back would make true.
    """
    op.dtype = DataType.INT32
    numbers = cast_before(op.node, x, op.dtype, "target")
    reduced = op(op.node.op_type, numbers, *axes, **op.options)
    reduced.shape = op.node.outputs[0].shape
    return op("Greater", reduced, 0)


def rewrite_for(node: ir.Node) -> Rewrite | None:
    dtype = operand(node).dtype if node.inputs and not node.domain else None
    if dtype in (None, DataType.BOOL):
        return None
    specific = (
        _FOR_DOUBLES if dtype == DataType.DOUBLE else _FOR_INTEGERS if dtype.is_integer() else {}
    )
    return specific.get(node.op_type) or _FOR_ALL.get(node.op_type)
