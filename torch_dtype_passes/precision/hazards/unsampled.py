"""Values whose size the samples say nothing about, and what follows from them."""

from collections.abc import Callable, Iterator

import torch
from torch import fx

from ...compat.symbols import expression
from ...fx.nodes import arguments_of, packet_of, subgraphs, value_of
from ...rules.schemas import aten
from ..candidates import PRODUCTS
from .scene import (
    BOUNDED,
    LOGARITHMS,
    NORMS,
    SOFTMAXES,
    Scene,
    float_operands,
    is_float,
    source_of,
)

_SUMS = {aten.sum, aten.nansum, aten.prod, aten.cumsum, aten.cumprod}
_SUMS |= {aten.norm, aten.linalg_vector_norm}
_INVERSES = {aten.reciprocal, aten.rsqrt}
_SHAPE_ONLY = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones}


def sums_over_dynamic_axes(scene: Scene) -> Iterator[tuple[fx.Node, str]]:
    if scene.half == torch.float16:  # bfloat16 has the range for any sum.
        for node in _until_normalized(scene, _sums_a_dynamic_axis):
            yield node, "a sum over a dynamic axis can outgrow the samples' values"


def branches_not_taken(scene: Scene) -> Iterator[tuple[fx.Node, str]]:
    unmeasured = [
        n for n in scene.nodes if n.op == "call_function" and n not in scene.ranges.largest
    ]
    graphs = {node.graph for node in unmeasured}
    owners = {module.graph: module for module in scene.draft.modules()}

    def has_such_a_branch(node: fx.Node) -> bool:
        return any(
            inner.graph in graphs
            for body in subgraphs(owners[node.graph], node)
            for inner in body.modules()
            if isinstance(inner, fx.GraphModule)
        )

    for node in (*unmeasured, *(_until_normalized(scene, has_such_a_branch) if graphs else ())):
        yield node, "it is in or after a branch that no sample took"


def _sums_a_dynamic_axis(node: fx.Node) -> bool:
    packet, operands = packet_of(node), float_operands(node)
    if packet in _SUMS and operands:
        shape, dims = value_of(operands[0]).shape, arguments_of(node).get("dim")
        dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
        return bool(shape) and any(type(shape[dim]) is not int for dim in dims)
    # Weights that a softmax made add up to 1 at any length.
    if packet not in (*PRODUCTS, aten.einsum) or any(map(_is_probabilities, operands)):
        return False
    if packet in PRODUCTS:
        return type(value_of(node.args[-2]).shape[-1]) is not int
    return any(_dynamic_sizes(operand) - _dynamic_sizes(node) for operand in operands)


def _is_probabilities(node: fx.Node) -> bool:
    source = source_of(node)
    is_quotient = packet_of(source) is aten.div and isinstance(source.args[1], fx.Node)
    is_written_out = is_quotient and packet_of(source_of(source.all_input_nodes[0])) is aten.exp
    return packet_of(source) in SOFTMAXES or is_written_out


def _dynamic_sizes(node: fx.Node) -> set[object]:
    return {expression(size) for size in value_of(node).shape if type(size) is not int}


def _until_normalized(scene: Scene, starts: Callable[[fx.Node], bool]) -> Iterator[fx.Node]:
    """From each such node on, up to and including the op that gives its values a size again."""
    unknown: set[fx.Node] = set()
    counts: set[fx.Node] = set()  # What grows with the same axes, and so can divide it out.
    for node in scene.nodes:
        packet, operands = packet_of(node), node.all_input_nodes
        is_count = packet is aten.sym_size or (packet is aten.sum and not is_float(node))
        if is_count or (operands and counts.issuperset(operands)):
            counts.add(node)
        if is_float(node) and starts(node):
            unknown.add(node)
            yield node
        elif not unknown.isdisjoint(operands) and packet not in _SHAPE_ONLY:
            yield node
            divisor = _divisor_of(node)
            is_divided = isinstance(divisor, fx.Node) and (divisor in unknown or divisor in counts)
            if is_float(node) and not is_divided and packet not in BOUNDED | NORMS | LOGARITHMS:
                unknown.add(node)


def _divisor_of(node: fx.Node) -> object:
    if packet_of(node) is aten.mul:
        return next((n for n in node.all_input_nodes if packet_of(source_of(n)) in _INVERSES), None)
    return node.args[1] if packet_of(node) is aten.div else None
