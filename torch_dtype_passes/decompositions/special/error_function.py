"""The inverse of ``erf``, and its tails, where ``1 - erf(x)`` has no digits left."""

import math

import torch
from torch import Tensor

from ...rules.lattice import FLOATS
from ...rules.schemas import aten
from ..registry import decomposes
from .polynomials import approximation


def _scaled_tail(size: Tensor) -> Tensor:
    """Returns ``erfcx`` of numbers that are not negative. Times ``1 + 2x`` it stays near 1."""
    return approximation("erfcx", (size + 3.75).reciprocal()) * 0.5 / (size + 0.5)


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


def _inverse(x: Tensor, rest: Tensor) -> Tensor:
    """Computes the inverse of ``erf``.

    ``rest`` is ``1 - x²``, which the caller can compute without cancellation.
    """
    depth = -rest.log()
    root = depth.sqrt()
    tail = approximation("erfinv_tail", root.rsqrt()) * root
    ratio = torch.where(depth < 5, approximation("erfinv_centre", depth), tail)
    return x * torch.where(rest == 0, math.inf, ratio)


@decomposes(aten.erfinv, aten.special_erfinv, dtypes=FLOATS)
def erfinv(x: Tensor) -> Tensor:
    return _inverse(x, (1 - x) * (1 + x))


@decomposes(aten.special_ndtri, dtypes=FLOATS)
def ndtri(p: Tensor) -> Tensor:
    return _inverse(p * 2 - 1, p * 4 * (1 - p)) * math.sqrt(2)
