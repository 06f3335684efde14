"""Sorting that keeps equal elements in their order, and what is picked from a sorted axis."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compat.symbols import may_be_empty
from ..rules.schemas import aten
from .registry import along, as_tensor, corrects, is_static


def _runs(ranked: Tensor, dim: int) -> Tensor:
    """Numbers the runs of equal elements, from 0."""
    positions = torch.arange(ranked.shape[dim], device=ranked.device)
    differs = ranked != ranked.index_select(dim, (positions - 1).clamp_min(0))
    return torch.logical_and(differs, along(positions, dim, ranked.ndim) > 0).cumsum(dim)


@corrects(aten.argsort.stable)
def argsort(x: Tensor, *, stable: bool | None = True, dim: int, descending: bool = False) -> Tensor:
    """Backends differ on ties and on NaN. So this sorts again, by keys that have neither."""
    if not stable or not x.ndim:
        return x.sort(dim, descending).indices
    is_float = x.is_floating_point()
    ranked, order = (torch.where(x.isnan(), math.inf, x) if is_float else x).sort(dim, descending)
    runs = _runs(ranked, dim)
    if is_float:  # NaN is above inf.
        runs = runs * 2 + (x.isnan().gather(dim, order) != descending)
    return order.gather(dim, (runs * x.shape[dim] + order).sort(dim).indices)


@corrects(aten.sort.stable)
def sort(x: Tensor, *, stable: bool | None, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    if not stable or not x.ndim:
        values, order = x.sort(dim, descending)
        return values, order
    order = argsort(x, dim=dim, descending=descending)
    return x.gather(dim, order), order


def _picked(
    x: Tensor, dim: int, keepdim: bool, rank_in: Callable[[Tensor], Any]
) -> tuple[Tensor, Tensor]:
    """Returns the element that ``rank_in`` chooses from each sorted row, and its index."""
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    ranked, order = sort(x.transpose(dim, -1), stable=True, dim=-1, descending=False)
    ranks = as_tensor(rank_in(ranked), order).expand(*order.shape[:-1], 1)
    indices = order.gather(-1, ranks).transpose(dim, -1)
    values = x.gather(dim, indices)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def _count_of_numbers(rows: Tensor) -> Tensor:
    return rows.isnan().logical_not().sum(-1, keepdim=True)


def _middle_or_first_nan(rows: Tensor) -> Tensor:
    count = _count_of_numbers(rows)
    return torch.where(count < rows.shape[-1], count, (count - 1) // 2)


def _middle_of_numbers(rows: Tensor) -> Tensor:
    count = _count_of_numbers(rows)
    return torch.where(count == 0, rows.shape[-1], count - 1) // 2


def _end_of_longest_run(rows: Tensor) -> Tensor:
    """Returns where the longest run of equal elements ends.

    Of runs that are equally long, it takes the first.
    """
    runs, length = _runs(rows, -1), rows.shape[-1]
    counts = torch.zeros_like(runs).scatter_add(-1, runs, torch.ones_like(runs))
    longest = (counts * length - torch.arange(length, device=rows.device)).argmax(-1, keepdim=True)
    return (runs <= longest).sum(-1, keepdim=True) - 1


@corrects(aten.kthvalue)
def kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _picked(x, dim, keepdim, lambda _: k - 1)


@corrects(aten.mode)
def mode(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _picked(x, dim, keepdim, _end_of_longest_run)


def _register_median(op: Any, rank_in: Callable[[Tensor], Tensor]) -> None:
    @corrects(op.dim)
    def median(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
        return _picked(x, dim, keepdim, rank_in)

    @corrects(op.default)
    def median_of_all(x: Tensor) -> Tensor:
        flat = x.reshape(-1)
        if not x.is_floating_point() and is_static(x.numel(), 0):
            raise NotImplementedError("the median of no integers is not defined")
        if not x.is_floating_point() or not may_be_empty(x.numel()):
            return median(flat, 0, False)[0]
        ranked = sort(flat, stable=True, dim=0, descending=False)[0]
        or_nan = torch.cat([ranked, as_tensor(math.nan, x).reshape(1)])
        return or_nan.gather(0, rank_in(ranked).clamp_min(0)).reshape(())


_register_median(aten.median, _middle_or_first_nan)
_register_median(aten.nanmedian, _middle_of_numbers)
