"""How dtypes relate: promotion, lossless casts, and which numbers a dtype holds."""

import functools
import math
import struct
from collections.abc import Iterable
from enum import IntEnum

import torch

HALVES = frozenset({torch.float16, torch.bfloat16})
FLOATS = HALVES | {torch.float32, torch.float64}
COMPLEX = frozenset({torch.complex32, torch.complex64, torch.complex128})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
INTEGRAL = INTEGERS | {torch.bool}
_UNSIGNED = frozenset({torch.uint16, torch.uint32, torch.uint64})
# Everything else (float8, float4, quantized, bits) only stores values and is never promoted.
ARITHMETIC = INTEGRAL | _UNSIGNED | FLOATS | COMPLEX


class Rank(IntEnum):
    """How much an operand counts in promotion.

    A lower rank counts only if it is of a higher kind: ``half * 2.0`` is half, but ``int * 2.0`` is
    float32.
    """

    SCALAR = 0
    ZERO_DIM = 1
    DIMENSIONED = 2


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def narrowest(*dtypes: torch.dtype | None) -> torch.dtype:
    """Returns the float among them that rounds the most, or float64 if there is none."""
    floats = (dtype for dtype in dtypes if dtype is not None and dtype in FLOATS)
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


_join = functools.cache(torch.promote_types)


def result_type(operands: Iterable[tuple[Rank, torch.dtype]]) -> torch.dtype:
    """Computes ``torch.result_type`` for any number of operands, from ranks and dtypes alone."""
    by_rank: dict[Rank, torch.dtype] = {}
    for rank, dtype in operands:
        by_rank[rank] = _join(by_rank[rank], dtype) if rank in by_rank else dtype
    result, *stronger = (by_rank[rank] for rank in sorted(by_rank))
    for dtype in stronger:
        if _kind(dtype) >= _kind(result):
            result = dtype
        elif dtype.is_floating_point:
            result = dtype.to_complex()
    return result


def _integer_range(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def largest(dtype: torch.dtype) -> float:
    """Returns the largest finite value of a dtype."""
    return torch.finfo(dtype).max if _kind(dtype) >= 2 else _integer_range(dtype)[1]


@functools.cache
def is_lossless(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether every value of ``source`` is also a value of ``target``."""
    if source == target:
        return True
    if not {source, target} <= ARITHMETIC or _kind(source) > _kind(target):
        return False
    if _kind(source) >= 2:
        narrow, wide = torch.finfo(source), torch.finfo(target)
        return wide.eps <= narrow.eps and wide.max >= narrow.max
    low, high = _integer_range(source)
    if _kind(target) >= 2:
        return max(-low, high) <= 2 / torch.finfo(target).eps
    return _integer_range(target)[0] <= low and high <= _integer_range(target)[1]


def holds(dtype: torch.dtype, number: float) -> bool:
    """Whether a float dtype keeps ``number`` to full precision: no overflow, nothing subnormal."""
    info = torch.finfo(dtype)
    return number == 0 or not math.isfinite(number) or info.tiny <= abs(number) <= info.max


def convert_number(number: bool | int | float, dtype: torch.dtype) -> bool | int | float:
    """Returns the value that eager gets when it converts a Python number to a real ``dtype``."""
    if dtype == torch.bool:
        return bool(number)
    if not dtype.is_floating_point:
        low, high = _integer_range(dtype)
        return (int(number) - low) % (high - low + 1) + low
    if dtype == torch.float64 or not math.isfinite(number):
        return float(number)
    try:
        single = struct.pack("<f", number)  # Eager reaches both halves through float32.
        if dtype == torch.bfloat16:
            (bits,) = struct.unpack("<I", single)
            single = struct.pack("<I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000)
        (rounded,) = struct.unpack("<f", single)
        if dtype == torch.float16:
            (rounded,) = struct.unpack("<e", struct.pack("<e", rounded))
    except OverflowError:
        return math.copysign(math.inf, number)
    return float(rounded)
