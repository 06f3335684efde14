"""``view(dtype)`` and its kin as arithmetic, since ONNX cannot reinterpret bits before opset 26.

A value's bits are held in an int64 on the way. Every NaN comes out as the same NaN.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..rules.lattice import FLOATS, INTEGRAL, convert_number, dtype_name
from ..rules.schemas import aten
from .registry import as_tensor, corrects

_FLOAT8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})
_VIEWABLE = INTEGRAL | FLOATS | _FLOAT8 | {torch.uint16, torch.uint32, torch.uint64}


@dataclass(frozen=True)
class _Format:
    """A sign bit, then the exponent, then the fraction."""

    fraction_bits: int
    exponent_bits: int
    lowest_power: int  # That of the smallest normal number.
    has_infinity: bool
    work: torch.dtype  # Holds each of its values.

    @staticmethod
    def of(dtype: torch.dtype) -> "_Format":
        info = torch.finfo(dtype)
        fraction = -int(math.log2(info.eps))
        work = torch.float64 if dtype == torch.float64 else torch.float32
        return _Format(
            fraction,
            info.bits - 1 - fraction,
            int(math.log2(info.tiny)),
            dtype != torch.float8_e4m3fn,
            work,
        )

    @property
    def infinity(self) -> int:
        return (2**self.exponent_bits - 1) << self.fraction_bits

    @property
    def sign(self) -> int:
        return int(convert_number(1 << self.exponent_bits + self.fraction_bits, torch.int64))


def _decoded(bits: Tensor, dtype: torch.dtype) -> Tensor:
    form = _Format.of(dtype)
    size = bits & (form.infinity + 2**form.fraction_bits - 1)
    above_lowest = (size // 2**form.fraction_bits - 1).clamp_min(0)
    digits = (size - above_lowest * 2**form.fraction_bits).to(form.work)
    value = digits * 2.0**-form.fraction_bits * 2.0**form.lowest_power
    for bit in range(form.exponent_bits):  # Unlike Pow, multiplying by a power of two is exact.
        factor = as_tensor(2.0 ** (2**bit // 2), value)
        scaled = value * factor * factor if bit else value * 2
        value = torch.where(above_lowest & 2**bit != 0, scaled, value)
    if form.has_infinity:
        value = torch.where(size == form.infinity, math.inf, value)
    is_nan = size > form.infinity if form.has_infinity else size == 0x7F
    value = torch.where(is_nan, math.nan, value)
    return (value * torch.where(bits & form.sign != 0, as_tensor(-1, value), 1)).to(dtype)


def _encoded(x: Tensor) -> Tensor:
    form = _Format.of(x.dtype)
    x = x.to(form.work)
    size, above_lowest = x.abs(), torch.zeros_like(x, dtype=torch.int64)
    for bit in reversed(range(form.exponent_bits)):
        factor = 2.0 ** -(2**bit // 2)
        is_above = size >= 2.0 ** (form.lowest_power + 2**bit)
        size = torch.where(is_above, size * factor * factor if bit else size * 0.5, size)
        above_lowest = torch.where(is_above, above_lowest + 2**bit, above_lowest)
    digits = (size * 2.0**-form.lowest_power * 2.0**form.fraction_bits).nan_to_num(0, 0).long()
    bits = torch.where(x.isinf(), form.infinity, above_lowest * 2**form.fraction_bits + digits)
    nan = form.infinity + 2 ** (form.fraction_bits - 1) if form.has_infinity else 0x7F
    return torch.where(x.isnan(), nan, bits) + torch.where(x.signbit(), form.sign, 0)


def _regrouped(bits: Tensor, old: int, new: int) -> Tensor:
    """Splits or joins the last axis's values, from ``old`` bits each to ``new``. Low bits first."""
    if new < old:
        parts = [(bits >> shift) & (2**new - 1) for shift in range(0, old, new)]
        return torch.stack(parts, -1).flatten(-2)
    if new > old:
        first, *rest = (bits & (2**old - 1)).unflatten(-1, (-1, new // old)).unbind(-1)
        return sum((part << old * i for i, part in enumerate(rest, 1)), first)
    return bits


@corrects(aten.view.dtype, dtypes=_VIEWABLE)
def view(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x.clone()
    if x.dtype not in _VIEWABLE:
        raise NotImplementedError(f"the bits of {dtype_name(x.dtype)} cannot be read in ONNX")
    bits = _encoded(x) if x.is_floating_point() else x.long()
    bits = _regrouped(bits, 8 * x.itemsize, 8 * dtype.itemsize)
    return _decoded(bits, dtype) if dtype.is_floating_point else bits.to(dtype)


@corrects(aten.nextafter, dtypes=FLOATS)
def nextafter(x: Tensor, towards: Tensor) -> Tensor:
    """The bits of a float's size count up through all of its values."""
    grows = torch.logical_or(x == 0, (towards > x) == (x > 0))
    size = _decoded(_encoded(x.abs()) + torch.where(grows, 1, -1), x.dtype)
    result = torch.where(x == towards, towards, size.copysign(torch.where(x == 0, towards, x)))
    return torch.where(torch.logical_or(x.isnan(), towards.isnan()), math.nan, result)


@corrects(aten.frexp.Tensor, dtypes=FLOATS)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    form = _Format.of(x.dtype)
    step, is_subnormal = 2**form.fraction_bits, x.abs() < 2.0**form.lowest_power
    bits = _encoded(torch.where(is_subnormal, x * step, x).abs())
    exponent = bits // step + form.lowest_power - torch.where(is_subnormal, form.fraction_bits, 0)
    mantissa = ((bits % step + step).to(x.dtype) / (2 * step)).copysign(x)
    is_number = torch.logical_and(x != 0, x.isfinite())
    return torch.where(is_number, mantissa, x), torch.where(is_number, exponent, 0).int()
