"""The metrics that users know by name. Each is an error, for which 0 is best."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..compat.trees import tree_leaves
from ..errors import InputError
from ..rules.mask_values import is_mask_value
from .error import Metric, as_real, share_of


def cosine(got: Any, want: Any) -> float:
    """One minus the cosine similarity, for the worst item in the batch of any float output."""

    def of(ours: torch.Tensor, theirs: torch.Tensor) -> float:
        rows = (
            torch.nn.functional.normalize(x.flatten(int(x.ndim > 1)), dim=-1, eps=1e-300)
            for x in (ours, theirs)
        )
        return torch.sub(*rows).square().sum(-1).max().item() / 2

    return max((of(*pair) for pair in _unmasked(got, want)), default=0.0)


def psnr(got: Any, want: Any) -> float:
    """The RMS error over the output's peak. That is ``10 ** (-PSNR / 20)``, so 40 dB is 0.01."""
    errors = (
        (a - b).square().mean().sqrt() / (b.abs().max() or 1) for a, b in _unmasked(got, want)
    )
    return float(max(errors, default=0.0))


def top1(got: Any, want: Any) -> float:
    """The share of changed choices, along the last axis of the first float output."""
    return next((share_of(a.argmax(-1) != b.argmax(-1)) for a, b in _floats(got, want)), 0.0)


METRICS = {metric.__name__: metric for metric in (cosine, psnr, top1)}


def as_metric(metric: Metric | str | None) -> Metric | None:
    if isinstance(metric, str) and metric not in METRICS:
        raise InputError(
            f"There is no metric {metric!r}. Use one of {list(METRICS)}, or a function."
        )
    if not (metric is None or isinstance(metric, str) or callable(metric)):
        raise TypeError(f"metric= takes a name or a function of (got, want), not {metric!r}.")
    return METRICS[metric] if isinstance(metric, str) else metric


def name_of_metric(metric: Metric | None) -> str | None:
    return metric and getattr(metric, "__name__", type(metric).__name__)


def is_same_measure(recorded: str | None, metric: Metric | None) -> bool:
    """Whether a tolerance in the metric of that name applies. A user may rename their own."""
    names = {recorded, name_of_metric(metric)}
    return len(names) == 1 or names.isdisjoint([None, *METRICS])


def _floats(got: Any, want: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    sides = (tree_leaves(tuple(side) if isinstance(side, tuple) else side) for side in (got, want))
    for ours, theirs in zip(*sides, strict=True):
        if torch.is_tensor(theirs) and theirs.numel() and as_real(theirs).is_floating_point():
            yield as_real(ours).double(), as_real(theirs).double()


def _unmasked(got: Any, want: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for ours, theirs in _floats(got, want):
        is_a_mask = torch.from_numpy(np.asarray(is_mask_value(theirs.numpy()))) | theirs.isneginf()
        yield (
            torch.atleast_1d(ours.masked_fill(is_a_mask, 0)),
            torch.atleast_1d(theirs.masked_fill(is_a_mask, 0)),
        )
