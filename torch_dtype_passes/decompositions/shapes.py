"""Shapes that PyTorch accepts and ONNX does not: no dimension, no element, or other strides."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.trees import tree_map
from ..rules.lattice import FLOATS
from ..rules.schemas import aten
from .registry import corrects, is_static


def _has_no_dimension(arguments: Any) -> bool:
    return not arguments["self"].ndim and arguments.get("dim", 0) not in (None, [])


def _register_on_one_dimension(op: Any) -> None:
    """Registers an op for 0-dim tensors, which PyTorch lets have a dimension 0."""

    @corrects(op, when=_has_no_dimension)
    def on_one_dimension(*args: Any, **kwargs: Any) -> Any:
        args = tuple(a.reshape(-1) if isinstance(a, Tensor) else a for a in args)
        return tree_map(lambda result: result.reshape(()), op(*args, **kwargs))


for _op in (
    aten.all.dim,
    aten.any.dim,
    aten.topk.default,
    aten.prod.dim_int,
    aten.linalg_vector_norm.default,
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter_add.default,
):
    _register_on_one_dimension(_op)


def _squeezes_a_longer_axis(arguments: Any) -> bool:
    x, dim = arguments["self"], arguments["dim"]
    return isinstance(dim, Sequence) or (x.ndim > 0 and not is_static(x.shape[dim], 1))


@corrects(aten.squeeze_copy.dim, aten.squeeze_copy.dims, dtypes=None, when=_squeezes_a_longer_axis)
@corrects(aten.squeeze.dim, aten.squeeze.dims, when=_squeezes_a_longer_axis)
def squeeze(x: Tensor, dim: int | Sequence[int]) -> Tensor:
    """Eager leaves an axis alone unless its size is 1."""
    dims = {d % max(x.ndim, 1) for d in (dim if isinstance(dim, Sequence) else [dim])}
    return x.reshape([n for d, n in enumerate(x.shape) if d not in dims or not is_static(n, 1)])


def _is_empty(arguments: Any) -> bool:
    return any(is_static(size, 0) for size in arguments["self"].shape)


@corrects(aten.mean, dtypes=FLOATS, when=_is_empty)
def mean(x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, **_: Any) -> Tensor:
    return torch.full_like(aten.sum(x, dim, keepdim), math.nan)


def _is_laid_out_otherwise(arguments: Any) -> bool:
    x = arguments["self"]
    is_offset = arguments.get("storage_offset") is not None and not is_static(x.storage_offset(), 0)
    return is_offset or not x.is_contiguous()


@corrects(aten.as_strided.default, when=_is_laid_out_otherwise)
def as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    """Strides count in memory, but the stock translation counts in the order of the indices."""
    in_memory_order = x.permute(sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True))
    if x.is_contiguous() or not in_memory_order.is_contiguous():
        raise NotImplementedError("it reads the memory around a view, which ONNX does not have")
    return in_memory_order.as_strided(size, stride, offset)


def _crops(arguments: Any) -> bool:
    amounts = arguments.get("pad") or arguments["padding"]
    is_negative = any(type(amount) is int and amount < 0 for amount in amounts)
    return is_negative and arguments.get("mode", "constant" if "pad" in arguments else "") not in (
        "constant",
        "circular",
    )


def _register_cropping(op: Any) -> None:
    @corrects(op, when=_crops)
    def pad(x: Tensor, amounts: Sequence[int], *options: Any) -> Tensor:
        """Eager may copy from what it crops away."""
        padded = op(x, [max(amount, 0) for amount in amounts], *options)
        return aten.constant_pad_nd(padded, [min(amount, 0) for amount in amounts])


_register_cropping(aten.pad.default)
for _name in (f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)):
    _register_cropping(getattr(aten, _name).default)


@corrects(aten.repeat_interleave.self_int, when=lambda given: type(given["repeats"]) is not int)
def repeat_interleave(x: Tensor, repeats: int, dim: int | None, **_: Any) -> Tensor:
    """Stock puts a dynamic count on the wrong axis."""
    if dim is None:
        x, dim = x.reshape(-1), 0
    dim %= x.ndim
    before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    repeated = x.unsqueeze(dim + 1).expand(*before, size, repeats, *after)
    return repeated.reshape(*before, size * repeats, *after)


@corrects(aten.roll, when=lambda given: any(type(shift) is not int for shift in given["shifts"]))
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    """Rolls by a dynamic amount, as `fftshift` does."""
    if not dims:
        return roll(x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        length = x.shape[dim]
        x = x.index_select(dim, (torch.arange(length, device=x.device) - shift) % length)
    return x
