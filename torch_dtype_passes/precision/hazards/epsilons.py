"""Keeps all of ``x / sqrt(mean(x * x) + eps)`` in float32, since half would lose the epsilon."""

from collections.abc import Iterator

from ..view.kinds import Kind
from ..view.ops import Op, reachable
from . import hazard
from .facts import Facts

_MAGNITUDES = Kind.MEAN | Kind.SUM | Kind.LENGTH | Kind.POWER | Kind.SIGN | Kind.MOVE


@hazard(rank=30)
def epsilon_formulas(facts: Facts) -> Iterator[tuple[Op, str]]:
    shifts = {op for op in facts.view.candidates if _shifts_by_an_epsilon(facts, op)}
    statistics = _statistics(facts) if shifts else set()

    def magnitudes_before(op: Op) -> list[Op]:
        own = (given for given in op.data if len(given.users) == 1 and given.kind in _MAGNITUDES)
        return [*own, *statistics.intersection(op.data)]

    def uses_after(op: Op) -> list[Op]:
        """Follows the value until it meets another, or has an ordinary size again."""
        is_unary = len(op.float_inputs) == 1 or op.kind is Kind.MOVE
        goes_on = is_unary and op.kind not in Kind.BOUNDED | Kind.LOG
        return op.users if op in shifts or goes_on else []

    for op in (*reachable(shifts, magnitudes_before), *reachable(shifts, uses_after)):
        yield op, "it is part of a formula with a small epsilon"


def _statistics(facts: Facts) -> set[Op]:
    """Returns the sums and means, and what is computed from those alone.

    Flax writes a variance as ``mean(x * x) - mean(x) ** 2``, where half's digits all cancel.
    """
    found: set[Op] = set()
    for op in facts.view.candidates:
        is_derived = op.float_inputs and found.issuperset(op.float_inputs)
        if op.kind in Kind.SUM | Kind.MEAN or is_derived:
            found.add(op)
    return found


def _shifts_by_an_epsilon(facts: Facts, op: Op) -> bool:
    # A learned bias may be as small, and is no epsilon.
    operands = (o for o in op.inputs if o.kind is not Kind.PARAMETER or o.elements == 1)
    sizes = *op.constants, *(() if op in facts.rescaled else map(facts.largest, operands))
    return op.kind in Kind.ADD | Kind.CLAMP and any(0 < size < facts.lowest for size in sizes)
