"""The one measure of error, for `verify` and `lower_precision`: see docs/verifying.md."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ..rules.lattice import FLOATS, HALVES
from ..rules.mask_values import MASK_SIZE, is_mask_value

Metric = Callable[[Any, Any], float]

# What a function of float32 such as a sigmoid may be off by, however small its result is.
_FLOAT32_FUNCTIONS = 1e-6
# Among fewer elements than this, the smallest may be small by chance.
_FEWEST_SMALL = 8
# The logarithm of a score is taken from here on, since half has few digits below.
_LEAST_SCORE = 1e-5
_LOWEST = [torch.finfo(d).min for d in FLOATS]


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Moves a tensor to the CPU, and writes a complex number as a pair, as ONNX does."""
    tensor = tensor.detach().cpu()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def error_of(
    got: torch.Tensor, want: torch.Tensor, computed_in: torch.dtype, is_probability: bool = False
) -> float:
    """Returns the relative L2 error, or that of the small elements if large ones would hide it.

    For integers it is the share that differ. ``computed_in`` is the narrowest dtype on the way.
    """
    got, want = as_real(got), as_real(want)
    if got.shape != want.shape:
        return math.inf
    if not want.is_floating_point():
        return share_of(got != want)
    difference, size = _distances(got, want, computed_in)
    overall = _relative_norm(difference, size)
    if not 0 < overall < math.inf:
        return overall
    if is_probability and 0 <= want.min() <= want.max() <= 1:
        return overall if _is_a_distribution(want) else min(overall, _of_scores(got, want))
    # A tail such as GELU's is what remains when 1 cancels, and so has the rounding of 1.
    rounding = max(torch.finfo(computed_in).eps / 2, _FLOAT32_FUNCTIONS) * min(size.max(), 1)
    # The reference's own noise, as in an empty bin of a spectrum, stands for zero.
    noise = 128 * torch.finfo(want.dtype).eps * size.max()
    is_zero = size <= np.clip(difference / 16, min(rounding, noise), noise)
    return max(overall, _of_small_elements(np.maximum(difference - rounding, 0), size, is_zero))


def worst_error(
    outputs: Sequence[torch.Tensor],
    references: Sequence[torch.Tensor],
    computed_in: torch.dtype,
    probabilities: Sequence[bool] = (),
) -> float:
    each = zip(outputs, references, probabilities or [False] * len(outputs), strict=True)
    return max((error_of(got, want, computed_in, flag) for got, want, flag in each), default=0.0)


def is_an_answer(outputs: Iterable[torch.Tensor]) -> bool:
    """Whether no output has a NaN or +inf. -inf is a mask."""
    return not any((x.isnan() | x.isposinf()).any() for x in outputs if x.is_floating_point())


def count_not_finite(got: torch.Tensor, want: torch.Tensor) -> int:
    """Returns how many elements are NaN or inf where ``want`` is finite, and is no mask."""
    got, want = as_real(got), as_real(want)
    if got.shape != want.shape or not (is_lost := ~got.isfinite() & want.isfinite()).any():
        return 0
    is_mask = got[is_lost].isneginf().numpy() & is_mask_value(want[is_lost].double().numpy())
    return int((~is_mask).sum())


def by_metric(
    metric: Metric,
    structure: Callable[[list[Any]], Any],
    got: Sequence[Any],
    want: Sequence[Any],
    like: Sequence[Any],
) -> float:
    """Applies the user's metric to flattened outputs.

    Both sides get the model's ``structure`` and dtypes, but float32 for half.
    """

    def converted(value: Any, own: Any) -> Any:
        if not torch.is_tensor(own):
            return value.item() if torch.is_tensor(value) else value
        if own.is_complex() and not value.is_complex():
            value = torch.view_as_complex(value)
        dtype = torch.float32 if own.dtype in HALVES else own.dtype
        return value.detach().to(own.device, dtype, copy=True)

    sides = (list(map(converted, side, like)) for side in (got, want))
    error = metric(*map(structure, sides))
    try:
        return math.inf if math.isnan(error) else float(error)
    except (RuntimeError, TypeError, ValueError) as cause:
        raise TypeError(f"metric must return one number, not {error!r:.80}.") from cause


