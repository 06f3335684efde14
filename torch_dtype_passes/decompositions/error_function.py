"""The tails of the normal distribution, where ``1 - erf(x)`` has no digits left."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from ..rules.lattice import FLOATS
from ..rules.schemas import aten
from .registry import decomposes

_CENTRE = 3.75  # `(x - c) / (x + c)` maps the positive numbers to a range that a polynomial covers.


def _exact_erfcx(x: float) -> float:
    if x < 2:
        return math.exp(x * x) * math.erfc(x)
    fraction = x
    for k in range(200, 0, -1):
        fraction = x + k / 2 / fraction
    return 1 / (math.sqrt(math.pi) * fraction)


@functools.cache
def _coefficients(degree: int) -> list[float]:
    """Of ``(1 + 2x) * erfcx(x)``, which stays near 1. The highest power comes first."""

    def smooth(t: float) -> float:
        x = _CENTRE * (1 + t) / (1 - t)
        return (1 + 2 * x) * _exact_erfcx(x)

    chebyshev = np.polynomial.chebyshev
    series = chebyshev.chebinterpolate(np.vectorize(smooth), degree)
    return [float(c) for c in chebyshev.cheb2poly(series)[::-1]]


def _scaled_tail(size: Tensor) -> Tensor:
    """``erfcx`` of numbers that are not negative."""
    t = 1 - 2 * _CENTRE / (size + _CENTRE)
    first, second, *rest = _coefficients(22 if size.dtype == torch.float64 else 10)
    total = t * first + second
    for coefficient in rest:
        total = total * t + coefficient
    return total * 0.5 / (size + 0.5)


@decomposes(aten.special_erfcx, dtypes=FLOATS)
def erfcx(x: Tensor) -> Tensor:
    tail = _scaled_tail(x.abs())
    return torch.where(x < 0, (x * x).exp() * 2 - tail, tail)


@decomposes(aten.erfc, aten.special_erfc, dtypes=FLOATS)
def erfc(x: Tensor) -> Tensor:
    tail = _scaled_tail(x.abs()) * (-x * x).exp()
    return torch.where(x < 0, 2 - tail, tail)


@decomposes(aten.special_log_ndtr, dtypes=FLOATS)
def log_ndtr(x: Tensor) -> Tensor:
    tail, exponent = _scaled_tail(x.abs() * math.sqrt(0.5)) * 0.5, x * x * -0.5
    return torch.where(x < 0, tail.log() + exponent, (-tail * exponent.exp()).log1p())
