"""The ops that must stay in float32 whatever the error on the samples says, and why.

Each file here registers its analyses with `hazard`, and is found without being listed.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator

from ..view.ops import Op
from .facts import Facts

_Finder = Callable[[Facts], Iterable[tuple[Op, str]]]
_RANKS: dict[_Finder, int] = {}


def hazard(rank: int) -> Callable[[_Finder], _Finder]:
    """Registers an analysis. An op that several name gets the reason of the lowest ``rank``."""

    def register(analysis: _Finder) -> _Finder:
        _RANKS[analysis] = rank
        return analysis

    return register


def find_hazards(facts: Facts) -> Iterator[tuple[Op, str]]:
    """Yields each op with each of its reasons, in the order of their ranks."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    for analysis in sorted(_RANKS, key=lambda analysis: (_RANKS[analysis], analysis.__name__)):
        yield from analysis(facts)
