"""Attention over many keys, on a target that keeps a matmul's sum in half.

Each term is then about one unit in the total's last place, so the roundings all lean one way. The
simulation's noise foresees too little of that: in Whisper on ARM64, down to 40%.
"""

from collections.abc import Iterator

from ..view.ops import Op
from . import hazard
from .facts import Facts

_MOST_ROUNDINGS = 512


@hazard(rank=62)
def long_weighted_averages(facts: Facts) -> Iterator[tuple[Op, str]]:
    for op in facts.view.candidates if facts.terms_per_rounding else ():
        most = _MOST_ROUNDINGS * (facts.terms_per_rounding or 1)
        if op.is_weighted_by_a_softmax and op.work > most * op.elements:
            yield op, "the target would add too many of attention's small terms in half"
