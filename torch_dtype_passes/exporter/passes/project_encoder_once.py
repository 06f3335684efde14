"""Lets a decoder skip the projection of the encoder's output once its cache holds the result.

    keys = Slice(Concat(past, project(states)))
    ->      keys = If(Size(past) == 0, then: project(states), else: past)

The two are the same for a ``past`` that is empty or whole, and a cache is always one of those.
"""

from collections.abc import Collection
from typing import NamedTuple

import onnx_ir as ir

from ...formats.keys import FILLS_ENCODER_KEY
from ...onnx.graph.builder import Builder
from ...onnx.graph.nodes import (
    DataType,
    cast_before,
    is_op,
    only_reader,
    operand,
    remove_unused_nodes,
)


class _Choice(NamedTuple):
    past: ir.Value
    projected: ir.Value
    result: ir.Value


class ProjectEncoderOnce(ir.passes.InPlacePass):
    """``positions`` are those of the inputs that hold the encoder's keys and values."""

    def __init__(self, positions: Collection[int]) -> None:
        super().__init__()
        self._positions = positions

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        held = [graph.inputs[position] for position in self._positions]
        choices = [choice for value in held for choice in _choices_at(value)]
        if not held or len(choices) != len(held):
            return ir.passes.PassResult(model, modified=False)
        model.metadata_props[FILLS_ENCODER_KEY] = "1"
        op = Builder(choices[0].result.producer() or graph[0], DataType.INT64)
        branch = ir.node("If", [op("Equal", op("Size", held[0]), 0)], num_outputs=len(choices))
        graph.append(branch)
        taken = [
            [_like_result(c.projected, c) for c in choices],
            [_like_result(c.past, c) for c in choices],
        ]
        for choice, result in zip(choices, branch.outputs, strict=True):
            result.name, result.type, result.shape = (
                choice.result.name,
                choice.result.type,
                choice.result.shape,
            )
            choice.result.replace_all_uses_with(result, replace_graph_outputs=True)
        for name, values in zip(("then_branch", "else_branch"), taken, strict=True):
            body = ir.Graph(
                [], [], nodes=(ends := [ir.node("Identity", [v]) for v in values]), name=name
            )
            for end, value in zip(ends, values, strict=True):
                end.outputs[0].type, end.outputs[0].shape = value.type, value.shape
                body.outputs.append(end.outputs[0])
            branch.attributes[name] = ir.AttrGraph(name, body)
        remove_unused_nodes(model)
        for attribute in branch.attributes.values():
            _sink_into(attribute.as_graph(), graph)
        graph.sort()
        return ir.passes.PassResult(model, modified=True)


def _choices_at(past: ir.Value) -> list[_Choice]:
    """Looks through the casts that lowering may have put before and after the Concat."""
    found = []
    for node in past.consumers():
        if is_op(node, "Cast"):
            found += _choices_at(node.outputs[0])
        elif is_op(node, "Concat") and len(node.inputs) == 2 and operand(node) is past:
            reader = only_reader(node.outputs[0])
            reader = only_reader(reader.outputs[0]) if reader and is_op(reader, "Cast") else reader
            if reader and is_op(reader, "Slice"):
                found.append(_Choice(past, operand(node, 1), reader.outputs[0]))
    return found


def _like_result(value: ir.Value, choice: _Choice) -> ir.Value:
    dtype, node = choice.result.dtype, choice.result.producer()
    assert dtype is not None and node is not None
    return value if value.dtype == dtype else cast_before(node, value, dtype, "precision")


def _sink_into(body: ir.Graph, graph: ir.Graph) -> None:
    """Moves the nodes that only the body needs into it."""
    for node in reversed(list(graph)):
        readers = [reader for value in node.outputs for reader in value.consumers()]
        is_returned = any(value.is_graph_output() for value in node.outputs)
        if readers and not is_returned and all(reader.graph is body for reader in readers):
            graph.remove(node)
            body.insert_before(body[0], node)