def relative_l2(got: torch.Tensor, want: torch.Tensor, computed_in: torch.dtype) -> float:
    """Returns the relative L2 error alone, which is cheaper than `error_of`."""
    return _relative_norm(*_distances(got, want, computed_in))


def share_of(mask: torch.Tensor) -> float:
    return mask.sum().item() / max(mask.numel(), 1)


def _distances(
    got: torch.Tensor, want: torch.Tensor, computed_in: torch.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each element's difference and size, without masks and what is rightly not finite."""
    ours, theirs = (tensor.double().numpy().ravel() for tensor in (got, want))
    with np.errstate(all="ignore"):
        if theirs.size and not (theirs.min() > -MASK_SIZE and theirs.max() < math.inf):
            agrees = ~np.isfinite(theirs) & ((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))
            compared = ~(agrees | _is_mask(ours, theirs, computed_in))
            ours, theirs = ours[compared], theirs[compared]
        return np.abs(ours - theirs), np.abs(theirs)


def _is_mask(got: np.ndarray, want: np.ndarray, computed_in: torch.dtype) -> np.ndarray:
    """Marks where both sides hold the same mask value, or each its dtype's lowest number."""
    fill = np.min(want, where=np.isfinite(want), initial=0)
    is_fill, rounded = want == fill, torch.tensor(fill).to(computed_in).item()
    is_sentinel = fill <= -MASK_SIZE and is_fill.sum() > 1 and math.isfinite(rounded)
    is_same_fill = is_sentinel & is_fill & np.isin(got, [fill, rounded])
    return is_same_fill | (np.isin(got, [-math.inf, *_LOWEST]) & is_mask_value(want))


def _relative_norm(difference: np.ndarray, size: np.ndarray) -> float:
    largest = difference.max(initial=0)
    if not math.isfinite(largest):
        return math.inf
    unit = max(largest, size.max(initial=0)) or 1  # Squares of float64 may overflow.
    whole = np.linalg.norm(size / unit)
    return float(np.linalg.norm(difference / unit) / (whole or 1 / unit))


def _is_a_distribution(values: torch.Tensor) -> bool:
    axes = (axis for axis, size in enumerate(values.shape) if size > 1)
    return any(((values.double().sum(axis) - 1).abs() < 1e-2).all() for axis in axes)


def _of_scores(got: torch.Tensor, want: torch.Tensor) -> float:
    """Measures scores against their range of 1, and by the relative error of their logarithms.

    The second shows a wrong model on samples whose scores are all near zero.
    """
    got, want = got.double(), want.double()
    difference = (got - want).abs()
    shifted = want + _LEAST_SCORE
    ratio = ((difference - _FLOAT32_FUNCTIONS).clamp(min=0) / shifted).log1p()
    of_logarithms = (ratio / shifted.log().abs().clamp(min=1)).square().mean().sqrt()
    return max(difference.norm() / want.norm().clamp(min=1), of_logarithms).item()


def _of_small_elements(difference: np.ndarray, size: np.ndarray, is_zero: np.ndarray) -> float:
    """Judges all elements by their median size, then the smaller half by theirs, and so on.

    Each group counts by its share of the whole. So the values that any tensor has near zero add up
    to less than its L2 error, and only a population of small ones can exceed it.
    """
    strays, difference, size = difference[is_zero], difference[~is_zero], size[~is_zero]
    count, worst = is_zero.size, 0.0
    while size.size > 2:
        middle = size.size // 2
        order = np.argpartition(size, middle)
        typical = size[order[middle]]
        errors = np.concatenate([difference / np.maximum(size, typical), strays / typical])
        worst = max(worst, float(np.minimum(errors, 2).sum()) / count / 2)
        if middle < _FEWEST_SMALL:
            break
        strays, difference, size = strays[:0], difference[order[:middle]], size[order[:middle]]
    return worst
