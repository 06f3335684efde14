"""A periodic function needs the last digits of its argument, however large that is.

The samples cannot vouch for it: round timesteps are exact, and short audio has small phases.
"""

import math
from collections.abc import Iterator

from torch import fx

from ...fx.nodes import packet_of
from ...rules.schemas import aten
from .scene import BOUNDED, NORMS, Scene, float_operands, source_of

_PERIODIC = {aten.sin, aten.cos, aten.tan, aten.remainder, aten.fmod, aten.frac, aten.polar}
_SEVERAL_TURNS = 4 * math.pi


def arguments_of_periodic_functions(scene: Scene) -> Iterator[tuple[fx.Node, str]]:
    pending = [node for node in scene.nodes if packet_of(node) in _PERIODIC]
    seen = set(pending)
    while pending:
        node = pending.pop()
        yield node, "a periodic function needs all the digits of its argument"
        for operand in float_operands(node):
            if operand not in seen and not _is_a_source(scene, operand):
                seen.add(operand)
                pending.append(operand)


def _is_a_source(scene: Scene, node: fx.Node) -> bool:
    """Before these the numbers are activations like any other."""
    if scene.is_learned_layer(node):  # Unless it makes Fourier features of an input.
        is_first = any(scene.is_given(source_of(operand)) for operand in float_operands(node))
        return not (is_first and scene.largest(node) > _SEVERAL_TURNS)
    return packet_of(node) in BOUNDED | NORMS
