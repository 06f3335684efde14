"""Scatters whose options or shapes the stock translations ignore."""

from typing import Any

import torch
from torch import Tensor

from ..rules.schemas import aten
from .factories import has_same_shape
from .registry import DOUBLE, corrects


def _has_spare_source(arguments: Any) -> bool:
    source, index = arguments["src"], arguments["index"]
    return source.ndim == index.ndim and not has_same_shape(source, index)


def _trimmed(source: Tensor, index: Tensor) -> Tensor:
    """Eager reads only as much of the source as there are indices."""
    for dim, size in enumerate(index.shape):
        if str(size) != str(source.shape[dim]):
            source = aten.slice(source, dim, 0, size)
    return source


def _register_trimming(op: Any) -> None:
    @corrects(op, when=_has_spare_source)
    def scatter(
        x: Tensor, dim: int, index: Tensor, source: Tensor, *mode: str, **options: Any
    ) -> Any:
        return op(x, dim, index, _trimmed(source, index), *mode, **options)


for _op in (aten.scatter.src, aten.scatter_add.default, aten.scatter_reduce.two):
    _register_trimming(_op)


def _needs_more_than_one_scatter(arguments: Any) -> bool:
    keeps_extreme = arguments["reduce"] in ("amax", "amin") and not arguments.get(
        "include_self", True
    )
    return keeps_extreme or arguments["reduce"] == "mean"


@corrects(aten.scatter_reduce.two, when=_needs_more_than_one_scatter)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    if reduce != "mean":  # Stock starts from the lowest finite number, which beats -inf.
        return x.scatter(dim, index, source).scatter_reduce(dim, index, source, reduce)
    total = x.scatter_reduce(dim, index, source, "sum", include_self=include_self)
    ones = torch.ones_like(x), torch.ones_like(source)
    count = ones[0].scatter_reduce(dim, index, ones[1], "sum", include_self=include_self)
    return total / count if x.is_floating_point() else total // count


@corrects(aten.embedding_bag, dtypes=DOUBLE)
def embedding_bag(*_: Any) -> Tensor:
    raise NotImplementedError("its translation computes float64 in float32")
