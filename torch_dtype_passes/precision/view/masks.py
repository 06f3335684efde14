"""Finds the values that may be masks, and the attention ops that can apply one in half.

Such an op reads its mask raised to a floor, which leaves room below it for any score.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ...rules.mask_values import MASK_SIZE
from .attention import score_path
from .kinds import Kind, Role
from .ops import Op, View

_CARRIERS = Kind.EXACT | Kind.ADD | Kind.MULTIPLY | Kind.DIVIDE
# After a mask, only these keep it a mask and no lower than the masks' sum.
_KEEP_A_MASK = {"Add", "Where", "Max", "Softmax"}
# The share of the dtype's lowest number that the masks of one attention may add up to.
_FLOOR = 0.75
_MOST_MASKS = 2


@dataclass(frozen=True)
class Masks:
    """The masks of one graph.

    Attributes:
        carriers: The ops whose results may hold a mask, even if no sample had any padding.
        applying: The ops of each attention from its first mask up to its softmax.
        floor: What those raise a mask to, as a share of the dtype's lowest number.
    """

    carriers: set[Op]
    applying: set[Op]
    floor: float


def find_masks(view: View, largest: Mapping[Op, float]) -> Masks:
    carriers: set[Op] = set()
    for op in (op for op in view.ops if op.is_float):
        carried = op.inputs if op.kind in _CARRIERS else op.given_as(Role.BIAS)
        if _may_be_a_mask(op, largest.get(op, 0.0)) or not carriers.isdisjoint(carried):
            carriers.add(op)
    applying, most = set[Op](), 1
    for path in map(score_path, view.ops):
        masked = [op for op in path[1:-1] if op in carriers]
        count = sum(op.name in ("Add", "Where") for op in masked)
        if masked and count <= _MOST_MASKS and all(map(_keeps_it_hidden, masked)):
            applying.update(masked, path[-1:])
            most = max(most, count)
    return Masks(carriers, applying, _FLOOR / most)


def _may_be_a_mask(op: Op, largest: float) -> bool:
    is_made_here = op.kind is not Kind.CAST and not any(given.is_float for given in op.data)
    numbers = [*op.constants, largest * (is_made_here and op.kind not in Kind.CONTRACTION)]
    return op.kind is Kind.INPUT or any(MASK_SIZE <= number < math.inf for number in numbers)


def _keeps_it_hidden(op: Op) -> bool:
    """Whether nothing but the softmax can tell that the mask in this op's result was raised."""
    readers = [user for user in op.users if user.kind is not Kind.SIZE]
    return len(readers) == 1 and (op.name in _KEEP_A_MASK or op.kind is Kind.MOVE)
