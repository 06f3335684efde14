"""Values whose size the samples say nothing about, and what follows from them."""

from collections.abc import Iterator

import torch

from ..view.formulas import is_inverse
from ..view.kinds import Kind, Role
from ..view.ops import Op
from . import hazard
from .facts import Facts

_SUMS = Kind.SUM | Kind.SCAN | Kind.SUM_OF_POWERS | Kind.LENGTH | Kind.PRODUCT


@hazard(rank=60)
def sums_over_dynamic_axes(facts: Facts) -> Iterator[tuple[Op, str]]:
    if facts.half == torch.float16:  # bfloat16 has the range for any sum.
        for op in _from_a_sum_until_normalized(facts):
            yield op, "a sum over a dynamic axis can outgrow the samples' values"


@hazard(rank=61)
def branches_not_taken(facts: Facts) -> Iterator[tuple[Op, str]]:
    for op in facts.view.ops:
        if op.is_float and op.kind not in Kind.SOURCE and op not in facts.ranges.largest:
            yield op, "it is in a branch that no sample took"


def _sums_a_dynamic_axis(facts: Facts, op: Op) -> bool:
    # Weights that a softmax made add up to 1 at any length.
    is_average = op.is_weighted_by_a_softmax or facts.ranges.averages.get(op, False)
    is_a_sum = op.kind in _SUMS and any(isinstance(n, str) for n in op.reduced)
    return (is_a_sum or op in facts.ranges.growing) and not is_average


def _from_a_sum_until_normalized(facts: Facts) -> Iterator[Op]:
    """Yields each op from such a sum on, through the op that bounds its values again."""
    unknown: set[Op] = set()
    counts: set[Op] = set()  # What grows with the same axes, and so can divide it out.
    for op in facts.view.ops:
        is_count = op.kind is Kind.SIZE or (op.kind is Kind.SUM and not op.is_float)
        if is_count or (op.inputs and counts.issuperset(op.inputs)):
            counts.add(op)
        if op.is_float and _sums_a_dynamic_axis(facts, op):
            unknown.add(op)
            yield op
        elif not unknown.isdisjoint(op.inputs) and op.kind is not Kind.FILL:
            yield op
            is_divided = any(divisor in unknown or divisor in counts for divisor in _divisors(op))
            is_sized = is_divided or op.acts_as in Kind.BOUNDED | Kind.NORM | Kind.LOG
            if op.is_float and not is_sized:
                unknown.add(op)


def _divisors(op: Op) -> list[Op]:
    if op.kind is Kind.MULTIPLY and len(op.data) > 1:
        return list(filter(is_inverse, op.data))
    return op.given_as(Role.DIVISOR) if op.data else []
