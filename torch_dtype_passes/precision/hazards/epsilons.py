"""All of ``x / sqrt(mean(x * x) + eps)``: rounding the sum would lose the epsilon again."""

from collections.abc import Iterator

from torch import fx

from ...fx.nodes import packet_of
from ...rules.schemas import aten
from .scene import BOUNDED, LOGARITHMS, Scene, float_operands

_SHIFTS = {aten.add, aten.clamp, aten.clamp_min, aten.clip, aten.maximum}
_MAGNITUDES = {aten.mean, aten.sum, aten.pow, aten.square, aten.abs, aten.sqrt}
_MAGNITUDES |= {aten.linalg_vector_norm}


def epsilon_formulas(scene: Scene) -> Iterator[tuple[fx.Node, str]]:
    shifts = [node for node in scene.candidates if _shifts_by_an_epsilon(scene, node)]
    for node in (*shifts, *_magnitudes_before(shifts), *_uses_after(shifts)):
        yield node, "it is part of a formula with a small epsilon"


def _shifts_by_an_epsilon(scene: Scene, node: fx.Node) -> bool:
    tensors = () if node in scene.rescaled else map(scene.largest, node.all_input_nodes)
    sizes = *scene.constants_of(node), *tensors
    return packet_of(node) in _SHIFTS and any(0 < size < scene.lowest for size in sizes)


def _magnitudes_before(shifts: list[fx.Node]) -> Iterator[fx.Node]:
    pending = list(shifts)
    while pending:
        for operand in pending.pop().all_input_nodes:
            is_square = packet_of(operand) is aten.mul and len(operand.all_input_nodes) == 1
            if len(operand.users) == 1 and (is_square or packet_of(operand) in _MAGNITUDES):
                pending.append(operand)
                yield operand


def _uses_after(shifts: list[fx.Node]) -> Iterator[fx.Node]:
    """Up to where the value meets another, or has an ordinary size again."""
    pending, seen = list(shifts), set[fx.Node]()
    while pending:
        for user in pending.pop().users.keys() - seen:
            seen.add(user)
            yield user
            is_unary = len(float_operands(user)) == 1 or packet_of(user) is aten.expand_as
            if is_unary and packet_of(user) not in BOUNDED | LOGARITHMS:
                pending.append(user)
