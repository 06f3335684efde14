"""Finds the regions through which a factor passes unchanged, and that outgrow half."""

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx

from ..compat.trees import tree_leaves
from ..fx.nodes import arguments_of, origin_of
from ..onnx.lowering_record import Scale
from .hazards.masks import attention_masks
from .hazards.scene import Scene, is_float, source_of
from .homogeneity import alike_arguments, is_part, product_arguments

# Beyond this a value is a sentinel, and scaling it into range would leave nothing of the rest.
_LARGEST_REAL = 1e9


@dataclass(frozen=True)
class Region:
    members: list[fx.Node]
    scale: Scale


def find_regions(scene: Scene) -> list[Region]:
    """Those that several layers feed, as a residual stream, or that keep a layer in float32."""
    nodes = [node for node in scene.draft.root.graph.nodes if node.op == "call_function"]
    if not any(scene.highest < scene.largest(node) for node in nodes):
        return []
    neighbours = collections.defaultdict(list)
    for node in filter(is_float, nodes):
        for operand in _with_the_same_factor(scene, node):
            neighbours[node].append(operand)
            neighbours[operand].append(node)

    order = {node: position for position, node in enumerate(nodes)}
    masks = {node for node, _ in attention_masks(scene)}
    regions, seen = [], set[fx.Node]()
    for start in (node for node in nodes if scene.largest(node) > scene.highest):
        members, pending = [], [start]
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                members.append(node)
                pending += neighbours[node]
        members.sort(key=order.__getitem__)
        largest = max(map(scene.largest, members), default=0.0)
        layers = [node for node in members if _is_layer(scene, node)]
        is_worth_it = len(layers) > 1 or (layers and _pins_a_layer(scene, members))
        if is_worth_it and largest < _LARGEST_REAL and masks.isdisjoint(members):
            weights = (n for layer in layers for n in layer.all_input_nodes if n not in order)
            exposure = max(largest, *map(scene.exposure, weights), 0)
            exponent = -math.ceil(math.log2(exposure / scene.highest))
            ends = origin_of(members[0]).module, origin_of(members[-1]).module
            regions.append(Region(members, Scale(exponent, largest, *ends)))
    return regions


def _is_layer(scene: Scene, node: fx.Node) -> bool:
    return node in scene.candidates and scene.candidates[node].is_anchor


def _pins_a_layer(scene: Scene, members: list[fx.Node]) -> bool:
    large = (node for node in members if scene.largest(node) > scene.highest)
    return any(_is_layer(scene, near) for node in large for near in (node, *node.users))


def _with_the_same_factor(scene: Scene, node: fx.Node) -> Iterator[fx.Node]:
    def computed(argument: object) -> list[fx.Node]:
        operands = (value for value in tree_leaves(argument) if isinstance(value, fx.Node))
        return [n for n in operands if is_float(n) and n.op == "call_function"]

    if is_part(node):
        yield node.all_input_nodes[0]
    elif names := alike_arguments(node):
        yield from computed([arguments_of(node).get(name) for name in names])
    elif product := product_arguments(node):
        factors = [arguments_of(node)[name] for name, power in product[0].items() if power == 1]
        tensors = [factor for factor in factors if isinstance(factor, fx.Node)]
        if any(scene.draft.weight(source_of(factor)) is not None for factor in tensors):
            return  # Its weight takes any factor.
        # Of two activations the larger carries it, and only if the product needs that.
        is_needed = len(tensors) == 1 or scene.largest(node) > scene.highest
        if is_needed and len(set(tensors)) == len(tensors):
            yield from computed(max(tensors, key=scene.largest, default=None))
