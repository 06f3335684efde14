"""The modified Bessel functions of the first kind, and the window that is made of one."""

from typing import Any

import torch
from torch import Tensor

from ...rules.lattice import FLOATS
from ...rules.schemas import aten
from ..registry import as_tensor, corrects, decomposes
from .polynomials import approximation


def _scaled(name: str, size: Tensor, factor: Tensor | None = None) -> Tensor:
    """Times ``exp(-size)``. Far out that falls as the square root does."""
    near = approximation(f"{name}_near", size)
    far = approximation(f"{name}_far", size.reciprocal()) / size.sqrt()
    return torch.where(size <= 8, near if factor is None else near * factor, far)


@decomposes(aten.special_i0e, dtypes=FLOATS)
def i0e(x: Tensor) -> Tensor:
    return _scaled("i0", x.abs())


@decomposes(aten.special_i1e, dtypes=FLOATS)
def i1e(x: Tensor) -> Tensor:
    return _scaled("i1", x.abs(), x.abs()) * x.sign()


@decomposes(aten.i0, aten.special_i0, aten.special_modified_bessel_i0, dtypes=FLOATS)
def i0(x: Tensor) -> Tensor:
    return i0e(x) * x.abs().exp()


@decomposes(aten.special_i1, aten.special_modified_bessel_i1, dtypes=FLOATS)
def i1(x: Tensor) -> Tensor:
    return i1e(x) * x.abs().exp()


@corrects(aten.kaiser_window, dtypes=FLOATS)
def kaiser_window(
    length: int, periodic: bool = True, beta: float = 12.0, *, dtype: Any, device: Any, **_: Any
) -> Tensor:
    dtype = dtype or torch.float32
    if length < 2:
        return torch.ones(length, dtype=dtype, device=device)
    steps = torch.arange(length, device=device).to(torch.promote_types(dtype, torch.float32))
    last, beta = length if periodic else length - 1, abs(beta)
    heights = (steps * (last - steps)).sqrt() * (2 * beta / last)
    return (i0e(heights) / i0e(as_tensor(beta, steps)) * (heights - beta).exp()).to(dtype)
