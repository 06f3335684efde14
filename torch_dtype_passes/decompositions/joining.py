"""Ops on a list of tensors, which stock translates through ONNX sequences that lack bfloat16."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.fake_kernels import even_parts
from ..rules.schemas import aten
from .registry import corrects, decomposes


def _with_rank(x: Tensor, rank: int) -> Tensor:
    """Adds axes as ``torch.atleast_1d``, ``_2d`` and ``_3d`` do."""
    for dim in (0, 0, 2)[x.ndim : rank]:
        x = x.unsqueeze(dim)
    return x


def _register_at_least(op: Any) -> None:
    @corrects(op.Sequence, dtypes=None)
    def at_least(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [op.default(x) for x in tensors]


for _op in (aten.atleast_1d, aten.atleast_2d, aten.atleast_3d):
    _register_at_least(_op)


@decomposes(aten.hstack)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_with_rank(x, 1) for x in tensors], 1 if tensors[0].ndim > 1 else 0)


@decomposes(aten.vstack, aten.row_stack)
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_with_rank(x, 2) for x in tensors], 0)


@decomposes(aten.dstack)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_with_rank(x, 3) for x in tensors], 2)


@decomposes(aten.column_stack)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x if x.ndim > 1 else _with_rank(x, 1).unsqueeze(1) for x in tensors], 1)


@corrects(aten.pad_sequence, dtypes=None)
def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool, value: float, side: str = "right"
) -> Tensor:
    """Stock takes the sequence that is longest in the example for the longest."""
    longest, first = functools.reduce(torch.sym_max, (x.shape[0] for x in sequences)), sequences[0]
    rows = []
    for x in sequences:
        filler = first.new_full((longest - x.shape[0], *first.shape[1:]), value)
        rows.append(torch.cat([x.to(first.dtype), filler][:: 1 if side == "right" else -1]))
    return torch.stack(rows, 0 if batch_first else 1)


def _splits_a_dynamic_axis(call: Any) -> bool:
    return type(call["self"].shape[call.get("dim", 0)]) is not int


corrects(aten.tensor_split.sections, dtypes=None, when=_splits_a_dynamic_axis)(even_parts)
