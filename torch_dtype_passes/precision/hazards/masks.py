"""What is added to scores before a softmax may be huge, even if no sample had any padding."""

import math
from collections.abc import Iterator

from ...rules.mask_values import MASK_SIZE
from ..view.kinds import Kind, Role
from ..view.ops import Op
from . import hazard
from .facts import Facts

_CARRIERS = Kind.EXACT | Kind.ADD | Kind.MULTIPLY | Kind.DIVIDE
_SINKS = Kind.SOFTMAX | Kind.LOG_SOFTMAX | Kind.LOG_SUM_EXP | Kind.EXP


@hazard(rank=20)
def attention_masks(facts: Facts) -> Iterator[tuple[Op, str]]:
    reached: set[Op] = set()
    for op in (op for op in facts.view.ops if op.is_float):
        carried = op.inputs if op.kind in _CARRIERS else op.given_as(Role.BIAS)
        if _may_be_a_mask(facts, op) or not reached.isdisjoint(carried):
            reached.add(op)
    masked: set[Op] = set()
    for op in reversed(facts.view.ops):
        is_needed = any(user in masked or _takes_as_a_mask(user, op) for user in op.users)
        # A test for fully masked rows must not see -1e9 as -inf either.
        is_sink = op.kind in _SINKS or (op.kind is Kind.COMPARE and is_needed)
        if (is_sink and not reached.isdisjoint(op.data)) or (op in reached and is_needed):
            masked.add(op)
            yield op, "it carries an attention mask"


def _may_be_a_mask(facts: Facts, op: Op) -> bool:
    is_made_here = op.kind is not Kind.CAST and not any(given.is_float for given in op.data)
    numbers = [
        *op.constants,
        facts.largest(op) * (is_made_here and op.kind not in Kind.CONTRACTION),
    ]
    return op.kind is Kind.INPUT or any(MASK_SIZE <= number < math.inf for number in numbers)


def _takes_as_a_mask(user: Op, op: Op) -> bool:
    return user.kind is Kind.CONTROL or op in user.given_as(Role.MASK)
