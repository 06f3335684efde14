"""Adaptive pooling over dynamic, uneven or three axes, by gathering each axis's windows in turn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...rules.lattice import FLOATS
from ...rules.schemas import aten
from ..registry import corrects, is_static


def _is_irregular(arguments: Any) -> bool:
    """Whether the pool is dynamic, uneven or of three axes.

    Stock has one ONNX op for the others, and for a dynamic axis its windows fit the example only.
    """
    pairs = list(zip(arguments["self"].shape[::-1], arguments["output_size"][::-1], strict=False))
    is_dynamic = any(type(size) is not int for pair in pairs for size in pair)
    return is_dynamic or len(pairs) == 3 or any(new and old % new for old, new in pairs)


def _dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _windows(x: Tensor, new: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the last axis as ``new`` rows, with their starts and ends.

    A short row repeats its end.
    """
    old = x.shape[-1]
    counts = torch.arange(new, device=x.device)
    starts, ends = counts * old // new, ((counts + 1) * old + new - 1) // new
    longest = 1 if is_static(new, 0) else (old + 2 * new - 2) // new
    places = starts.unsqueeze(1) + torch.arange(longest, device=x.device)
    places = places.minimum(ends.unsqueeze(1) - 1)
    return x.index_select(-1, places.reshape(-1)).reshape(*x.shape[:-1], new, longest), starts, ends


@corrects(
    aten.adaptive_avg_pool1d.default,
    aten.adaptive_avg_pool2d.default,
    aten.adaptive_avg_pool3d.default,
    aten._adaptive_avg_pool2d.default,
    aten._adaptive_avg_pool3d.default,
    dtypes=FLOATS,
    when=lambda call: _is_irregular(call) and not all(is_static(n, 1) for n in call["output_size"]),
)
def adaptive_average_pool(x: Tensor, sizes: Sequence[int]) -> Tensor:
    for dim in range(-len(sizes), 0):
        rows, starts, ends = _windows(x.transpose(dim, -1), sizes[dim])
        lengths = (ends - starts).unsqueeze(1)
        is_inside = torch.arange(rows.shape[-1], device=x.device) < lengths
        # Dividing first keeps a half sum in range.
        x = torch.where(is_inside, rows / lengths, 0).sum(-1).transpose(dim, -1)
    return _dense(x)


@corrects(
    aten.adaptive_max_pool1d.default,
    aten.adaptive_max_pool2d.default,
    aten.adaptive_max_pool3d.default,
    dtypes=FLOATS,
    when=_is_irregular,
)
def adaptive_max_pool(x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    indices, step = None, 1
    for dim in range(-1, -len(sizes) - 1, -1):
        old = x.shape[dim]
        rows, starts, ends = _windows(x.transpose(dim, -1), sizes[dim])
        largest, offsets = rows.max(-1)
        x, places = (t.transpose(dim, -1) for t in (largest, (starts + offsets).minimum(ends - 1)))
        indices = places if indices is None else places * step + indices.gather(dim, places)
        step *= old
    assert indices is not None
    return _dense(x), _dense(indices)
