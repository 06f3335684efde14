"""Adaptive pooling over dynamic axes. The stock windows fit the example's size only."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..rules.lattice import FLOATS
from ..rules.schemas import aten
from .registry import corrects, is_static


def _is_dynamic(arguments: Any) -> bool:
    sizes = arguments["output_size"]
    return any(type(n) is not int for n in (*sizes, *arguments["self"].shape[-len(sizes) :]))


def _windows(old: int, new: int, device: torch.device) -> Tensor:
    """Which old samples each new one covers, as an ``[old, new]`` mask."""
    starts = torch.arange(old, device=device).unsqueeze(1) * new
    windows = torch.arange(new, device=device) * old
    return (starts + new > windows) & (starts < windows + old)


@corrects(
    aten.adaptive_avg_pool1d.default,
    aten.adaptive_avg_pool2d.default,
    aten.adaptive_avg_pool3d.default,
    aten._adaptive_avg_pool2d.default,
    aten._adaptive_avg_pool3d.default,
    dtypes=FLOATS,
    when=lambda call: _is_dynamic(call) and not all(is_static(n, 1) for n in call["output_size"]),
)
def adaptive_average_pool(x: Tensor, sizes: Sequence[int]) -> Tensor:
    for dim in range(-len(sizes), 0):
        windows = _windows(x.shape[dim], sizes[dim], x.device)
        shares = windows.to(x.dtype) / windows.sum(0)
        x = (x.transpose(dim, -1) @ shares).transpose(dim, -1)
    return x.contiguous()


@corrects(
    aten.adaptive_max_pool1d.default,
    aten.adaptive_max_pool2d.default,
    aten.adaptive_max_pool3d.default,
    dtypes=FLOATS,
    when=_is_dynamic,
)
def adaptive_max_pool(x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    indices, step = None, 1
    for dim in range(-1, -len(sizes) - 1, -1):
        old = x.shape[dim]
        rows = x.transpose(dim, -1).unsqueeze(-1)
        largest = torch.where(_windows(old, sizes[dim], x.device), rows, -torch.inf).max(-2)
        x, places = (result.transpose(dim, -1) for result in largest)
        indices = places if indices is None else places * step + indices.gather(dim, places)
        step *= old
    assert indices is not None
    return x.contiguous(), indices.contiguous()
