"""How much error is too much: more than eager's, and than rounding alone can make."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from .error import error_of, share_of

# How many times eager's own error a sound graph may have, on top of one rounding.
_FACTOR = 3.0
# The floor for an op that is exact in eager. Runtimes differ in the order that they add in.
ROUNDING = {
    torch.bfloat16: 2**-7,
    torch.float16: 2**-10,
    torch.float32: 2e-5,
    torch.float64: 1e-10,
}
# Eager is no yardstick beyond this error.
BROKEN = 0.1
# An output of fewer elements can be near zero by chance.
_FEW = 16
# An output of zeros has the error 1.
_LOOSEST = 0.5


@dataclass(frozen=True)
class Comparison:
    error: float
    eager_error: float
    limit: float
    eager_is_broken: bool = False

    @property
    def ok(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True)
class Expected:
    """One tensor as the baseline has it. The further runs are made only if they are needed."""

    eager: torch.Tensor
    reference: torch.Tensor
    computed_in: torch.dtype
    with_noise: Callable[[], Iterable[torch.Tensor]] = tuple
    nearby: Callable[[], Iterable[torch.Tensor]] = tuple
    is_probability: bool = False


def compare(got: torch.Tensor, expected: Expected, tolerance: float | None) -> Comparison:
    if not got.is_floating_point():
        return _compare_integers(got, expected, tolerance)

    def measure(value: torch.Tensor) -> float:
        return error_of(value, expected.reference, expected.computed_in, expected.is_probability)

    floor = ROUNDING[expected.computed_in]
    found = compare_by(measure, got, expected.eager, expected.with_noise, tolerance, floor)
    is_in_doubt = found.eager_error > BROKEN or (tolerance is None and found.limit > _LOOSEST)
    if is_in_doubt and got.numel() < _FEW and tolerance is None:
        share = _share_of_usual_size(expected)
        found = Comparison(found.error * share, found.eager_error * share, found.limit * share)
    limit = min(found.limit, _LOOSEST) if tolerance is None else tolerance
    return dataclasses.replace(found, limit=limit, eager_is_broken=found.eager_error > BROKEN)


def compare_by(
    measure: Callable[[Any], float],
    got: Any,
    eager: Any,
    with_noise: Callable[[], Iterable[Any]],
    tolerance: float | None,
    floor: float = 0.0,
) -> Comparison:
    error, own = measure(got), measure(eager)
    if tolerance is not None:
        return Comparison(error, own, tolerance)
    return Comparison(error, own, _default_limit(error, own, floor, measure, with_noise))


def is_within_rounding(value: torch.Tensor, other: torch.Tensor, expected: Expected) -> bool:
    """Whether two results that should both be the expected one differ by rounding at most."""

    def measure(result: torch.Tensor) -> float:
        return error_of(result, expected.reference, expected.computed_in)

    gap = error_of(value, other, expected.computed_in)
    floor = ROUNDING[expected.computed_in] if value.is_floating_point() else 0.0
    return gap <= floor or gap <= min(
        _default_limit(gap, measure(expected.eager), floor, measure, expected.with_noise), _LOOSEST
    )


def _default_limit(
    error: float,
    own: float,
    floor: float,
    measure: Callable[[Any], float],
    with_noise: Callable[[], Iterable[Any]],
) -> float:
    limit = _FACTOR * (own if math.isfinite(own) else 0.0) + floor
    # Eager rounds once, and may have been lucky. Other roundings show what else could have been.
    for count, noisy in enumerate(with_noise() if limit < error < math.inf else ()):
        if math.isfinite(noise := measure(noisy)):
            limit = max(limit, _FACTOR * noise)
        if error <= limit or (count >= 2 and error > 10 * limit):
            break
    return limit


def _share_of_usual_size(expected: Expected) -> float:
    """Returns the output's size relative to its size on similar inputs.

    A logit of 0.001 among usual ones of 1 has their rounding errors, and is none the worse.
    """
    reference = expected.reference.double()
    changes = [
        (v - reference).norm().item() for v in expected.nearby() if v.shape == reference.shape
    ]
    usual = sorted(filter(math.isfinite, changes))[-2:-1]
    size = reference.norm().item()
    return size / usual[0] if usual and 0 < size < usual[0] else 1.0


def _compare_integers(got: torch.Tensor, expected: Expected, tolerance: float | None) -> Comparison:
    """Compares by the share of wrong elements.

    Rounding may flip a comparison, in eager too, so an element that it can flip is not counted.
    """
    reference = expected.reference.to(expected.eager.dtype)
    is_off = expected.eager != reference
    own, is_wrong = share_of(is_off), (got != reference) & (got != expected.eager)
    is_broken = own > BROKEN and is_off.sum().item() >= 4
    if tolerance is not None:
        return Comparison(share_of(is_wrong), own, tolerance, is_broken)
    loosest = _LOOSEST * (share_of(reference != 0) or 1)
    limit = min(_FACTOR * own, loosest)
    for noisy in expected.with_noise() if share_of(is_wrong) > limit else ():
        if noisy.shape == got.shape:
            is_wrong &= got != noisy
            limit = min(max(limit, _FACTOR * share_of(noisy != reference)), loosest)
        if share_of(is_wrong) <= limit:
            break
    return Comparison(share_of(is_wrong), own, limit, is_broken)
