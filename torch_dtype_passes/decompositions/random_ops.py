"""Random ops, each made of uniform or normal noise."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..rules.lattice import FLOATS, HALVES
from ..rules.schemas import aten
from .registry import Operand, as_tensor, corrects


def _uniform(like: Tensor) -> Tensor:
    return torch.rand(
        like.shape, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device
    )


@corrects(aten.rand.default, dtypes=HALVES)
def rand(size: Sequence[int], *, dtype: torch.dtype, device: Any, **_: Any) -> Tensor:
    # Rounding to the nearest half could give 1. Eager draws whole steps of this size.
    steps = 2 / torch.finfo(dtype).eps
    return ((torch.rand(size, dtype=torch.float32, device=device) * steps).floor() / steps).to(
        dtype
    )


@corrects(aten.rand_like.default, dtypes=HALVES)
def rand_like(x: Tensor, *, dtype: torch.dtype | None, device: Any, **_: Any) -> Tensor:
    return rand(x.shape, dtype=dtype or x.dtype, device=device or x.device)


@corrects(aten.randn_like.default, dtypes=HALVES)
def randn_like(x: Tensor, *, dtype: torch.dtype | None, device: Any, **_: Any) -> Tensor:
    return torch.randn(x.shape, dtype=dtype or x.dtype, device=device or x.device)


@corrects(aten.normal.float_Tensor, aten.normal.Tensor_Tensor, dtypes=FLOATS)
def normal(mean: Operand, std: Tensor, **_: Any) -> Tensor:
    # The stock translations draw one number for each mean, however many deviations there are.
    shape = (std + mean).shape
    return torch.randn(shape, dtype=std.dtype, device=std.device) * std + mean


@corrects(aten.bernoulli.default, aten.bernoulli.Tensor)
def bernoulli(x: Tensor, p: Tensor | None = None, **_: Any) -> Tensor:
    # ONNX's own definition of Bernoulli gives ones with the probability 1 - p.
    return (_uniform(x) < (x if p is None else p)).to(x.dtype)


def _drops(arguments: Any) -> bool:
    return arguments["train"] is not False and arguments["p"] > 0


@corrects(aten.native_dropout.default, dtypes=FLOATS, when=_drops)
def native_dropout(x: Tensor, p: float, _: bool | None) -> tuple[Tensor, Tensor]:
    # onnxruntime removes a Dropout node, even one in training mode.
    keep = torch.rand(x.shape, dtype=torch.float32, device=x.device) >= p  # TensorRT has no wider.
    return x * torch.where(keep, as_tensor(0 if p == 1 else 1 / (1 - p), x), 0), keep


@corrects(aten.dropout.default, dtypes=FLOATS, when=_drops)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return native_dropout(x, p, train)[0]


@corrects(aten.multinomial.default, dtypes=FLOATS)
def multinomial(weights: Tensor, count: int, replacement: bool, **_: Any) -> Tensor:
    """ONNX's Multinomial always draws with replacement."""
    if not replacement or count == 1:  # The first to finish, of races with these speeds.
        waits = -(_uniform(weights).clamp_min(2.0**-25)).log()
        return (weights / waits).topk(count).indices
    ends = weights.cumsum(-1, dtype=torch.promote_types(weights.dtype, torch.float32))
    draws = torch.rand(*weights.shape[:-1], count, dtype=ends.dtype, device=ends.device)
    return torch.searchsorted(ends / ends[..., -1:], draws, right=True)


def _has_many_values(arguments: Any) -> bool:
    """Whether the range needs more than the 24 bits of the one float32 that stock draws."""
    ends = arguments.get("low", 0), arguments["high"]
    return all(type(end) is int for end in ends) and max(map(abs, ends)) > 2**20


def _integers(low: int, high: int, size: Sequence[int], device: Any) -> Tensor:
    draws = (torch.rand(size, dtype=torch.float32, device=device) * 2**21 for _ in range(3))
    first, second, third = (draw.long() for draw in draws)
    return ((first * 2**21 + second) * 2**21 + third) % min(high - low, 2**63 - 1) + low


@corrects(aten.randint.default, aten.randint.low, dtypes=None, when=_has_many_values)
def randint(*args: Any, dtype: torch.dtype | None, device: Any, **_: Any) -> Tensor:
    low, high = (0, *args[:-1])[-2:]
    drawn = _integers(low, high, args[-1], device)
    return drawn.to(dtype) if isinstance(dtype, torch.dtype) else drawn


@corrects(
    aten.randint_like.default, aten.randint_like.low_dtype, dtypes=None, when=_has_many_values
)
def randint_like(x: Tensor, *ends: int, dtype: torch.dtype | None, **_: Any) -> Tensor:
    low, high = (0, *ends)[-2:]
    return _integers(low, high, x.shape, x.device).to(dtype or x.dtype)
