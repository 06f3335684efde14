"""Distances between all pairs of rows. Memory grows with the pairs times a row's length."""

import math
from typing import Any

import torch
from torch import Tensor

from ...rules.lattice import FLOATS
from ...rules.schemas import aten
from ..masked_writes import true_positions
from ..registry import corrects, is_static


def _lengths(differences: Tensor, order: float) -> Tensor:
    if any(is_static(size, 0) for size in differences.shape):
        return differences.new_zeros(differences.shape[:-1])
    return torch.linalg.vector_norm(differences, order, -1)


def _takes_no_matmul(call: Any) -> bool:
    """Whether eager computes the distances directly.

    For Euclidean ones it takes a matmul when told to, or for more than 25 points.
    """
    mode, counts = call.get("compute_mode"), (call["x1"].shape[-2], call["x2"].shape[-2])
    are_few = all(type(count) is int and count <= 25 for count in counts)
    return call.get("p", 2) != 2 or mode == 2 or (mode != 1 and are_few)


@corrects(aten._cdist_forward, dtypes=FLOATS)
@corrects(aten.cdist, dtypes=FLOATS, when=_takes_no_matmul)
def cdist(a: Tensor, b: Tensor, order: float, _: int | None) -> Tensor:
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    if order == math.inf:  # Eager skips a NaN here, though not in `pdist` or a norm.
        differences = torch.where(differences.isnan(), 0, differences)
    return _lengths(differences, order)


@corrects(aten.pdist, aten._pdist_forward, dtypes=FLOATS)
def pdist(x: Tensor, order: float) -> Tensor:
    count = x.shape[0]
    if is_static(count, 0, 1):
        return x.new_zeros(0)
    rows = torch.arange(count, device=x.device)
    pairs = true_positions(rows.unsqueeze(1) < rows, count * (count - 1) // 2)
    width = torch.sym_max(count, 1)  # onnxruntime refuses a divisor of 0, even for no elements.
    return _lengths(x.index_select(0, pairs // width) - x.index_select(0, pairs % width), order)
