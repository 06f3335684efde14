"""Deciding the dtype that a call runs in, and why."""

from dataclasses import dataclass
from typing import Any

import torch

from ..compat.symbols import bounds
from ..formats.keys import Reason
from .lattice import ARITHMETIC, HALVES, holds, is_lossless, largest
from .promotion import is_single, promoted_dtype, requested_dtype, result_dtypes
from .rule import Arguments, Rule


@dataclass(frozen=True)
class Plan:
    """The dtype that one call runs in, and the reason.

    Operands go to ``promoted`` as in eager, then to ``compute`` for ``reason``. Results come back
    to the dtypes in ``results``.
    """

    rule: Rule
    promoted: torch.dtype
    compute: torch.dtype
    reason: Reason
    results: tuple[torch.dtype | None, ...]

    @property
    def converted(self) -> tuple[str, ...]:
        """Returns the arguments that take the compute dtype."""
        if self.rule.promotion == "none" or self.promoted not in ARITHMETIC:
            return ()
        return self.rule.operands + self.rule.followers

    def skips_rounding(self, name: str, arguments: Arguments) -> bool:
        """Whether an argument goes straight to the compute dtype, as it does in eager."""
        return name in self.rule.unrounded and _is_unrounded(arguments[name], arguments)


def plan_call(
    rule: Rule,
    arguments: Arguments,
    outputs: int = 1,
    *,
    opmath: bool = False,
    safety: bool = True,
    default: torch.dtype | None = None,
) -> Plan | None:
    """Returns the plan for a call, or None if the rule cannot tell its dtype."""
    if rule.variant is not None:
        rule = rule.variant(rule, arguments)
    promoted = promoted_dtype(rule, arguments, default or torch.get_default_dtype())
    if promoted is None:
        return None
    results = result_dtypes(rule, arguments, promoted, outputs)
    if promoted in HALVES and rule.promotion != "none" and rule.widens:
        if opmath:
            return Plan(rule, promoted, torch.float32, "opmath", results)
        if safety and is_unsafe(rule, arguments, promoted):
            return Plan(rule, promoted, torch.float32, "safety", results)
    return Plan(rule, promoted, promoted, "promotion", results)


def is_unsafe(rule: Rule, arguments: Arguments, half: torch.dtype) -> bool:
    """Whether computing in ``half`` can be wrong by more than rounding."""
    if rule.hazard and (rule.hazard != "overflow" or half == torch.float16):
        return True
    values = (arguments.get(name) for name in rule.unrounded)
    return any(_is_unrounded(value, arguments) and not fits(value, half) for value in values)


def _is_unrounded(value: Any, arguments: Arguments) -> bool:
    # Eager's scalar path takes any one-element tensor, and `mean(dtype=)` sums before it rounds.
    return is_single(value) or requested_dtype(arguments) is not None


def fits(value: Any, half: torch.dtype) -> bool:
    """Whether ``half`` has the range for everything that ``value`` can be."""
    if isinstance(value, int | float):
        return holds(half, value)
    if half == torch.bfloat16:  # It has the range of float32.
        return True
    if isinstance(value, torch.Tensor):
        if (
            type(value) in (torch.Tensor, torch.nn.Parameter)
            and is_single(value)
            and not value.is_meta
        ):
            return holds(half, value.item())
        return is_lossless(value.dtype, half) or largest(value.dtype) <= largest(half)
    if isinstance(value, torch.SymInt | torch.SymFloat):
        low, high = bounds(value)
        smallest = 1 if isinstance(value, torch.SymInt) else max(low, -high)
        return torch.finfo(half).tiny <= smallest and max(-low, high) <= largest(half)
    return True
