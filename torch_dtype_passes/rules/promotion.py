"""Applying a rule to a call: the promoted dtype and the results' dtypes."""

from collections.abc import Iterator
from typing import Any

import torch

from .lattice import ARITHMETIC, INTEGRAL, Rank, result_type
from .rule import Arguments, Result, Rule


def requested_dtype(arguments: Arguments) -> torch.dtype | None:
    """Returns the dtype that the call asks for, as in ``x.sum(dtype=torch.float32)``."""
    dtype = arguments.get("dtype")
    return dtype if isinstance(dtype, torch.dtype) else None


def is_single(value: Any) -> bool:
    """Whether ``value`` is a number, or a tensor that always has one element."""
    return not isinstance(value, torch.Tensor) or all(
        type(n) is int and n == 1 for n in value.shape
    )


def _ranked(value: Any, default: torch.dtype) -> Iterator[tuple[Rank, torch.dtype]]:
    if isinstance(value, torch.Tensor):
        yield Rank.DIMENSIONED if value.ndim else Rank.ZERO_DIM, value.dtype
    elif isinstance(value, list | tuple):
        # In `cat` and `stack`, a 0-dim tensor ranks like any other.
        yield from ((Rank.DIMENSIONED, tensor.dtype) for tensor in value)
    elif isinstance(value, bool | torch.SymBool):
        yield Rank.SCALAR, torch.bool
    elif isinstance(value, int | torch.SymInt):
        yield Rank.SCALAR, torch.int64
    elif isinstance(value, float | torch.SymFloat):
        yield Rank.SCALAR, default
    elif isinstance(value, complex):
        yield Rank.SCALAR, default.to_complex()


def promoted_dtype(rule: Rule, arguments: Arguments, default: torch.dtype) -> torch.dtype | None:
    """Returns the dtype that the operands are converted to, or None if the rule cannot tell."""
    if requested := requested_dtype(arguments):
        return requested
    operands = [pair for name in rule.operands for pair in _ranked(arguments.get(name), default)]
    dtypes = {dtype for _, dtype in operands}
    if not operands or (len(dtypes) > 1 and not dtypes <= ARITHMETIC):
        return None
    dtype = dtypes.pop() if len(dtypes) == 1 else result_type(operands)
    if rule.promotion == "double":
        return torch.complex128 if dtype.is_complex else torch.float64
    if rule.promotion == "int_to_float" and dtype in ARITHMETIC:
        return dtype if dtype.is_floating_point or dtype.is_complex else default
    if rule.promotion == "int_to_long" and dtype in INTEGRAL:
        return torch.int64
    if rule.promotion == "bool_to_long" and dtype == torch.bool:
        return torch.int64
    return dtype


def result_dtypes(
    rule: Rule, arguments: Arguments, promoted: torch.dtype, count: int
) -> tuple[torch.dtype | None, ...]:
    """Returns the dtype of each of ``count`` outputs; None where only the recorded value tells."""

    def dtype_of(result: Result) -> torch.dtype | None:
        match result:
            case "same":
                return promoted
            case "real":
                return promoted.to_real()
            case "complex":
                return promoted.to_complex()
            case "truth":
                return torch.uint8 if promoted == torch.uint8 else torch.bool
            case "first":
                return arguments[rule.operands[0]].dtype
            case "recorded":
                return None
        return getattr(torch, result)

    return tuple(dtype_of(rule.results[min(i, len(rule.results) - 1)]) for i in range(count))
