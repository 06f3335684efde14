"""Nearest-neighbour resizing. A position on the border of two samples goes by eager's rounding."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..rules.schemas import aten
from .registry import DOUBLE, as_tensor, corrects, is_static
from .resampling import scaled_size


def _picks_other_samples(arguments: Any) -> bool:
    """Eager multiplies a position by the inverse scale, where Resize divides it by the scale."""
    if scales := arguments["scale_factors"]:
        return any(math.log2(scale) % 1 and not float(scale).is_integer() for scale in scales)
    for old, new in zip(arguments["input"].shape[2:], arguments["output_size"], strict=True):
        if type(old) is int and type(new) is int and old:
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


def _takes_the_pixelwise_kernel(x: Tensor, size: Sequence[int]) -> bool:
    """Eager's CPU kernel for small images and channels last. It counts in float32 in any dtype."""
    if x.ndim == 4 and type(extent := sum(size)) is int and extent <= 128:
        return True
    return x.ndim > 3 and is_static(x.stride(1), 1) and not is_static(x.shape[1], 1, 2, 3)


def _resized(
    x: Tensor, size: Sequence[int] | None, scales: Sequence[float] | None, offset: float
) -> Tensor:
    size = size or scaled_size(x, scales)
    is_pixelwise = _takes_the_pixelwise_kernel(x, size)
    dtype = torch.float64 if x.dtype == torch.float64 and not is_pixelwise else torch.float32
    for dim, new in enumerate(size, start=2):
        old, scale = x.shape[dim], scales[dim - 2] if scales else None
        if is_pixelwise and not offset and str(new) in (str(old), str(2 * old)):
            scale = None  # That kernel goes by these sizes, whatever the scale.
        if scale in (None, 1) and str(old) == str(new):
            continue
        places = torch.arange(new, dtype=dtype, device=x.device)
        step = 1 / scale if scale else as_tensor(old, places) / as_tensor(new, places)
        places = (places + offset if offset else places) * step
        x = x.index_select(dim, places.float().long().clamp_max(old - 1))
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
