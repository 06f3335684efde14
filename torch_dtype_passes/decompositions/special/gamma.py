"""The logarithm of the gamma function, and its derivatives.

The formulas are those of NIST's Digital Library of Mathematical Functions, cited by number.
"""

import math

import torch
from torch import Tensor

from ...rules.lattice import FLOATS
from ...rules.schemas import aten
from ..registry import decomposes
from .polynomials import approximation, polynomial

# The Bernoulli numbers by their index (24.2.1). From 8 on, these terms give all of float64.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_LARGE = 8


def _series(x: Tensor, factor: dict[int, float]) -> Tensor:
    """Returns the sum of ``factor[n] * B(n) / x ** (n - 2)``."""
    return polynomial([factor[n] * _BERNOULLI[n] for n in reversed(factor)], (x * x).reciprocal())


def _orders(x: Tensor) -> list[int]:
    return list(_BERNOULLI)[: None if x.dtype == torch.float64 else 3]


def _sine_of_pi_times(x: Tensor) -> Tensor:
    """Computes ``sin(pi * x)`` for ``x`` within a half of zero.

    A GPU's own sine may have no correct digit near there.
    """
    return x * approximation("sine", x * x)


def _shifted(x: Tensor, count: int) -> Tensor:
    """Returns ``x``, ``x + 1`` and so on, along a new last axis."""
    return x.unsqueeze(-1) + torch.arange(count, device=x.device).to(x.dtype)


@decomposes(aten.lgamma, aten.special_gammaln, dtypes=FLOATS)
def lgamma(x: Tensor) -> Tensor:
    size = x.abs()
    logarithm, is_small = size.log(), size < 1
    # The zeros at 1 and 2 are factors, so that digits are left near them. Below 1, by 5.5.1.
    quotient = approximation("lgamma", (torch.where(is_small, size + 1, size) + 3).reciprocal())
    near = (size - 1) * torch.where(is_small, size, size - 2) * quotient
    near = torch.where(is_small, near - logarithm, near)
    tail = _series(size, {n: 1 / (n * (n - 1)) for n in _orders(x)}) / size  # 5.11.1
    far = (size - 0.5) * (logarithm - 1) + (math.log(math.tau) - 1) / 2 + tail
    positive = torch.where(size < _LARGE, near, far)
    sine = _sine_of_pi_times((size - size.round()).abs())
    reflected = -(sine / math.pi).log() - logarithm - positive  # 5.5.3
    return torch.where(x < 0, torch.where(size == math.inf, size, reflected), positive)


@decomposes(aten.digamma, aten.special_digamma, aten.special_psi, dtypes=FLOATS)
def digamma(x: Tensor) -> Tensor:
    start = torch.where(x < 0, 1 - x, x)
    far = start + _LARGE
    tail = _series(far, {n: 1 / n for n in _orders(x)}) / (far * far)  # 5.11.2
    steps = start.reciprocal() + _shifted(start + 1, _LARGE - 1).reciprocal().sum(-1)  # 5.5.2
    positive = far.log() - 0.5 / far - tail - steps
    offset = x - x.round()
    cotangent = _sine_of_pi_times(0.5 - offset.abs()) / _sine_of_pi_times(offset)
    reflected = torch.where(offset == 0, math.nan, positive - math.pi * cotangent)  # 5.5.4
    return torch.where(x < 0, reflected, positive)


def _trigamma(x: Tensor) -> Tensor:
    """Computes the trigamma function by DLMF 5.15.8 and 5.15.6.

    Eager stops at these terms and takes this sine, in float64 too.
    """
    start = torch.where(x < 0.5, 1 - x, x)
    far = start + 6
    tail = (1 + 0.5 / far + _series(far, dict.fromkeys((2, 4, 6), 1.0)) / (far * far)) / far
    positive = _shifted(start, 6).pow(-2).sum(-1) + tail
    return torch.where(x < 0.5, (math.pi / (x * math.pi).sin()).pow(2) - positive, positive)


def _scaled_zeta(n: int, x: Tensor) -> Tensor:
    """Sums ``n! * (x + k) ** -(n + 1)`` over all k, for a positive ``x`` (5.15.9)."""
    count = _LARGE + 2 * n  # The higher the derivative, the later its series is good.
    far = x + count
    # The factorial is inside the power, where it keeps the terms in range.
    root = math.exp(math.lgamma(n + 1) / (n + 1))
    factors = {k: math.comb(n + k - 1, k - 1) / k for k in _orders(x)}
    tail = (root / far).pow(n) * root * (1 / n + 0.5 / far + _series(far, factors) / (far * far))
    return (root / _shifted(x, count)).pow(n + 1).sum(-1) + tail


@decomposes(aten.polygamma, aten.special_polygamma, dtypes=FLOATS)
def polygamma(n: int, x: Tensor) -> Tensor:
    if n < 2:
        return _trigamma(x) if n else digamma(x)
    # Of a negative number's terms, those left of zero are a difference of two more such sums.
    right = torch.where(x < 0, x - x.floor(), x)
    positive, left, beyond = _scaled_zeta(
        n, torch.stack([right, x.floor() + 1 - x, 1 - x])
    ).unbind()
    sign = 1 if n % 2 else -1
    total = torch.where(x < 0, positive + left * sign - beyond * sign, positive)
    total = torch.where(right == 0, math.inf, total) * sign
    return torch.where(x == math.inf, math.nan, total)  # As in eager, though the limit is 0.


@decomposes(aten.mvlgamma, aten.special_multigammaln, dtypes=FLOATS)
def multivariate_lgamma(x: Tensor, count: int) -> Tensor:
    shifts = torch.arange(count, dtype=x.dtype, device=x.device) / 2
    return (x.unsqueeze(-1) - shifts).lgamma().sum(-1) + count * (count - 1) * math.log(math.pi) / 4
