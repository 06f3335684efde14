"""Nearest-neighbour resizing. A position on the border of two samples goes by eager's rounding."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compat.symbols import is_multiple
from ...rules.schemas import aten
from ..registry import DOUBLE, as_tensor, corrects, is_static
from .resize import scaled_size


def _picks_other_samples(arguments: Any) -> bool:
    """Whether Resize would pick other samples.

    Eager multiplies a position by the inverse scale, where Resize divides it by the scale.
    """
    if scales := arguments["scale_factors"]:
        return any(math.log2(scale) % 1 and not float(scale).is_integer() for scale in scales)
    for old, new in zip(arguments["input"].shape[2:], arguments["output_size"], strict=True):
        if type(old) is not int or type(new) is not int:
            if not is_multiple(new, old):
                return True
        elif old:
            positions, old32, new32 = (
                np.arange(new, dtype=np.float32),
                np.float32(old),
                np.float32(new),
            )
            if (
                np.floor(positions * (old32 / new32)) != np.floor(positions / (new32 / old32))
            ).any():
                return True
    return False


def _takes_the_pixelwise_kernel(x: Tensor, size: Sequence[int]) -> bool | Tensor:
    """Whether eager takes its CPU kernel for small images and channels last.

    That kernel counts in float32 in any dtype.
    """
    if x.ndim > 3 and is_static(x.stride(1), 1) and not is_static(x.shape[1], 1, 2, 3):
        return True
    return x.ndim == 4 and _number(sum(size), x) <= 128


def _number(size: Any, like: Tensor) -> Any:
    """Makes a size a tensor, so that comparing a dynamic one leaves the answer to the graph."""
    if type(size) is int:
        return size
    return torch.scalar_tensor(size, dtype=torch.int64, device=like.device)


def _chosen(condition: Any, if_true: Callable[[], Tensor], otherwise: Tensor) -> Tensor:
    if isinstance(condition, bool):
        return if_true() if condition else otherwise
    return torch.where(condition, if_true(), otherwise)


def _samples(
    x: Tensor, old: int, new: int, scale: float | None, offset: float, is_pixelwise: Any
) -> Tensor:
    def places(dtype: torch.dtype, scale: float | None) -> Tensor:
        counts = torch.arange(new, dtype=dtype, device=x.device)
        step = 1 / scale if scale else as_tensor(old, counts) / as_tensor(new, counts)
        return ((counts + offset if offset else counts) * step).float()

    found = places(torch.float64 if x.dtype == torch.float64 else torch.float32, scale)
    if x.dtype == torch.float64:
        found = _chosen(is_pixelwise, lambda: places(torch.float32, scale), found)
    # That kernel goes by the sizes if they stay or double, as they can with such a scale.
    if scale and not offset and 1 < scale < 3 and is_pixelwise is not False:
        is_plain = _number(new - old * int(scale), x) == 0
        by_sizes = _chosen(is_plain, lambda: places(torch.float32, None), found)
        found = _chosen(is_pixelwise, lambda: by_sizes, found)
    return found.long().clamp_max(old - 1)


def _resized(
    x: Tensor, size: Sequence[int] | None, scales: Sequence[float] | None, offset: float
) -> Tensor:
    size = size or scaled_size(x, scales)
    is_pixelwise = _takes_the_pixelwise_kernel(x, size)
    for dim, new in enumerate(size, start=2):
        old, scale = x.shape[dim], scales[dim - 2] if scales else None
        if scale not in (None, 1) or str(old) != str(new):
            x = x.index_select(dim, _samples(x, old, new, scale, offset, is_pixelwise))
    return x.clone()


_BY_CORNER = [getattr(aten, f"upsample_nearest{rank}d").vec for rank in (1, 2, 3)]
_BY_CENTRE = [getattr(aten, f"_upsample_nearest_exact{rank}d").vec for rank in (1, 2, 3)]


@corrects(*_BY_CORNER, dtypes=DOUBLE)
@corrects(*_BY_CORNER, when=_picks_other_samples)
def nearest(x: Tensor, size: Sequence[int] | None, scales: Sequence[float] | None) -> Tensor:
    return _resized(x, size, scales, offset=0)


@corrects(*_BY_CENTRE)
def nearest_exact(x: Tensor, size: Sequence[int] | None, scales: Sequence[float] | None) -> Tensor:
    return _resized(x, size, scales, offset=0.5)
