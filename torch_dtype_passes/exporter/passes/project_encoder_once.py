"""Lets a decoder skip the projection of the encoder's output once its cache holds the result.

    keys = Slice(Concat(past, project(states)))
    ->      keys = If(Size(past) == 0, then: project(states), else: past)

The two are the same for a ``past`` that is empty or whole, and a cache is always one of those.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ...formats.keys import FILLS_ENCODER_KEY
from ...onnx.graph.builder import Builder
from ...onnx.graph.nodes import (
    DataType,
    bodies,
    is_op,
    new_cast,
    only_reader,
    operand,
    remove_unused_nodes,
)


class _Choice(NamedTuple):
    projected: ir.Value
    result: ir.Value


class ProjectEncoderOnce(ir.passes.InPlacePass):
    """``positions`` are those of the inputs that hold the encoder's keys and values.

    The If has their dtype, so that a later step passes them on without a cast.
    """

    def __init__(self, positions: Collection[int]) -> None:
        super().__init__()
        self._positions = positions

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        held = [graph.inputs[position] for position in self._positions]
        choices = list(filter(None, map(_choice_at, held)))
        if not held or len(choices) != len(held):
            return ir.passes.PassResult(model, modified=False)
        model.metadata_props[FILLS_ENCODER_KEY] = "1"
        op = Builder(graph[0], DataType.INT64)
        branch = ir.node("If", [op("Equal", op("Size", held[0]), 0)], num_outputs=len(held))
        graph.append(branch)
        projected = [_like(past, c.projected) for past, c in zip(held, choices, strict=True)]
        for past, choice, result in zip(held, choices, branch.outputs, strict=True):
            result.type, result.shape = past.type, choice.result.shape
            casts = (node.outputs[0] for node in choice.result.consumers() if is_op(node, "Cast"))
            for old in [*(value for value in casts if value.dtype == past.dtype), choice.result]:
                new = _like(old, result)
                new.name = old.name if old.is_graph_output() else new.name
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        for name, values in {"then_branch": projected, "else_branch": held}.items():
            branch.attributes[name] = ir.AttrGraph(name, _returning(values, name))
        remove_unused_nodes(model)
        graph.sort()
        for body in bodies(branch):
            _sink_into(body, graph)
        return ir.passes.PassResult(model, modified=True)


def _choice_at(past: ir.Value) -> _Choice | None:
    """Looks through the casts that lowering may have put before and after the Concat."""
    for node in past.consumers():
        if is_op(node, "Cast") and (found := _choice_at(node.outputs[0])):
            return found
        if is_op(node, "Concat") and len(node.inputs) == 2 and operand(node) is past:
            reader = only_reader(node.outputs[0])
            reader = only_reader(reader.outputs[0]) if reader and is_op(reader, "Cast") else reader
            if reader and is_op(reader, "Slice"):
                return _Choice(operand(node, 1), reader.outputs[0])
    return None


def _like(other: ir.Value, value: ir.Value) -> ir.Value:
    """Returns the value in the other's dtype."""
    dtype, producer = other.dtype, value.producer()
    assert dtype is not None and producer is not None
    if value.dtype == dtype:
        return value
    producer.append(cast := new_cast(value, dtype, "precision", other.producer() or producer))
    return cast.outputs[0]


def _returning(values: Sequence[ir.Value], name: str) -> ir.Graph:
    nodes = [ir.node("Identity", [value]) for value in values]
    for node, value in zip(nodes, values, strict=True):
        node.outputs[0].type, node.outputs[0].shape = value.type, value.shape
    return ir.Graph([], [node.outputs[0] for node in nodes], nodes=nodes, name=name)


def _sink_into(body: ir.Graph, graph: ir.Graph) -> None:
    """Moves the nodes that only the body needs into it."""
    for node in reversed(list(graph)):
        readers = [reader for value in node.outputs for reader in value.consumers()]
        is_returned = any(value.is_graph_output() for value in node.outputs)
        if readers and not is_returned and all(reader.graph is body for reader in readers):
            graph.remove(node)
            body.insert_before(body[0], node)
