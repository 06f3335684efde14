"""Turns each output that is a guard's condition into a Reshape that fails where it is false.

    y = Relu(x)                         same = Reshape(x, Shape(x) + Where(holds, [0, 0], [1, 0]))
    return y, holds             ->      return Relu(same)

It copies no data, and stops an empty tensor too. A runtime's error names the node, so the node is
named by the source line and the condition.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ...formats.keys import GUARD_KEY
from ..graph.builder import Builder, note_opset
from ..graph.nodes import READS_SHAPE, DataType, is_op, values_read


class StopAtGuards(ir.passes.InPlacePass):
    def __init__(self, messages: Sequence[str]) -> None:
        """Takes one message for each of the graph's last outputs, which are the conditions."""
        super().__init__()
        self._messages = messages

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if not self._messages:
            return ir.passes.PassResult(model, False)
        note_opset(model)
        conditions = [model.graph.outputs.pop() for _ in self._messages]
        for condition, message in zip(conditions, reversed(self._messages), strict=True):
            _guard(model.graph, condition, message)
        model.graph.sort()
        return ir.passes.PassResult(model, True)


def _readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    return [use for use in value.uses() if not is_op(use.node, *READS_SHAPE)]


def _measured_inputs(value: ir.Value) -> set[ir.Value]:
    producer = value.producer()
    return set().union(*map(_measured_inputs, values_read(producer))) if producer else {value}


def _guard(graph: ir.Graph, condition: ir.Value, message: str) -> None:
    """Guards the graph's inputs, which stops it before another op fails.

    If none is read, an output is guarded.
    """
    anchor = condition.producer()
    assert anchor is not None
    op, measured = Builder(anchor, DataType.INT64), _measured_inputs(condition)
    inputs = [v for v in graph.inputs if v.shape and v.shape.is_dynamic() and 0 not in v.shape.dims]
    inputs = list(filter(_readers, inputs))
    for position, carrier in enumerate([v for v in inputs if v in measured] or inputs[:1]):
        name = f"{message}, at {carrier.name}" if position else message
        readers, guarded = _readers(carrier), _reshaped(op, carrier, condition, name)
        for node, index in readers:
            node.replace_input_with(index, guarded)
    if inputs:
        return
    carrier = graph.outputs[0]
    row = op("Unsqueeze", carrier, [0], to_dtype=carrier.dtype)
    row.shape = ir.Shape([1, *(carrier.shape or ())])
    result = op("Squeeze", _reshaped(op, row, condition, message), [0], to_dtype=carrier.dtype)
    graph.outputs[0], result.shape = result, carrier.shape
    if not carrier.is_graph_input() and not carrier.is_initializer():
        result.name, carrier.name = carrier.name, f"{carrier.name}_unguarded"


def _reshaped(op: Builder, value: ir.Value, condition: ir.Value, name: str) -> ir.Value:
    shape = value.shape
    assert shape is not None
    # The static axes stay as they are, and so known to a backend's shape inference.
    grows = [int(shape.is_static() or not isinstance(size, int)) for size in shape]
    options: dict[str, Any] = {"allowzero": 1} if op.opset >= 14 else {}
    sizes = op("Add", op("Shape", value), op("Where", condition, [0] * len(grows), grows))
    result = op("Reshape", value, sizes, to_dtype=value.dtype, **options)
    result.shape, op.emitted[-1].name = shape, name
    op.emitted[-1].metadata_props[GUARD_KEY] = name
    return result
