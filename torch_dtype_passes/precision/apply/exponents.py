"""How a power of two passes through one op, for rescaling programs and files alike.

Each value has an exponent. An op passes it on, folds it into a weight or a number, or takes it
out, as a norm does. Any other op gets its operands back through one multiplication.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ..view.kinds import Kind, Role


class ScaledOperand(NamedTuple):
    role: Role
    exponent: int
    is_weight: bool = False  # It is stored, and can take a factor for free.
    is_number: bool = False
    is_float: bool = True


def exponents_for(
    kind: Kind, operands: Mapping[int, ScaledOperand], wanted: int | None, power: float | None
) -> tuple[dict[int, int], int]:
    """Returns the exponent that each operand must have, if not 0, and the result's.

    A norm's epsilon must also be multiplied by the square of its input's factor.

    Args:
        operands: The op's operands, by their positions.
        wanted: The exponent that the plan gives the result, if it gives one.
        power: What the op raises its operand to, if it is a power.
    """

    def given_as(*roles: Role) -> dict[int, ScaledOperand]:
        return {position: x for position, x in operands.items() if x.role in roles}

    if not (data := given_as(Role.DATA)) and kind is not Kind.DIVIDE:
        return {}, 0
    if kind in Kind.KEEPS_A_FACTOR:
        own = {x.exponent for x in data.values() if not (x.is_weight or x.is_number)}
        exponent = wanted if wanted is not None else own.pop() if len(own) == 1 else 0
        return dict.fromkeys(data, exponent), exponent
    if kind in Kind.MULTIPLY | Kind.DIVIDE | Kind.PRODUCT:
        factors = given_as(Role.DATA, Role.WEIGHT) | given_as(Role.DIVISOR)
        signs = {i: -1 if x.role is Role.DIVISOR else 1 for i, x in factors.items()}
        natural = sum(x.exponent * signs[i] for i, x in factors.items())
        # The factor goes in before the product, since the product is what would overflow.
        taker = max(factors, key=lambda i: _ease_of_scaling(factors[i]))
        result = wanted if wanted is not None else 0 if factors[taker].is_weight else natural
        asked = {i: x.exponent for i, x in factors.items()}
        asked[taker] += (result - natural) * signs[taker]
        return asked | dict.fromkeys(given_as(Role.BIAS), result), result
    position, first = next(iter(data.items()))
    if power is not None and float(first.exponent * power).is_integer():
        return {position: first.exponent}, int(first.exponent * power)
    if kind is Kind.NORM:
        after = (wanted or 0) if any(x.is_weight for x in given_as(Role.WEIGHT).values()) else 0
        asked = dict.fromkeys(given_as(Role.WEIGHT, Role.BIAS), after)
        return {position: first.exponent} | asked, after
    return {}, 0


def _ease_of_scaling(operand: ScaledOperand) -> tuple[bool, ...]:
    return operand.is_weight, operand.is_number, operand.is_float
