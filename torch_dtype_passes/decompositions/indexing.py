"""Scatters that have no translation, or whose options or shapes the stock ones ignore."""

from typing import Any

import torch
from torch import Tensor

from ..rules.schemas import aten
from .factories import has_same_shape
from .registry import DOUBLE, Operand, along, as_tensor, corrects


def _has_spare_source(arguments: Any) -> bool:
    source, index = arguments["src"], arguments["index"]
    return source.ndim == index.ndim and not has_same_shape(source, index)


def _trimmed(source: Tensor, index: Tensor) -> Tensor:
    """Cuts the source to the shape of the indices, since eager reads only that much."""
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


@corrects(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_with_reduce(
    x: Tensor, dim: int, index: Tensor, source: Operand, *, reduce: str
) -> Tensor:
    values = source if isinstance(source, Tensor) else as_tensor(source, x).expand(index.shape)
    return x.scatter_reduce(dim, index, values, "sum" if reduce == "add" else "prod")


@corrects(aten.index_reduce)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    target, source = (t if t.ndim else t.reshape(1) for t in (x, source))
    places = along(index.reshape(-1), dim, target.ndim).expand(source.shape)
    result = target.scatter_reduce(dim, places, source, reduce, include_self=include_self)
    return result if x.ndim else result.reshape(())


@corrects(aten.put)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    flat = x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate)
    return flat.reshape(x.shape)


def _has_output_size(arguments: Any) -> bool:
    return arguments.get("output_size") is not None


@corrects(aten.repeat_interleave.Tensor, when=_has_output_size)
def repeated_indices(repeats: Tensor, *, output_size: int) -> Tensor:
    """A place's index is the number of runs that have ended by there."""
    ends = repeats.cumsum(0)
    ended = repeats.new_zeros(output_size + 1).scatter_add(0, ends, torch.ones_like(repeats))
    return aten.slice(ended, 0, 0, -1).cumsum(0, dtype=repeats.dtype)


@corrects(aten.repeat_interleave.self_Tensor, when=_has_output_size)
def repeat_each(x: Tensor, repeats: Tensor, dim: int | None, *, output_size: int) -> Tensor:
    if dim is None:
        x, dim = x.reshape(-1), 0
    counts = repeats.expand(x.shape[dim])
    return x.index_select(dim, repeated_indices(counts, output_size=output_size))


@corrects(aten.embedding_bag, dtypes=DOUBLE)
def embedding_bag(*_: Any) -> Tensor:
    raise NotImplementedError("its translation computes float64 in float32")
