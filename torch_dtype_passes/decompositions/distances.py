"""Distances between all pairs of rows. Memory grows with the pairs times a row's length."""

import torch
from torch import Tensor

from ..rules.lattice import FLOATS
from ..rules.schemas import aten
from .masked_writes import true_positions
from .registry import corrects, is_static


def _lengths(differences: Tensor, order: float) -> Tensor:
    if is_static(differences.shape[-1], 0):
        return differences.new_zeros(differences.shape[:-1])
    return torch.linalg.vector_norm(differences, order, -1)


@corrects(aten._cdist_forward, dtypes=FLOATS)
def cdist(a: Tensor, b: Tensor, order: float, _: int | None) -> Tensor:
    """`torch.cdist` comes here unless it takes a matmul, as for many Euclidean distances."""
    return _lengths(a.unsqueeze(-2) - b.unsqueeze(-3), order)


@corrects(aten.pdist, aten._pdist_forward, dtypes=FLOATS)
def pdist(x: Tensor, order: float) -> Tensor:
    count = x.shape[0]
    if is_static(count, 0, 1):
        return x.new_zeros(0)
    rows = torch.arange(count, device=x.device)
    pairs = true_positions(rows.unsqueeze(1) < rows, count * (count - 1) // 2)
    return _lengths(x.index_select(0, pairs // count) - x.index_select(0, pairs % count), order)
