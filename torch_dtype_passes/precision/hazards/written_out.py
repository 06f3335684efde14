"""Keeps a written-out softmax or norm in float32, as the single op computes inside."""

from collections.abc import Iterator

from ..view.kinds import Kind
from ..view.ops import Op
from . import hazard
from .facts import Facts


@hazard(rank=35)
def written_out_formulas(facts: Facts) -> Iterator[tuple[Op, str]]:
    for formula in facts.formulas:
        name = "softmax" if formula[-1].completes is Kind.SOFTMAX else "norm"
        for op in formula:
            yield op, f"it is part of a {name} that is written out"
