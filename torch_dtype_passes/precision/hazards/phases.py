"""A periodic function needs the last digits of its argument, however large that is.

The samples cannot vouch for it: round timesteps are exact, and short audio has small phases.
"""

import math
from collections.abc import Iterator

from ..view.kinds import Kind
from ..view.ops import Op, reachable
from . import hazard
from .facts import Facts

_SEVERAL_TURNS = 4 * math.pi
_SHORT_SCAN = 256


@hazard(rank=50)
def arguments_of_periodic_functions(facts: Facts) -> Iterator[tuple[Op, str]]:
    periodic = (op for op in facts.view.ops if op.kind in Kind.SINE | Kind.WRAP)
    for op in reachable(
        periodic, lambda op: [o for o in op.float_inputs if not _starts_a_phase(facts, o)]
    ):
        yield op, "a periodic function needs all the digits of its argument"


def _starts_a_phase(facts: Facts, op: Op) -> bool:
    """Whether a phase starts after this op.

    Before it the numbers are activations like any other.
    """
    if op.is_learned_layer:  # Unless it makes Fourier features of an input.
        is_first = any(operand.source.kind is Kind.INPUT for operand in op.float_inputs)
        return not (is_first and facts.largest(op) > _SEVERAL_TURNS)
    return op.acts_as in Kind.BOUNDED | Kind.NORM


def long_running_sums(facts: Facts) -> list[Op]:
    """Returns the scans in a phase that are long enough to drift, even in float32."""
    scans = {op for op, _ in arguments_of_periodic_functions(facts) if op.kind is Kind.SCAN}
    long = {op for op in scans if any(isinstance(n, str) or n > _SHORT_SCAN for n in op.reduced)}
    return [op for op in facts.view.ops if op in long and op.float_inputs]
