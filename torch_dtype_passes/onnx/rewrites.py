"""Exact rewrites, for ops that a target runs in no dtype wide enough."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from .graphs import DataType, insert_before, new_constant, new_node, operand


class Builder:
    """Emits ops, in the dtype of the node being rewritten, in front of it."""

    def __init__(self, node: ir.Node) -> None:
        dtype = operand(node).dtype
        assert dtype is not None
        self.node, self.dtype = node, dtype
        self.emitted: list[ir.Node] = []

    def __call__(self, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        inputs = [
            o if isinstance(o, ir.Value) else new_constant(np.array(o, self.dtype.numpy()), self.node)
            for o in operands
        ]
        dtype = DataType.BOOL if op_type in ("Equal", "Less", "Greater") else self.dtype
        self.emitted.append(new_node(op_type, inputs, self.node, dtype, **attributes))
        return insert_before(self.node, self.emitted[-1])


def _clip(op: Builder, x: ir.Value, low: ir.Value | None = None, high: ir.Value | None = None) -> ir.Value:
    x = op("Identity", x) if low is None else op("Max", x, low)
    return x if high is None else op("Min", x, high)


def _unchanged(op: Builder, x: ir.Value) -> ir.Value:
    return op("Identity", x)


Rewrite = Callable[..., ir.Value]
_FOR_ALL: dict[str, Rewrite] = {
    "Relu": lambda op, x: op("Max", x, 0),
    "Clip": _clip,
    "Neg": lambda op, x: op("Sub", 0, x),
}
_FOR_INTEGERS: dict[str, Rewrite] = {
    "Floor": _unchanged,
    "Ceil": _unchanged,
    "Round": _unchanged,
    "IsNaN": lambda op, x: op("Less", x, x),
    "IsInf": lambda op, x: op("Less", x, x),
}
_FOR_FLOATS: dict[str, Rewrite] = {
    "Tan": lambda op, x: op("Div", op("Sin", x), op("Cos", x)),
    "PRelu": lambda op, x, slope: op("Where", op("Less", x, 0), op("Mul", x, slope), x),
}


def rewrite_for(node: ir.Node) -> Rewrite | None:
    dtype = operand(node).dtype if node.inputs else None
    if dtype is None:
        return None
    specific = _FOR_FLOATS if dtype.is_floating_point() else _FOR_INTEGERS
    return specific.get(node.op_type) or _FOR_ALL.get(node.op_type)
