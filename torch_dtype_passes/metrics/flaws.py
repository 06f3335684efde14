"""Finds the errors that no limit, tolerance or metric excuses, and describes them in words."""

from collections.abc import Iterable

import torch

from .error import count_not_finite
from .limits import BROKEN

_FEWEST_RANDOM = 256  # Fewer numbers than this may be far from their distribution by chance.
_DEVIATIONS = 12


def not_finite(got: torch.Tensor, reference: torch.Tensor) -> str | None:
    if count := count_not_finite(got, reference):
        return f"has NaN or inf in {_elements(count)} where the reference is finite"
    return None


def beyond_rounding_flips(
    got: torch.Tensor,
    eager: torch.Tensor,
    reference: torch.Tensor,
    perturbed_runs: Iterable[torch.Tensor],
) -> str | None:
    """Describes the integer errors that rounding cannot explain.

    An element may be wrong only if a perturbed run moves it, and by about as much.
    """
    is_wrong = (got != eager) & (got != reference.to(eager.dtype))
    if not is_wrong.any():
        return None
    value, low, high = got.double(), reference.double(), reference.double()
    for run in (run.double() for run in perturbed_runs if run.numel()):
        # Where its length changed, there is no telling which element is which.
        least, most = (run, run) if run.shape == got.shape else run.aminmax()
        low, high = low.minimum(least), high.maximum(most)
        span = high - low
        is_wrong &= (span == 0) | (value < low - span) | (value > high + span)
        if not is_wrong.any():
            return None
    return f"is wrong in {_elements(int(is_wrong.sum()))} that no float error of this size can flip"


def unlike_its_distribution(
    got: torch.Tensor, redrawn: Iterable[torch.Tensor], fewest_drawn: int
) -> str | None:
    """Compares the mean and the size of what is random in an output with eager's own runs."""
    if min(got.numel(), fewest_drawn) < _FEWEST_RANDOM:
        return None
    every = [got, *redrawn]
    if any(run.shape != got.shape for run in every):
        return None
    runs = torch.stack([run.double().flatten() for run in every])
    runs = runs[:, runs.isfinite().all(0)]
    centre = runs[1:5].mean(0)
    noise = torch.cat([runs[:1], runs[5:]]) - centre
    means, sizes = noise.mean(1), noise.square().mean(1).sqrt()
    if not sizes[1:].std() < sizes[1:].mean() / 4:  # Rare events decide it, so a few runs cannot.
        return None
    rounding = BROKEN * centre.square().mean().sqrt()
    for name, (own, *eager) in (("mean", means), ("size", sizes)):
        spread, usual = torch.std_mean(torch.stack(eager))
        if (own - usual).abs() > _DEVIATIONS * spread + rounding:
            return f"has random numbers of {name} {own:.2g}, where eager's have {usual:.2g}"
    return None


def _elements(count: int) -> str:
    return f"{count:,} element{'s' * (count != 1)}"
