"""What is added to scores before a softmax may be huge, even if no sample had any padding."""

import math
from collections.abc import Iterator

from torch import fx

from ...fx.nodes import op_of, packet_of
from ...rules.schemas import CASTS, aten
from ..ranges import ATTENTION
from .scene import SOFTMAXES, Scene, is_float, moves_values

_SUMS = {aten.add, aten.sub, aten.rsub, aten.mul, aten.div}
# A hand-written softmax has an exponential.
_SINKS = SOFTMAXES | {aten.exp, aten.exp2, aten.logsumexp}
# Added to this, a half score has no digits left after its point.
_MASK_SIZE = 1e3


def attention_masks(scene: Scene) -> Iterator[tuple[fx.Node, str]]:
    reached: set[fx.Node] = set()
    for node in filter(is_float, scene.nodes):
        if _may_be_a_mask(scene, node) or not reached.isdisjoint(_carried_by(node)):
            reached.add(node)
    masked: set[fx.Node] = set()
    for node in reversed(scene.nodes):
        is_needed = any(user in masked or _takes_as_a_mask(user, node) for user in node.users)
        if (packet_of(node) in _SINKS and node.args[0] in reached) or (
            node in reached and is_needed
        ):
            masked.add(node)
            yield node, "it carries an attention mask"


def _may_be_a_mask(scene: Scene, node: fx.Node) -> bool:
    if scene.is_given(node):
        return True
    is_made_here = node.target not in CASTS and not any(map(is_float, node.all_input_nodes))
    numbers = [*scene.constants_of(node), scene.largest(node) * is_made_here]
    return any(_MASK_SIZE <= number < math.inf for number in numbers)


def _carried_by(node: fx.Node) -> list[fx.Node]:
    if packet_of(node) is aten.addmm:
        return node.all_input_nodes[:1]
    return node.all_input_nodes if moves_values(node) or packet_of(node) in _SUMS else []


def _takes_as_a_mask(user: fx.Node, node: fx.Node) -> bool:
    has_subgraph = op_of(user) is None and any(n.op == "get_attr" for n in user.all_input_nodes[:3])
    return has_subgraph or (user.target is ATTENTION and node not in user.args[:3])
