"""Small summaries of tensors, so that no intermediate value has to be kept."""

import math
from dataclasses import dataclass

import torch

from ..rules.lattice import HALVES

_SAMPLE_SIZE = 2048
_STRIDE = 2_147_483_647  # A prime, so that a sample does not follow the tensor's rows.
# Where additive masks live: near float16's lowest value, or below it.
MASK_LEVEL = -3e4
# The floor for an op that is exact in eager. Runtimes differ in the order that they add in.
ROUNDING = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2e-5, torch.float64: 1e-10}


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements of any two tensors of one shape."""
    flat = tensor.detach().reshape(-1)
    if flat.numel() > _SAMPLE_SIZE:
        flat = flat[torch.arange(_SAMPLE_SIZE, device=flat.device) * _STRIDE % flat.numel()]
    return flat.to("cpu", copy=True)


def relative_error(got: torch.Tensor, reference: torch.Tensor, eager: torch.Tensor) -> float:
    """The relative L2 error. It is inf where ``got`` is not finite and should be."""
    got, reference, eager = (t.detach().cpu().double() for t in (got, reference, eager))
    agrees = ~reference.isfinite() & ((got == reference) | (got.isnan() & reference.isnan()))
    # A mask's huge values would drown every other error, and its -inf is intended.
    is_mask = (reference <= 2 * MASK_LEVEL) & got.isclose(eager, rtol=2**-7)
    compared = ~(agrees | is_mask)
    difference = (got - reference)[compared].norm().item()
    if not math.isfinite(difference):
        return math.inf
    size = reference[compared].norm().item()
    return difference / size if size else difference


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
    low, high = _extremes(values)
    special = (False, False, False)
    if not math.isfinite(low - high):
        low, high = _extremes(values[values.isfinite()])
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
    smallest = _extremes(magnitudes.masked_fill_(magnitudes == 0, math.inf))[0]
    return Sketch(
        tuple(unrounded.shape),
        sample(rounded),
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


def _extremes(values: torch.Tensor) -> tuple[float, float]:
    if not values.numel():
        return 0.0, 0.0
    low, high = values.aminmax()
    return low.item(), high.item()
