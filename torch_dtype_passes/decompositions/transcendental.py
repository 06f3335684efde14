"""Logarithms and exponentials whose stock translation overflows, cancels or rounds constants."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..rules.lattice import FLOATS
from ..rules.schemas import aten
from .registry import DOUBLE, as_tensor, corrects, decomposes


@decomposes(aten.log1p, aten.special_log1p, dtypes=FLOATS)
def log1p(x: Tensor) -> Tensor:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded  # What rounding `x + 1` took off the logarithm.
    return rounded.log() + torch.where(lost.isnan(), 0, lost)


@decomposes(aten.expm1, aten.special_expm1, dtypes=FLOATS)
def expm1(x: Tensor) -> Tensor:
    exp = x.exp()
    return torch.where(x.abs() < 1, (x * 0.5).tanh() * (exp + 1), exp - 1)


def _log_add(a: Tensor, b: Tensor, correction: Callable[[Tensor], Tensor]) -> Tensor:
    gap = torch.where(a == b, 0, (a - b).abs())  # Equal infinities have no difference.
    return torch.maximum(a, b) + correction(-gap)


@decomposes(aten.logaddexp, dtypes=FLOATS)
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return _log_add(a, b, lambda gap: gap.exp().log1p())


@decomposes(aten.logaddexp2, dtypes=FLOATS)
def logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    return _log_add(a, b, lambda gap: gap.exp2().log1p() / math.log(2))


@decomposes(aten.log2, dtypes=DOUBLE)
def log2(x: Tensor) -> Tensor:
    return x.log() / math.log(2)


@decomposes(aten.log10, dtypes=DOUBLE)
def log10(x: Tensor) -> Tensor:
    return x.log() / math.log(10)


@decomposes(aten.exp2, aten.special_exp2, dtypes=DOUBLE)
def exp2(x: Tensor) -> Tensor:
    return torch.pow(as_tensor(2.0, x), x)


@decomposes(aten.deg2rad, dtypes=DOUBLE)
def deg2rad(x: Tensor) -> Tensor:
    return x * (math.pi / 180)


@decomposes(aten.rad2deg, dtypes=DOUBLE)
def rad2deg(x: Tensor) -> Tensor:
    return x * (180 / math.pi)


@decomposes(aten.sinc, aten.special_sinc, dtypes=DOUBLE)
def sinc(x: Tensor) -> Tensor:
    angle = x * math.pi
    return torch.where(x == 0, 1, angle.sin() / angle)


@corrects(aten.special_spherical_bessel_j0, dtypes=FLOATS)
def spherical_bessel_j0(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x))


@decomposes(aten.sigmoid, aten.special_expit, dtypes=DOUBLE)
def sigmoid(x: Tensor) -> Tensor:
    return ((-x).exp() + 1).reciprocal()  # onnxruntime's kernel is 0 below 1e-16.


@decomposes(aten.atan2, aten.arctan2, dtypes=FLOATS)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    # The stock translation is wrong on the axes, which is where integers often land.
    is_diagonal = y.abs() == x.abs()  # 0 / 0 and inf / inf have no quotient.
    angle = torch.where(is_diagonal, y.abs().sign(), (y / x).abs()).atan()
    return torch.where(x.signbit(), math.pi - angle, angle).copysign(y)


# The stock translations of these two turn NaN into a number.


@corrects(aten.angle, dtypes=FLOATS)
def angle(x: Tensor) -> Tensor:
    return torch.where(x < 0, math.pi, torch.where(x.isnan(), x, 0))


@corrects(aten.logit, aten.special_logit, dtypes=FLOATS, when=lambda call: bool(call.get("eps")))
def logit(x: Tensor, eps: float) -> Tensor:
    return x.clamp(eps, 1 - eps).logit()
