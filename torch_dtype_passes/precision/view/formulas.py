"""Recognizes a softmax or a norm that is written out as small ops.

    e = exp(x - amax(x))                    r = rsqrt(mean(x * x) + eps)
    y = e / sum(e)                          y = x * r

Both divide a tensor by something that was reduced from that same tensor.
"""

from .kinds import Kind, Role
from .ops import Op, View, reachable

_REDUCTIONS = Kind.SUM | Kind.SUM_OF_POWERS | Kind.MEAN | Kind.LENGTH
_ON_THE_WAY = _REDUCTIONS | Kind.MOVE | Kind.CAST | Kind.SIGN | Kind.CLAMP | Kind.POWER
_ON_THE_WAY |= Kind.ADD | Kind.MULTIPLY | Kind.DIVIDE
_BEFORE_A_SOFTMAX = Kind.ADD | Kind.MULTIPLY | Kind.DIVIDE | Kind.EXACT | Kind.SQUASH


def mark_formulas(view: View) -> list[list[Op]]:
    """Sets ``completes`` on the last op of each, and returns each one's ops."""
    formulas = []
    for op in view.ops:
        if quotient := _as_quotient(op):
            numerator, divisor = quotient
            top = _unmoved(numerator)
            # A layer norm may take the variance before the mean is subtracted.
            starts = {top, *map(_unmoved, top.data if top.kind is Kind.ADD else ())}
            if chain := _reduction_from(starts, divisor):
                op.completes = Kind.SOFTMAX if top.kind is Kind.EXP else Kind.NORM
                formulas.append([*[top] * (top.kind is Kind.EXP), *chain, op])
    return formulas


def _as_quotient(op: Op) -> tuple[Op, Op] | None:
    if op.kind is Kind.DIVIDE and op.data and (divisors := op.given_as(Role.DIVISOR)):
        return op.data[0], divisors[0]
    if op.kind is Kind.MULTIPLY and len(op.data) == 2:
        for numerator, other in (op.data, op.data[::-1]):
            if is_inverse(other):
                return numerator, other
    return None


def is_inverse(op: Op) -> bool:
    """Whether multiplying by it divides by something."""
    while op.kind in Kind.MOVE | Kind.MULTIPLY and len(op.data) == 1:  # `1 / x` ends in `* 1`.
        op = op.data[0]
    return (op.power or 0) < 0 or (op.kind is Kind.DIVIDE and not op.data)


def _unmoved(op: Op) -> Op:
    while op.kind in Kind.MOVE | Kind.CAST and len(op.data) == 1:
        op = op.data[0]
    return op


def _reduction_from(starts: set[Op], op: Op) -> list[Op]:
    """Returns the chain from one of the ``starts`` to ``op``, if it has a reduction in it."""
    chain: list[Op] = []
    while _unmoved(op) not in starts:
        varying = [o for o in op.given_as(Role.DATA, Role.DIVISOR) if not _is_a_number(o)]
        if op.kind not in _ON_THE_WAY or len(varying) != 1:
            return []
        chain.insert(0, op)
        op = varying[0]
    return chain if any(link.kind in _REDUCTIONS for link in chain) else []


def _is_a_number(op: Op) -> bool:
    is_fixed = not op.source.float_inputs and op.source.kind is not Kind.INPUT
    return not op.is_float or (op.elements == 1 and is_fixed)


def feeds_a_softmax(product: Op) -> bool:
    def onward(op: Op) -> list[Op]:
        return op.users[:1] if op is product or op.kind in _BEFORE_A_SOFTMAX else []

    return any(op.kind in Kind.SOFTMAX | Kind.EXP for op in reachable([product], onward))
