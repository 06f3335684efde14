"""Membership and insertion points. Each compares every pair, so memory grows with the product."""

from typing import Any

import torch
from torch import Tensor

from ..rules.schemas import aten
from .registry import Operand, as_tensors, decomposes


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
