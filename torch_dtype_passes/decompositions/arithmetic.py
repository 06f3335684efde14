"""Elementwise arithmetic with coefficients, and elementwise ops that ONNX lacks."""

import math
from typing import Any

import torch
from torch import Tensor

from ..rules.lattice import FLOATS, INTEGERS, INTEGRAL, convert_number
from ..rules.schemas import aten
from .registry import DOUBLE, NOT_FLOAT32, Operand, as_tensor, as_tensors, corrects, decomposes

_NUMERIC = FLOATS | INTEGERS


def _has_alpha(arguments: Any) -> bool:
    alpha = arguments.get("alpha", 1)
    return not isinstance(alpha, int | float) or alpha != 1


def _scaled(value: Operand, alpha: Operand, like: Tensor) -> Operand:
    if not isinstance(alpha, int | float):
        return as_tensor(value, like) * alpha
    return value if alpha == 1 else value * convert_number(alpha, like.dtype)


@decomposes(aten.add, dtypes=_NUMERIC, when=_has_alpha)
def add(a: Operand, b: Operand, alpha: Operand) -> Tensor:
    return torch.add(a, _scaled(b, alpha, as_tensors(a, b)[0]))


@decomposes(aten.sub, aten.subtract, dtypes=_NUMERIC, when=_has_alpha)
def sub(a: Operand, b: Operand, alpha: Operand) -> Tensor:
    return torch.sub(a, _scaled(b, alpha, as_tensors(a, b)[0]))


@decomposes(aten.rsub, dtypes=_NUMERIC)
def rsub(a: Tensor, b: Operand, alpha: Operand) -> Tensor:
    return as_tensor(b, a) - _scaled(a, alpha, a)


def _coefficient(x: Tensor, value: Operand) -> Tensor:
    """Returns ``x * value``.

    Eager truncates the value for integers, but does not round it for half.
    """
    if not isinstance(value, int | float):
        return x * value
    return x if value == 1 else x * (value if x.is_floating_point() else int(value))


@decomposes(aten.addcmul, dtypes=NOT_FLOAT32 | INTEGERS)
def addcmul(x: Tensor, a: Tensor, b: Tensor, *, value: Operand) -> Tensor:
    return x + _coefficient(a, value) * b


@decomposes(aten.addcdiv, dtypes=NOT_FLOAT32)
def addcdiv(x: Tensor, a: Tensor, b: Tensor, *, value: Operand) -> Tensor:
    return x + _coefficient(a, value) / b


@decomposes(aten.lerp, dtypes=NOT_FLOAT32)
def lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    # Going from the nearer end is exact at both ends.
    share: Operand
    if isinstance(weight, int | float):
        origin, share = (start, weight) if abs(weight) < 0.5 else (end, weight - 1)
    else:
        weight = as_tensor(weight, start)
        is_near = weight.abs() < 0.5
        origin, share = torch.where(is_near, start, end), torch.where(is_near, weight, weight - 1)
    if start.dtype == torch.float16:  # The whole distance can overflow; half of it cannot.
        return origin + (end * 0.5 - start * 0.5) * (share * 2)
    return origin + (end - start) * share


def _has_coefficients(arguments: Any) -> bool:
    return arguments.get("alpha", 1) != 1 or arguments.get("beta", 1) != 1


