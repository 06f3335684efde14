"""The ops that must stay in float32 whatever the error on the samples says, and why.

Each file here registers its analyses with `hazard`, and is found without being listed.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable

from ..view.ops import Op
from .facts import Facts

Hazard = Callable[[Facts], Iterable[tuple[Op, str]]]
_RANKS: dict[Hazard, int] = {}


def hazard(rank: int) -> Callable[[Hazard], Hazard]:
    """Registers an analysis. An op that several name gets the reason of the lowest ``rank``."""

    def register(analysis: Hazard) -> Hazard:
        _RANKS[analysis] = rank
        return analysis

    return register


def find_hazards(facts: Facts) -> dict[Op, str]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    kept: dict[Op, str] = {}
    for analysis in sorted(_RANKS, key=lambda analysis: (_RANKS[analysis], analysis.__name__)):
        for op, why in analysis(facts):
            if op.can_be_half:
                kept.setdefault(op, why)
    return kept
