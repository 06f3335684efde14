"""Membership, insertion points and bins. Each compares every pair, which takes much memory."""

from typing import Any

import torch
from torch import Tensor

from ..rules.schemas import aten
from .registry import Operand, as_tensor, as_tensors, corrects, decomposes, is_static


@decomposes(aten.isin)
def isin(elements: Operand, candidates: Operand, *, invert: bool, **_: Any) -> Tensor:
    elements, candidates = as_tensors(elements, candidates)
    matches = (elements.unsqueeze(-1) == candidates.reshape(-1)).sum(-1)
    return matches == 0 if invert else matches != 0


@decomposes(aten.searchsorted)
def searchsorted(
    boundaries: Tensor,
    values: Operand,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    **_: Any,
) -> Tensor:
    # A count does not depend on the order, so `sorter` changes nothing.
    boundaries, values = as_tensors(boundaries, values)
    rows = boundaries.unsqueeze(-2) if boundaries.ndim > 1 else boundaries
    column = values.unsqueeze(-1)
    # Negated, so that NaN sorts last.
    is_after = rows > column if right or side == "right" else rows >= column
    return torch.logical_not(is_after).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


@decomposes(aten.bucketize)
def bucketize(values: Operand, boundaries: Tensor, **options: Any) -> Tensor:
    return searchsorted(boundaries, values, **options)


@corrects(aten.histc)
def histc(x: Tensor, bins: int, low: Operand, high: Operand) -> Tensor:
    """Stock takes no integers, and counts in the input's dtype."""
    if is_static(x.numel(), 0):
        return x.new_zeros(bins)
    values = x.reshape(-1) if x.is_floating_point() else x.reshape(-1).long()
    if low == high:
        low, high = values.amin(), values.amax()
        is_flat = (low == high).to(values.dtype)
        low, high = low - is_flat, high + is_flat
    low, high = as_tensor(low, values), as_tensor(high, values)
    stretched = (values - low) * bins
    places = stretched / (high - low) if x.is_floating_point() else stretched // (high - low)
    is_inside = torch.logical_and(values >= low, values <= high)
    places = torch.where(is_inside, places, -1).long().clamp_max(bins - 1)
    return (places == torch.arange(bins, device=x.device).unsqueeze(1)).sum(1).to(x.dtype)
