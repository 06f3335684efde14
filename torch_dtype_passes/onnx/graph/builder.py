"""Emitting ops in the place of a node, and only ones that its opset has."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ...errors import DtypeError
from ...formats.keys import Reason
from ..legalization.backend import NEWEST_OPSET
from .metadata import onnx_origin
from .nodes import DataType, cast_before, insert_before, new_constant, new_node, operand, opset_of


def note_opset(model: ir.Model) -> None:
    """Notes the model's opset on each node, since one in a subgraph cannot reach its model.

    New nodes inherit it.
    """
    for node in model.graph.all_nodes():
        if not node.domain:
            node.version = opset_of(model)


class Builder:
    """Emits ops, in the dtype of the node being rewritten, in front of it."""

    def __init__(self, node: ir.Node, dtype: DataType | None = None) -> None:
        dtype = dtype or operand(node).dtype
        assert dtype is not None
        self.node, self.dtype, self.opset = node, dtype, node.version or NEWEST_OPSET
        self.emitted: list[ir.Node] = []

    def __call__(
        self, op_type: str, *operands: Any, to_dtype: DataType | None = None, **attributes: Any
    ) -> ir.Value:
        if op_type == "Mod" and self.opset < 10:
            return _modulo(self, *operands)
        if op_type in ("Max", "Min") and self.opset < 8:
            operands = operands[0], _spread(self, operands[1], operands[0])
        if onnx.defs.has(op_type) and op_type != self.node.op_type:
            self.require(op_type, since=_first_opset_with(op_type, self.opset))
        inputs = [o if isinstance(o, ir.Value | None) else self.constant(o) for o in operands]
        dtype = DataType.BOOL if op_type in ("Equal", "Less", "Greater", "Not") else self.dtype
        self.emitted.append(new_node(op_type, inputs, self.node, to_dtype or dtype, **attributes))
        return insert_before(self.node, self.emitted[-1])

    def require(self, what: str, since: int) -> None:
        if self.opset < since:
            raise DtypeError.at(
                onnx_origin(self.node),
                f"for this target it must be written with {what}, which opset {self.opset} lacks",
                f"Convert the model to opset {since} or newer, with onnx.version_converter",
            )

    @property
    def options(self) -> dict[str, Any]:
        """Returns the attributes of the node that is being rewritten."""
        return {name: attribute.value for name, attribute in self.node.attributes.items()}

    def constant(self, numbers: Any, dtype: DataType | None = None) -> ir.Value:
        return new_constant(np.array(numbers, (dtype or self.dtype).numpy()), self.node)


def _first_opset_with(op_type: str, start: int) -> int:
    while not onnx.defs.has(op_type, start):
        start += 1
    return start


def _modulo(op: Builder, x: ir.Value, divisor: int) -> ir.Value:
    """Emits the modulo of integers by a positive number.

    Div rounds towards zero, so a plain remainder may be negative.
    """

    def rest(value: ir.Value) -> ir.Value:
        return op("Sub", value, op("Mul", op("Div", value, divisor), divisor))

    return rest(op("Add", rest(x), divisor))


def _spread(op: Builder, number: Any, like: ir.Value) -> ir.Value:
    """Broadcasts the operands, for an op that does not do so at this opset."""
    if isinstance(number, ir.Value):
        return number
    whole = DataType.INT64
    count = op("Reshape", op("Size", like, to_dtype=whole), op.constant([1], whole), to_dtype=whole)
    return op("Reshape", op("Tile", [number], count), op("Shape", like, to_dtype=whole))


def apply_rewrite(
    node: ir.Node, rewrite: Callable[..., ir.Value], builder: Builder | None = None
) -> list[ir.Node]:
    """Replaces the node, and returns the new ones."""
    builder = builder or Builder(node)
    result = rewrite(builder, *node.inputs)
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [], node.outputs, [result])
    return builder.emitted


def replace_pattern(last: ir.Node, result: ir.Value, reason: Reason) -> None:
    """Lets ``result`` stand for the value of a pattern's last node, and gives it that dtype.

    The pattern's other nodes stay, since something else may read them.
    """
    old = last.outputs[0]
    assert old.dtype is not None and last.graph is not None
    result.shape = old.shape
    if result.dtype != old.dtype:
        result = cast_before(last, result, old.dtype, reason)
    ir.convenience.replace_nodes_and_values(last.graph, last, [last], [], [old], [result])
