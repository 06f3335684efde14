"""What a sum loses if its running total is kept in half, in a few ops on whole tensors.

Adding the terms one by one would cost fifty times the matmul. So the result gets noise of the
variance that those roundings have, and shrinks where the total outgrows its terms and drops them.
In each function, ``op`` emits an ONNX op from its name and its operands.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

EmitOp = Callable[..., Any]


@dataclass(frozen=True)
class Order:
    """The order in which a kernel adds.

    Attributes:
        lanes: How many totals it keeps side by side, and joins in a tree at the end.
        block: How many terms go into a total with one rounding.
    """

    lanes: int = 1
    block: int = 1


@dataclass(frozen=True)
class Sum:
    """Exact sums, in float32.

    Attributes:
        squares: For each, the sum of its squared terms.
        terms: How many terms of a sum are not zero, as a tensor of one element.
        most_terms: A bound on that, if one is known.
        agreement: In a weighted mean, as in attention: the squared mean of the values over the mean
            of their squares. The nearer to 1, the more of the small terms have the total's sign.
    """

    total: Any
    squares: Any
    terms: Any
    most_terms: float = math.inf
    agreement: Any = None

    def is_short(self, order: Order) -> bool:
        """Whether no total can outgrow its terms."""
        return self.most_terms <= 128 * order.lanes * order.block


def kept_in_half(op: EmitOp, exact: Sum, order: Order, half: torch.dtype, seed: Any = 1) -> Any:
    """Returns the sums as such a kernel gives them, before their last rounding."""
    limits, squared = torch.finfo(half), op("Mul", exact.total, exact.total)
    steps = op("Mul", exact.terms, 1 / (order.lanes * order.block))
    # A rounding is uniform within a unit in the last place, which is on average 0.73 eps of the
    # total. That total is a straight line to its end, and a random walk around the line.
    unit = 0.54 * limits.eps**2 / 12
    walk, tree = (1 / 6, 1) if order.lanes == 1 else (1 / 2, math.log2(order.lanes))
    of_walk = op("Mul", op("Add", op("Mul", steps, walk), tree), unit)
    of_line = op("Mul", steps, unit / 3 / order.lanes)
    of_subnormals = op("Mul", op("Add", exact.terms, 1), (limits.tiny * limits.eps) ** 2 / 12)
    variance = op("Add", op("Mul", exact.squares, of_walk), op("Mul", squared, of_line))
    spread = op("Sqrt", op("Add", variance, op("Add", of_subnormals, 1e-36)))

    total = exact.total
    if not exact.is_short(order):
        total = op("Div", total, _shrinkage(op, exact, squared, order, limits.eps))
    noisy = op("Add", total, _noise(op, exact.total, spread, limits.eps, seed))
    # A walk that may well pass the largest number on its way overflows, even if its end would fit.
    size, largest = op("Abs", exact.total), limits.max
    fits = op("Less", op("Add", size, op("Mul", exact.squares, 1 / largest)), largest)
    beyond = op("Max", size, largest * (1 + limits.eps))
    return op("Where", fits, noisy, op("Mul", beyond, op("Sign", op("Add", exact.total, 1e-30))))


def _noise(op: EmitOp, total: Any, spread: Any, eps: float, seed: Any) -> Any:
    """Hashes the digits that half drops.

    The noise is the same in each run, and zero for an exact sum.
    """
    shifted = op("Mul", total, eps * 2**23 + 1)  # Veltkamp's way to split a float.
    dropped = op("Sub", total, op("Sub", shifted, op("Sub", shifted, total)))
    angle = op("Div", op("Mul", dropped, op("Mul", seed, 1e4)), spread)
    return op("Mul", op("Mul", spread, math.sqrt(2)), op("Sin", angle))


def _shrinkage(op: EmitOp, exact: Sum, squared: Any, order: Order, eps: float) -> Any:
    """Returns the factor by which a half sum falls short.

    Terms of one sign are lost as the total nears ``2 / eps`` times their size, the small first.

    The two constants are fitted to sums of equal terms, and of five uneven distributions.
    """
    length = op("Div", squared, op("Add", exact.squares, 1e-36))  # In terms of the usual size.
    unit = eps / 2 / (order.lanes * order.block)
    alike = length
    if exact.agreement is not None:  # A few large weights hide the many small ones from `length`.
        even = op("Mul", exact.terms, exact.agreement)
        alike = op("Max", length, op("Sqrt", op("Mul", length, even)))
    unevenness = op("Mul", alike, op("Relu", op("Sub", exact.terms, length)))
    gradual = op("Sqrt", op("Add", op("Mul", unevenness, unit**2 / 4.5), 1))
    return op("Max", gradual, op("Mul", length, unit / 1.2))
