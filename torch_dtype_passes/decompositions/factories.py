"""Fills, copies and ranges, whose numbers the stock translations round to float32 or to half."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..rules.lattice import HALVES, INTEGERS
from ..rules.schemas import aten
from .registry import DOUBLE, NOT_FLOAT32, Operand, as_tensor, corrects, decomposes, is_static


@decomposes(aten.full.default, dtypes=DOUBLE)
def full(size: Sequence[int], value: Operand, *, device: Any, **_: Any) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device=device).expand(size).clone()


@decomposes(aten.full_like, aten.fill.Scalar, dtypes=DOUBLE)
def full_like(x: Tensor, value: Operand, *, device: Any = None, **_: Any) -> Tensor:
    return full(x.shape, value, device=device or x.device)


@decomposes(aten.new_full, dtypes=DOUBLE)
def new_full(x: Tensor, size: Sequence[int], value: Operand, *, device: Any, **_: Any) -> Tensor:
    return full(size, value, device=device or x.device)


def has_same_shape(source: Operand, destination: Tensor) -> bool:
    # As text, since comparing symbolic sizes would add a guard.
    return str(getattr(source, "shape", None)) == str(destination.shape)


@decomposes(aten.copy.default, when=lambda call: not has_same_shape(call["src"], call["self"]))
def copy(x: Tensor, source: Operand, _: bool) -> Tensor:
    return as_tensor(source, x).expand(x.shape).clone()


@decomposes(aten.flip, when=lambda arguments: not arguments["self"].ndim)
def flip(x: Tensor, _: Sequence[int]) -> Tensor:
    return x.clone()  # The stock translation slices an axis that is not there.


def _ramp(start: Operand, step: Operand, count: int, dtype: torch.dtype, device: Any) -> Tensor:
    # Half cannot count past 2,048, and eager does not try to.
    wide = torch.float32 if dtype in HALVES else dtype
    return (torch.arange(count, device=device).to(wide) * step + start).to(dtype)


def _has_fractions(arguments: Any) -> bool:
    return any(isinstance(arguments.get(name), float) for name in ("start", "end", "step"))


def _start_end_and_step(limits: tuple[Operand, ...]) -> tuple[Operand, ...]:
    return (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]


# Range counts its elements in float32, where 1.1 - 0.1 is more than one step.
@corrects(aten.arange, dtypes={torch.float32}, when=_has_fractions)
@decomposes(aten.arange, dtypes=NOT_FLOAT32)
def arange(*limits: Operand, dtype: torch.dtype | None, device: Any, **_: Any) -> Tensor:
    dtype = dtype or torch.float32
    if all(isinstance(limit, int | torch.SymInt) for limit in limits):
        return torch.arange(*limits, device=device).to(dtype)
    start, end, step = _start_end_and_step(limits)
    return _ramp(start, step, math.ceil((end - start) / step), dtype, device)


# Before torch 2.14, an int64 range drops the fractions of its limits before it counts.
_COUNTS_WHOLE_LIMITS = torch.__version__ < "2.14"


@corrects(aten.arange, dtypes=INTEGERS, when=_has_fractions)
def integer_arange(*limits: Operand, dtype: torch.dtype, device: Any, **_: Any) -> Tensor:
    """Eager drops the fractions of the start and the step."""
    given = _start_end_and_step(limits)
    whole = [torch.sym_int(limit) for limit in given]
    start, end, step = whole if dtype == torch.int64 and _COUNTS_WHOLE_LIMITS else given
    count = math.ceil((end - start) / step)
    return (torch.arange(count, device=device) * whole[2] + whole[0]).to(dtype)


@decomposes(aten.linspace.default, dtypes=NOT_FLOAT32)
def linspace(
    start: Operand, end: Operand, steps: int, *, dtype: torch.dtype, device: Any, **_: Any
) -> Tensor:
    return _ramp(start, (end - start) / torch.sym_max(steps - 1, 1), steps, dtype, device)


def _has_one_step(arguments: Any) -> bool:
    return is_static(arguments["steps"], 1) and torch.is_tensor(arguments["start"])


@corrects(aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, dtypes=None, when=_has_one_step)
def one_linear_step(start: Tensor, *_: Any, dtype: torch.dtype | None, **__: Any) -> Tensor:
    """Gives a range of one step its axis, which stock leaves out."""
    return start.reshape(1).to(dtype or torch.get_default_dtype(), copy=True)


@corrects(aten.logspace.Tensor_Tensor, aten.logspace.Tensor_Scalar, dtypes=None, when=_has_one_step)
def one_geometric_step(
    start: Tensor, _: Any, __: int, base: float, *, dtype: torch.dtype | None, **___: Any
) -> Tensor:
    return torch.pow(base, start.reshape(1).double()).to(dtype or torch.get_default_dtype())


def _register_window(op: Any, *coefficients: float) -> None:
    @corrects(op, dtypes=NOT_FLOAT32)
    def window(length: int, *, dtype: torch.dtype, device: Any, **_: Any) -> Tensor:
        wide = torch.promote_types(dtype, torch.float32)
        angles = _ramp(0, math.tau / torch.sym_max(length, 1), length, wide, device)
        waves = sum((angles * k).cos() * c for k, c in enumerate(coefficients))
        return (torch.ones_like(angles) if is_static(length, 1) else as_tensor(waves, angles)).to(
            dtype
        )


_register_window(aten.hann_window.default, 0.5, -0.5)
_register_window(aten.hamming_window.default, 0.54, -0.46)
_register_window(aten.blackman_window.default, 0.42, -0.5, 0.08)
