"""Small summaries of tensors, so that no intermediate value has to be kept."""

import math
from dataclasses import dataclass

import torch

from ..rules.lattice import HALVES

_SAMPLE_SIZE = 2048
_STRIDE = 2_147_483_647  # A prime, so that a sample does not follow the tensor's rows.


def subsample(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the same elements of any two tensors of one shape."""
    flat = tensor.detach().reshape(-1)
    if flat.numel() > _SAMPLE_SIZE:
        flat = flat[torch.arange(_SAMPLE_SIZE, device=flat.device) * _STRIDE % flat.numel()]
    return flat.to("cpu", copy=True)


@dataclass(frozen=True)
class Sketch:
    """One result of the ONNX graph. Ranges are of finite values, before rounding."""

    shape: tuple[int, ...]
    values: torch.Tensor  # A sample, after rounding.
    low: float
    high: float
    smallest: float  # The least magnitude that is not zero.
    has_nan: bool
    has_positive_inf: bool
    has_negative_inf: bool
    has_zero: bool
    overflowed: bool  # Rounding made a finite value infinite.
    flushed: float  # The share of nonzero values that rounding made zero.

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_finite(self) -> bool:
        return not (self.has_nan or self.has_positive_inf or self.has_negative_inf)


def sketch(unrounded: torch.Tensor, dtype: torch.dtype) -> Sketch:
    rounded = unrounded.to(dtype)
    values = unrounded if unrounded.dtype == torch.float64 else unrounded.float()
    low, high = _ends(values)
    special = (False, False, False)
    if not math.isfinite(low - high):
        low, high = extremes(values)
        special = (
            bool(values.isnan().any()),
            bool(values.isposinf().any()),
            bool(values.isneginf().any()),
        )
    ends = torch.tensor([low, high], dtype=torch.float64).to(
        dtype if dtype in HALVES else torch.float64
    )
    nonzero, kept = int(values.count_nonzero()), int(rounded.float().count_nonzero())
    magnitudes = values.abs().nan_to_num(math.inf, math.inf)
    smallest = _ends(magnitudes.masked_fill_(magnitudes == 0, math.inf))[0]
    return Sketch(
        tuple(unrounded.shape),
        subsample(rounded),
        low,
        high,
        smallest if math.isfinite(smallest) else 0.0,
        has_nan=special[0],
        has_positive_inf=special[1] or bool(ends.isposinf().any()),
        has_negative_inf=special[2] or bool(ends.isneginf().any()),
        has_zero=kept < rounded.numel(),
        overflowed=bool(ends.isinf().any()),
        flushed=1 - kept / nonzero if nonzero and dtype in HALVES else 0.0,
    )


def extremes(values: torch.Tensor) -> tuple[float, float]:
    """Returns the lowest and the highest finite value."""
    low, high = _ends(values)
    return (low, high) if math.isfinite(low - high) else _ends(values[values.isfinite()])


def is_finite(values: torch.Tensor) -> bool:
    return all(map(math.isfinite, _ends(values)))


def _ends(values: torch.Tensor) -> tuple[float, float]:
    if not values.numel():
        return 0.0, 0.0
    low, high = values.aminmax()
    return low.item(), high.item()
