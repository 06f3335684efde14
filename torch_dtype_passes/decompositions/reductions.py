"""Variance, norms and other reductions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.symbols import example_size
from ..rules.lattice import FLOATS, HALVES
from ..rules.schemas import aten
from .registry import NOT_FLOAT32, corrects, decomposes

Dims = Sequence[int] | None


def _dims(x: Tensor, dim: Dims) -> list[int]:
    return list(dim or range(x.ndim))


@decomposes(aten.var_mean.correction, dtypes=FLOATS)
def var_mean(
    x: Tensor, dim: Dims, *, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    dims = _dims(x, dim) if x.ndim else []
    correction = 1 if correction is None else correction

    def mean(value: Tensor, keepdim: bool) -> Tensor:
        return value.mean(dims, keepdim) if dims else value.clone()

    deviation = x - mean(x, keepdim=True)
    if x.dtype in HALVES:  # The mean's own rounding can be as large as the spread.
        deviation = deviation - mean(deviation, keepdim=True)
    variance = mean(deviation * deviation, keepdim)
    if correction:
        variance = variance * _bessel_factor(math.prod(x.shape[d] for d in dims), correction, x)
    return variance, mean(x, keepdim)


def _bessel_factor(count: int, correction: float, like: Tensor) -> Any:
    """Returns Bessel's correction.

    It is infinite where no degree of freedom is left, which only a tensor can be at run time.
    """
    if isinstance(count, int):
        return count / (count - correction) if count > correction else math.inf
    if correction <= 1 and example_size(count) != correction:
        return count / (count - correction)
    exact = torch.promote_types(like.dtype, torch.float32)
    total = torch.scalar_tensor(count, dtype=exact, device=like.device)
    return (total / (total - correction).clamp_min(0)).to(like.dtype)


@decomposes(aten.var.correction, dtypes=FLOATS)
def var(x: Tensor, dim: Dims, **options: Any) -> Tensor:
    return var_mean(x, dim, **options)[0]


@decomposes(aten.std.correction, dtypes=FLOATS)
def std(x: Tensor, dim: Dims, **options: Any) -> Tensor:
    return var(x, dim, **options).sqrt()


@decomposes(aten.std_mean.correction, dtypes=FLOATS)
def std_mean(x: Tensor, dim: Dims, **options: Any) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(x, dim, **options)
    return variance.sqrt(), mean


def _register_unbiased_overloads(packet: Any) -> None:
    @decomposes(packet.dim, dtypes=FLOATS)
    def along(x: Tensor, dim: Dims, unbiased: bool, keepdim: bool) -> Any:
        return packet.correction(x, dim, correction=int(unbiased), keepdim=keepdim)

    @decomposes(packet.default, dtypes=FLOATS)
    def whole(x: Tensor, unbiased: bool) -> Any:
        return along(x, None, unbiased, False)


for _packet in (aten.var, aten.std, aten.var_mean, aten.std_mean):
    _register_unbiased_overloads(_packet)


def _keeps_every_dim(arguments: Any) -> bool:
    return bool(arguments.get("keepdim")) and not arguments.get("dim")


def _has_no_onnx_reduction(arguments: Any) -> bool:
    is_single_op = arguments.get("ord", 2) in (1, 2, math.inf, -math.inf)
    return not is_single_op or _keeps_every_dim(arguments)


@corrects(
    aten.linalg_vector_norm, dtypes=FLOATS, when=lambda call: abs(call.get("ord", 2)) == math.inf
)
def infinity_norm(x: Tensor, order: float, dim: Dims, keepdim: bool, **_: Any) -> Tensor:
    """Keeps a NaN, which ONNX's maximum may skip. Models check for NaN with this norm."""
    if not x.ndim:
        return x.abs()
    dims, extreme = _dims(x, dim), torch.amax if order > 0 else torch.amin
    sizes = x.abs()
    total = sizes.sum(dims, keepdim)  # NaN only if an element is. TensorRT reduces no bool.
    return torch.where(total >= 0, extreme(sizes, dims, keepdim), total)


@corrects(aten.linalg_vector_norm, dtypes={torch.float32}, when=_keeps_every_dim)
@decomposes(aten.linalg_vector_norm, dtypes=NOT_FLOAT32, when=_has_no_onnx_reduction)
def vector_norm(x: Tensor, order: float, dim: Dims, keepdim: bool, **_: Any) -> Tensor:
    dims = _dims(x, dim)
    if order == 0:
        return (x != 0).to(x.dtype).sum(dims, keepdim)
    if not x.ndim:
        return x.abs()
    if order in (1, 2, math.inf, -math.inf):
        return torch.linalg.vector_norm(x, order, dims, keepdim)
    return x.abs().pow(order).sum(dims, keepdim).pow(1 / order)


@decomposes(aten.norm, dtypes=FLOATS)
def norm(
    x: Tensor, order: float | None, dim: Dims = None, keepdim: bool = False, **_: Any
) -> Tensor:
    return torch.linalg.vector_norm(x, 2 if order is None else order, dim or None, keepdim)


@decomposes(aten.dist, dtypes=FLOATS)
def dist(a: Tensor, b: Tensor, order: float) -> Tensor:
    return torch.linalg.vector_norm(a - b, order)


@decomposes(aten.pairwise_distance)
def pairwise_distance(a: Tensor, b: Tensor, order: float, eps: float, keepdim: bool) -> Tensor:
    return torch.linalg.vector_norm(a - b + eps, order, -1, keepdim)


@decomposes(aten.nansum)
def nansum(x: Tensor, dim: Dims, keepdim: bool, **_: Any) -> Tensor:
    numbers = torch.where(x.isnan(), 0, x) if x.is_floating_point() else x
    return numbers.sum(_dims(x, dim), keepdim, dtype=x.dtype)


def _lacks_dim(arguments: Any) -> bool:
    return not arguments.get("dim") or not arguments["self"].ndim


@decomposes(aten.amax, when=_lacks_dim)
def amax(x: Tensor, _: Dims, keepdim: bool) -> Tensor:
    return x.amax(_dims(x, None), keepdim) if x.ndim else x.clone()


@decomposes(aten.amin, when=_lacks_dim)
def amin(x: Tensor, _: Dims, keepdim: bool) -> Tensor:
    return x.amin(_dims(x, None), keepdim) if x.ndim else x.clone()


@decomposes(aten.aminmax)
def aminmax(x: Tensor, *, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    dims = [] if dim is None else [dim]
    return x.amin(dims, keepdim), x.amax(dims, keepdim)
