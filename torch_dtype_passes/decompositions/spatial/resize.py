"""Resizing, where Resize as the exporter writes it gives other values than eager.

That is so for uint8, which eager resizes in fixed point; for a scale that the translation ignores
or that float32 rounds; and for antialiasing with aligned corners.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...rules.lattice import FLOATS, convert_number
from ...rules.schemas import aten
from ..registry import as_tensor, corrects


def _filter(distance: Tensor, cubic: bool, antialias: bool) -> Tensor:
    d, a = distance.abs(), -0.5 if antialias else -0.75
    if not cubic:
        return (1 - d).clamp_min(0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return torch.where(d < 1, near, torch.where(d < 2, far, 0))


def _weights(
    old: int,
    new: int,
    scale: float | None,
    corners: bool,
    cubic: bool,
    antialias: bool,
    device: Any,
) -> Tensor:
    """Returns the share of each old sample in each new one, as an ``[old, new]`` matrix."""
    positions = torch.arange(new, dtype=torch.float64, device=device)
    old_size, new_size = as_tensor(old, positions), as_tensor(new, positions)
    if corners:
        step = torch.where(new_size > 1, (old_size - 1) / (new_size - 1), 0)
    else:
        step = as_tensor(1 / scale, positions) if scale else old_size / new_size
    samples = torch.arange(old, dtype=torch.float64, device=device).unsqueeze(1)
    if antialias:
        weights = _filter(
            (samples + 0.5 - step * (positions + 0.5)) / step.clamp_min(1), cubic, True
        )
        totals = weights.sum(0)  # Zero where a given scale reaches past the image.
        return weights / torch.where(totals == 0, 1, totals)
    centres = step * positions if corners else step * (positions + 0.5) - 0.5
    # A tap beyond the border reads the border.
    taps = [centres.floor() + offset for offset in ((-1, 0, 1, 2) if cubic else (0, 1))]
    shares = (
        torch.where(
            samples == tap.clamp(as_tensor(0, tap), old_size - 1),
            _filter(centres - tap, cubic, False),
            0,
        )
        for tap in taps
    )
    return functools.reduce(torch.add, shares)


def _fixed_point_product(x: Tensor, weights: Tensor) -> Tensor:
    """Multiplies in fixed point.

    Eager scales the weights by the largest power of two, up to 2**22, that keeps them int16.
    """
    powers = 2 ** torch.arange(23, dtype=weights.dtype, device=x.device)
    one = torch.where((weights.amax() * powers + 0.5).floor() < 2**15, powers, 1).amax()
    integers = (weights * one + weights.sign() * 0.5).trunc().int()
    return ((x.int() @ integers + (one / 2).int()) // one.int()).clamp(0, 255).to(x.dtype)


def _resized(
    x: Tensor,
    size: Sequence[int],
    corners: bool,
    scales: Sequence[float | None],
    cubic: bool,
    antialias: bool,
) -> Tensor:
    for dim in range(-1, -len(size) - 1, -1):  # The order matters, since uint8 rounds after each.
        if str(size[dim]) == str(x.shape[dim]) and (
            antialias or not cubic or x.dtype == torch.uint8
        ):
            continue
        weights = _weights(
            x.shape[dim], size[dim], scales[dim], corners, cubic, antialias, x.device
        )
        rows = x.transpose(dim, -1)
        rows = (
            rows @ weights.to(x.dtype)
            if x.is_floating_point()
            else _fixed_point_product(rows, weights)
        )
        x = rows.transpose(dim, -1)
    return x.clone()


def _has_another_scale(arguments: Any) -> bool:
    x, sizes = arguments["self"], arguments["output_size"]
    scales = list(arguments.values())[3:]
    axes = zip(scales, x.shape[2:], sizes, strict=False)
    return not arguments["align_corners"] and any(
        scale and not float(scale).is_integer() and (type(old) is not int or old * scale != new)
        for scale, old, new in axes
    )


def _has_awkward_factor(arguments: Any) -> bool:
    """Whether a factor is one that float32 rounds, or so near 1 that a size stays as it is."""
    axes = zip(arguments["scale_factors"] or (), arguments["input"].shape[2:], strict=False)
    return any(
        convert_number(scale, torch.float32) != scale
        or (type(old) is int and 0 < old * scale - old < 1)
        for scale, old in axes
    )


def _register(packet: Any, cubic: bool = False, antialias: bool = False) -> None:
    def is_mistranslated(arguments: Any) -> bool:
        return _has_another_scale(arguments) or (antialias and arguments["align_corners"])

    @corrects(packet.default, dtypes={torch.uint8})
    @corrects(packet.default, dtypes=FLOATS, when=is_mistranslated)
    def to_size(x: Tensor, size: Sequence[int], corners: bool, *scales: float | None) -> Tensor:
        return _resized(x, size, corners, scales, cubic, antialias)

    @corrects(
        packet.vec, dtypes=FLOATS, when=lambda call: not antialias and _has_awkward_factor(call)
    )
    def by_awkward_factors(x: Tensor, _: None, corners: bool, scales: Sequence[float]) -> Tensor:
        """Resizes by a factor that is rounded up, and cuts to size.

        Ten times 0.7 is 7, but a little less in float32.
        """
        size = scaled_size(x, scales)
        if corners:  # The sizes alone count then.
            return packet.vec(x, size, corners, None)
        keeps_a_size = any(str(old) == str(new) for old, new in zip(x.shape[2:], size, strict=True))
        if keeps_a_size or x.dtype == torch.float64:
            return to_size(x, size, corners, *scales)
        resized = packet.vec(x, None, corners, [_next_float32(scale) for scale in scales])
        for dim, length in enumerate(size, start=2):
            resized = aten.slice(resized, dim, 0, length)
        return resized

    @corrects(packet.vec, dtypes={torch.uint8})
    def by_factors(x: Tensor, size: Sequence[int] | None, corners: bool, scales: Any) -> Tensor:
        size = size or scaled_size(x, scales)
        return to_size(x, size, corners, *(scales or [None] * len(size)))


def _stock_is_wrong(arguments: Any) -> bool:
    sizes = arguments["output_size"]
    is_double = arguments["input"].dtype == torch.float64  # Stock rounds its scale to float32.
    return bool(sizes) and (is_double or (arguments["align_corners"] and type(sizes[0]) is not int))


@corrects(aten.upsample_linear1d.vec, dtypes=FLOATS, when=_stock_is_wrong)
def upsample_linear(x: Tensor, size: Sequence[int], corners: bool, _: None) -> Tensor:
    """Keeps the op as one Resize.

    The stock decomposition divides by the length less one, which can be zero.
    """
    if x.dtype == torch.float64:  # Runtimes have no such Resize.
        return _resized(x, size, corners, [None], cubic=False, antialias=False)
    return aten.upsample_linear1d.default(x, size, corners)


def scaled_size(x: Tensor, scales: Any) -> list[int]:
    return [torch.sym_int(old * scale) for old, scale in zip(x.shape[2:], scales, strict=True)]


def _next_float32(number: float) -> float:
    nearest = np.float32(number)
    return float(nearest if float(nearest) >= number else np.nextafter(nearest, np.float32(np.inf)))


_register(aten.upsample_linear1d)
_register(aten.upsample_bilinear2d)
_register(aten.upsample_trilinear3d)
_register(aten.upsample_bicubic2d, cubic=True)
_register(aten._upsample_bilinear2d_aa, antialias=True)
_register(aten._upsample_bicubic2d_aa, cubic=True, antialias=True)
