"""Inputs made from a sample, on which a fusion that assumes too much gives another answer.

A fused kernel may ignore a mask, count positions by itself, or fix a size.
"""

from collections.abc import Iterator, Sequence

import onnx_ir as ir
import torch


def inputs_like(
    sample: Sequence[torch.Tensor], inputs: Sequence[ir.Value]
) -> Iterator[list[torch.Tensor]]:
    """Yields other calls of the graph. It may well refuse some."""
    if any(map(_is_a_mask, sample)):
        yield [_with_holes(x) if _is_a_mask(x) else x for x in sample]
    yield [x.roll(1, -1) if x.ndim > 1 and not _is_a_mask(x) else x for x in sample]
    for axes in (slice(1), slice(1, None)):
        longer = [_longer(x, value, axes) for x, value in zip(sample, inputs, strict=True)]
        if any(new is not old for new, old in zip(longer, sample, strict=True)):
            yield longer


def _is_a_mask(x: torch.Tensor) -> bool:
    return x.ndim > 1 and bool(((x == 0) | (x == 1)).all() and x.any())


def _with_holes(mask: torch.Tensor) -> torch.Tensor:
    """Keeps the first key, so that no row is masked throughout."""
    mask = mask.clone()
    mask[..., 1::3], mask[..., 0] = 0, 1
    return mask


def _longer(x: torch.Tensor, value: ir.Value, axes: slice) -> torch.Tensor:
    for axis, size in list(enumerate(value.shape or ()))[axes]:
        if not isinstance(size, int) and x.shape[axis]:
            x = torch.cat([x, x.narrow(axis, 0, 1)], axis)
    return x
