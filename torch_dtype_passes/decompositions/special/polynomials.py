"""The polynomials that stand in for special functions. `scripts/coefficients.py` fits them."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

TABLE = Path(__file__).with_name("coefficients.json")


@functools.cache
def _table() -> Any:
    return json.loads(TABLE.read_bytes())


def polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """Evaluates a polynomial by Horner's rule. The highest power comes first."""
    first, second, *rest = coefficients
    total = x * first + second
    for coefficient in rest:
        total = total * x + coefficient
    return total


def approximation(name: str, x: Tensor) -> Tensor:
    """Returns a function of the table, to the precision of ``x``.

    Outside its interval it means nothing.
    """
    row = _table()[name]
    low, high = row["interval"]
    coefficients = row["float64" if x.dtype == torch.float64 else "float32"]
    return polynomial(coefficients, (x - (low + high) / 2) * (2 / (high - low)))
