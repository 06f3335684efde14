"""Reading symbolic sizes."""

import math
from typing import Any

import sympy
import torch

from .tracing_lock import TRACING_LOCK


def expression(number: Any) -> Any:
    """Returns a hashable stand-in for a number that may be symbolic."""
    symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    return number.node.expr if symbolic else number


def example_size(size: Any) -> int | None:
    """Returns a size at the example inputs, or None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def bounds(number: Any) -> tuple[float, float]:
    """Returns the range that export proved for a symbolic number. A plain one is its own range."""
    if isinstance(number, int | float):
        return number, number
    try:
        with TRACING_LOCK:
            proved = number.node.shape_env.bound_sympy(number.node.expr)
        return float(proved.lower), float(proved.upper)
    except (AssertionError, KeyError, NotImplementedError, TypeError, ValueError):
        return -math.inf, math.inf


def may_be_empty(size: Any) -> bool:
    """Whether a size is 0, or data can make it so. Export takes other sizes for positive."""
    return example_size(size) in (0, None) and bounds(size)[0] <= 0


def is_never_negative(number: Any) -> bool:
    return bounds(number)[0] >= 0


def is_multiple(size: Any, of: Any) -> bool:
    """Whether one size is a fixed whole number of times the other, whatever they are."""
    return bool((sympy.sympify(expression(size)) / expression(of)).is_Integer)
