"""Running totals that ONNX has no op for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compat.symbols import bounds
from ..rules.lattice import FLOATS, INTEGERS
from ..rules.schemas import aten
from .registry import decomposes

_LONGEST = 2**32  # For an axis without a bound.


def _scan(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Each step doubles how far back an element reaches, so any length takes 32 at most."""
    length = x.shape[dim]
    longest = length if isinstance(length, int) else min(bounds(length)[1], _LONGEST)
    positions = torch.arange(length, device=x.device)
    along = positions.reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    for step in range(max(int(longest) - 1, 0).bit_length()):
        earlier = x.index_select(dim, (positions - 2**step).clamp_min(0))
        x = torch.where(along >= 2**step, combine(earlier, x), x)
    return x.clone()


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
