"""Running totals that ONNX has no op for."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..compat.symbols import bounds
from ..rules.lattice import FLOATS, INTEGERS
from ..rules.schemas import aten
from .registry import along, corrects, decomposes

_LONGEST = 2**32  # For an axis without a bound.


def _steps(x: Tensor, dim: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Gives each step of a scan: where an element reaches back to, and whether that exists.

    Each step doubles the reach, so any length takes 32 at most.
    """
    length = x.shape[dim]
    longest = length if isinstance(length, int) else min(bounds(length)[1], _LONGEST)
    # Asking makes the bound an assumption of the trace, and so a guard of the graph.
    if longest < _LONGEST and length > int(longest):
        raise NotImplementedError("its axis is longer than its bound")
    positions = torch.arange(length, device=x.device)
    for step in range(max(int(longest) - 1, 0).bit_length()):
        yield (positions - 2**step).clamp_min(0), along(positions, dim, x.ndim) >= 2**step


def _scan(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    for earlier, exists in _steps(x, dim):
        x = torch.where(exists, combine(x.index_select(dim, earlier), x), x)
    return x.clone()


def _running_extreme(
    x: Tensor, dim: int, reaches: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Computes a running maximum or minimum.

    Of equal elements the last one wins, and a NaN beats all that came before it.
    """
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    indices = along(torch.arange(x.shape[dim], device=x.device), dim, x.ndim).expand(x.shape)
    for earlier, _ in _steps(x, dim):  # It does no harm to meet the first element again.
        rivals = x.index_select(dim, earlier)
        wins = reaches(x, rivals)
        wins = wins.logical_or(x.isnan()) if x.is_floating_point() else wins
        x = torch.where(wins, x, rivals)
        indices = torch.where(wins, indices, indices.index_select(dim, earlier))
    return x.clone(), indices.clone()


@corrects(aten.cummax)
def cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running_extreme(x, dim, torch.ge)


@corrects(aten.cummin)
def cummin(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running_extreme(x, dim, torch.le)


def _times_two_to_the(x: Tensor, exponent: Tensor) -> Tensor:
    """Multiplies by a power of two in two steps, since the power alone may not fit."""
    limit = 2 * (math.frexp(torch.finfo(x.dtype).max)[1] - 2)
    exponent = exponent.clamp(-limit, limit)
    half = (exponent * 0.5).floor()
    return x * half.exp2() * (exponent - half).exp2()


@corrects(aten.cumprod)
def cumprod(x: Tensor, dim: int, **_: Any) -> Tensor:
    if not x.ndim or not x.is_floating_point():
        return _scan(x, dim, torch.mul) if x.ndim else x.clone()
    # A scan multiplies stretches from the middle, which can overflow where no running product
    # does. So the powers of two are summed apart, and each stretch of what is left is near 1.
    sizes = x.abs().log2()
    exponents = torch.where(sizes.isfinite(), sizes, 0).cumsum(dim).round()
    before = torch.cat([torch.zeros_like(aten.slice(x, dim, 0, 1)), exponents], dim)
    rests = _times_two_to_the(x, aten.slice(before, dim, 0, x.shape[dim]) - exponents)
    return _times_two_to_the(_scan(rests, dim, torch.mul), exponents)


@decomposes(aten.logcumsumexp, dtypes=FLOATS)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    # Shifting by the largest element, as stock does, loses all that comes long before it.
    return _scan(x, dim, torch.logaddexp) if x.ndim else x.clone()


@decomposes(aten.prod, dtypes=INTEGERS)
def prod(x: Tensor, dim: int | None = None, keepdim: bool = False, **_: Any) -> Tensor:
    """onnxruntime takes ReduceProd through float64, which loses digits and does not wrap."""
    if dim is None or not x.ndim:
        x, dim, keepdim = x.reshape(-1), 0, False
    if isinstance(x.shape[dim], int) and x.shape[dim]:
        x = _product_by_halving(x, dim)
    else:  # The leading one is the product of an empty axis.
        ones = x.new_ones([1 if d == dim % x.ndim else n for d, n in enumerate(x.shape)])
        x = _scan(torch.cat([ones, x], dim), dim, torch.mul).select(dim, -1).unsqueeze(dim)
    return (x if keepdim else x.squeeze(dim)).clone()


def _product_by_halving(x: Tensor, dim: int) -> Tensor:
    while (length := x.shape[dim]) > 1:
        half = length // 2
        product = aten.slice(x, dim, 0, half) * aten.slice(x, dim, half, 2 * half)
        x = (
            torch.cat([product, aten.slice(x, dim, 2 * half, length)], dim)
            if length % 2
            else product
        )
    return x
