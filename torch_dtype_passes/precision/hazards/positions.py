"""Float arithmetic on integers and sizes, up to where it is bounded or meets activations."""

from collections.abc import Iterator

import torch
from torch import fx

from ...fx.nodes import dtype_of, packet_of
from ...rules.schemas import CASTS, aten
from .scene import BOUNDED, Scene

_INDICES = (torch.int32, torch.int64)


def positions_and_sizes(scene: Scene) -> Iterator[tuple[fx.Node, str]]:
    why = f"positions and sizes outgrow what {scene.name} holds exactly"
    static = {node for node in scene.draft.inputs if not scene.is_given(node)}
    counted: set[fx.Node] = set()  # Made of integers and constants only.
    growing: set[fx.Node] = set()  # Those of them that grow with a size.
    for node in (node for node in scene.nodes if node.op == "call_function"):
        floats = [operand for operand in node.all_input_nodes if dtype_of(operand) == torch.float32]
        is_pure = all(operand in counted or operand in static for operand in floats)
        is_size = node.target is aten.scalar_tensor.default and node.all_input_nodes
        if (
            is_size
            or packet_of(node) is aten.arange
            or not growing.isdisjoint(node.all_input_nodes)
        ):
            is_number = dtype_of(node) not in (None, torch.bool)
            if is_pure and is_number and packet_of(node) not in BOUNDED:
                growing.add(node)
            if not growing.isdisjoint(floats):
                yield node, why
        is_from_integers = node.target in CASTS and dtype_of(node.args[0]) in _INDICES
        if is_from_integers or (node in growing and not floats):
            counted.add(node)
        elif all(operand in static for operand in node.all_input_nodes):
            static.add(node)
        elif is_pure and not counted.isdisjoint(floats):
            if scene.is_learned_layer(node):
                growing.discard(node)
                continue
            yield node, why
            if packet_of(node) not in BOUNDED:
                counted.add(node)