def _accumulate(x: Tensor, product: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    scaled = _coefficient(product, alpha)
    return scaled if beta == 0 else _coefficient(x, beta) + scaled


@decomposes(
    aten.addmm.default, aten.addmv, aten.baddbmm.default, dtypes=DOUBLE, when=_has_coefficients
)
def addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    return _accumulate(x, torch.matmul(a, b), beta, alpha)


@decomposes(aten.addbmm, dtypes=DOUBLE, when=_has_coefficients)
def addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    return _accumulate(x, torch.matmul(a, b).sum(0), beta, alpha)


@decomposes(aten.addr, dtypes=NOT_FLOAT32 | INTEGERS)
def addr(x: Tensor, a: Tensor, b: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    return _accumulate(x, a.unsqueeze(1) * b, beta, alpha)


@decomposes(aten.ldexp, dtypes=FLOATS)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    two = as_tensor(2.0, x) if x.dtype in NOT_FLOAT32 else 2.0
    if exponent.is_floating_point():
        return x * torch.pow(two, exponent)
    # An integer scales exactly, though its power of two alone may overflow. Three normal factors
    # span any dtype's range. The largest step comes last, so that only it rounds.
    longest = -round(math.log2(torch.finfo(x.dtype).tiny))
    left, steps = exponent.to(torch.int32), []  # Eager wraps it so.
    for _ in range(3):
        steps.append(left.clamp(-longest, longest))
        left = left - steps[-1]
    for step in reversed(steps):
        x = x * torch.pow(two, step.to(x.dtype))
    return x


@corrects(aten.ldexp, dtypes=INTEGRAL)  # They stay integers unless the default dtype is float32.
def ldexp_of_integers(*_: Any) -> Tensor:
    raise NotImplementedError("torch.export records float32 where eager gives the default dtype")


@decomposes(aten.sgn)
def sgn(x: Tensor) -> Tensor:
    return x.sign()


@corrects(aten.heaviside, dtypes=FLOATS)
def heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return torch.where(x == 0, at_zero, torch.where(x > 0, as_tensor(1, x), 0))  # So NaN gives 0.


@decomposes(aten.float_power, dtypes=DOUBLE)
def float_power(base: Operand, exponent: Operand) -> Tensor:
    return torch.pow(*as_tensors(base, exponent))


@decomposes(aten.round.decimals, dtypes=FLOATS)
def round_decimals(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@decomposes(aten.fmax)
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(torch.logical_or(a >= b, b.isnan()), a, b)


@decomposes(aten.fmin)
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(torch.logical_or(a <= b, b.isnan()), a, b)


@decomposes(aten.hypot, dtypes=FLOATS)
def hypot(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.abs(), b.abs()
    high, low = torch.maximum(a, b), torch.minimum(a, b)
    ratio = torch.where(high == 0, high, low / high)  # At most 1, so its square cannot overflow.
    is_infinite = torch.logical_or(a == math.inf, b == math.inf)
    return torch.where(is_infinite, math.inf, high * (ratio * ratio + 1).sqrt())


@decomposes(aten.copysign, dtypes=FLOATS)
def copysign(magnitude: Tensor, sign: Operand) -> Tensor:
    # Multiplying keeps the sign of a zero, which onnxruntime's Where loses.
    is_negative = signbit(as_tensor(sign, magnitude))
    return magnitude.abs() * torch.where(is_negative, as_tensor(-1, magnitude), 1)


@decomposes(aten.signbit, dtypes=FLOATS)
def signbit(x: Tensor) -> Tensor:
    return torch.logical_or(x < 0, x.reciprocal() < 0)  # Only its reciprocal tells -0.0 from 0.0.


# The stock translations of these four convert to float32 first.


@decomposes(aten.isinf, dtypes=NOT_FLOAT32)
def isinf(x: Tensor) -> Tensor:
    return x.abs() == math.inf


@decomposes(aten.isfinite, dtypes=NOT_FLOAT32)
def isfinite(x: Tensor) -> Tensor:
    return x.abs() < math.inf


@decomposes(aten.isposinf, dtypes=NOT_FLOAT32)
def isposinf(x: Tensor) -> Tensor:
    return x == math.inf


@decomposes(aten.isneginf, dtypes=NOT_FLOAT32)
def isneginf(x: Tensor) -> Tensor:
    return x == -math.inf


@decomposes(aten.nan_to_num, dtypes=FLOATS)
def nan_to_num(x: Tensor, nan: float | None, high: float | None, low: float | None) -> Tensor:
    info = torch.finfo(x.dtype)
    result = torch.where(x.isnan(), nan or 0.0, x)
    result = torch.where(x == math.inf, info.max if high is None else high, result)
    return torch.where(x == -math.inf, info.min if low is None else low, result)
