"""Division that rounds, and its remainders, exact to the last digit."""

from typing import Any

import torch
from torch import Tensor

from ..rules.lattice import FLOATS, HALVES
from ..rules.schemas import aten
from .registry import Operand, as_tensors, decomposes


def _opposes(remainder: Tensor, divisor: Tensor) -> Tensor:
    """Marks where rounding down and rounding toward zero give different quotients."""
    return torch.logical_and(remainder != 0, torch.logical_xor(remainder < 0, divisor < 0))


@decomposes(aten.floor_divide, dtypes=FLOATS)
def floor_divide(a: Operand, b: Operand) -> Tensor:
    # `floor(a / b)` is one too high where the quotient rounds up to an integer: 1.0 // 0.1 is 9.
    a, b = as_tensors(a, b)
    rest = torch.fmod(a, b)
    quotient = ((a - rest) / b).round()
    return torch.where(b == 0, a / b, torch.where(_opposes(rest, b), quotient - 1, quotient))


_WITH_MODE = (
    aten.div.Tensor_mode,
    aten.div.Scalar_mode,
    aten.divide.Tensor_mode,
    aten.divide.Scalar_mode,
)


def _truncates(arguments: Any) -> bool:
    return bool(arguments["rounding_mode"] == "trunc")


@decomposes(*_WITH_MODE)
@decomposes(*_WITH_MODE, dtypes=HALVES, when=_truncates, rounds_each_step=True)
def div(a: Operand, b: Operand, *, rounding_mode: str | None) -> Tensor:
    a, b = as_tensors(a, b)
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return torch.floor_divide(a, b)
    if a.is_floating_point():
        return (a / b).trunc()
    floor = torch.floor_divide(a, b)
    return torch.where(torch.logical_and(floor < 0, floor * b != a), floor + 1, floor)


@decomposes(aten.remainder, dtypes=FLOATS)
def remainder(a: Operand, b: Operand) -> Tensor:
    a, b = as_tensors(a, b)
    rest = torch.fmod(a, b)
    return torch.where(_opposes(rest, b), rest + b, rest)


@decomposes(aten.fmod, dtypes={torch.int64})
def fmod(a: Operand, b: Operand) -> Tensor:
    # onnxruntime takes an integer fmod through float64.
    a, b = as_tensors(a, b)
    rest = torch.remainder(a, b)
    return torch.where(_opposes(rest, a), rest - b, rest)
