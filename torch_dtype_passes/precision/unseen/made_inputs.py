"""Inputs made from a sample: quieter, louder, silent, shifted, and longer."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch

from ...rules.mask_values import MASK_SIZE

_FEWEST_IN_A_SIGNAL = 8  # A shorter vector holds settings, such as a voice's speed.
_SHIFTS = (3, 7, 13)
_CACHE = re.compile("past|cache")


class MadeInput(NamedTuple):
    description: str
    feeds: list[torch.Tensor]


def signals_in(feeds: Sequence[torch.Tensor], inputs: Sequence[ir.Value]) -> set[int]:
    """Returns the positions of the float inputs that are no mask, setting or cache."""
    return {
        position
        for position, (x, value) in enumerate(zip(feeds, inputs, strict=True))
        if x.is_floating_point() and x.numel() >= (2 if x.ndim > 1 else _FEWEST_IN_A_SIGNAL)
        if not _is_a_mask(x) and not _CACHE.search(str(value.name))
    }


def _is_a_mask(x: torch.Tensor) -> bool:
    return bool(((x == 0) | (x == 1) | (x <= -MASK_SIZE)).all())


def at_other_levels(
    feeds: Sequence[torch.Tensor], signals: Collection[int]
) -> list[list[MadeInput]]:
    """Returns series of inputs. Each starts with the one that is least like the sample."""

    def made(description: str, change: Callable[[torch.Tensor], torch.Tensor]) -> MadeInput:
        return MadeInput(
            description, [change(x) if i in signals else x for i, x in enumerate(feeds)]
        )

    series = [
        [
            made("1000 times quieter", lambda x: x / 1000),
            made("30 times quieter", lambda x: x / 30),
        ],
        [made("4 times louder", lambda x: x * 4), made("twice as loud", lambda x: x * 2)],
        [made("silent", torch.zeros_like), made("half silent", _half_silent)],
    ]
    return series if signals else []


def _half_silent(x: torch.Tensor) -> torch.Tensor:
    axis = next(axis for axis, size in enumerate(x.shape) if size > 1)
    return x.index_fill(axis, torch.arange(x.shape[axis] // 2), 0)


def shifted(
    feeds: Sequence[torch.Tensor], inputs: Sequence[ir.Value], signals: Collection[int]
) -> Iterator[MadeInput]:
    """Yields inputs that resemble the sample: the same image or sound, a little further along."""
    axes = {
        i: [a for a, size in enumerate(inputs[i].shape or ()) if a and not isinstance(size, int)]
        for i in signals
    }
    for steps in _SHIFTS if any(axes.values()) else ():
        moved = (
            x.roll([steps] * len(axes[i]), axes[i]) if axes.get(i) else x
            for i, x in enumerate(feeds)
        )
        yield MadeInput(f"shifted by {steps}", list(moved))


def longer(feeds: Sequence[torch.Tensor], inputs: Sequence[ir.Value]) -> Iterator[MadeInput]:
    """Yields the sample twice over, along one dynamic axis at a time.

    Axes of one name grow together. So do those of one size at one position, such as two batches.
    """
    places: dict[tuple[int, int], list[tuple[int, int]]] = {}
    named: dict[str | None, tuple[int, int]] = {}
    for position, (x, value) in enumerate(zip(feeds, inputs, strict=True)):
        for axis, size in enumerate(value.shape or [ir.SymbolicDim(None)] * x.ndim):
            if not isinstance(size, int) and x.shape[axis]:
                key = axis, x.shape[axis]
                key = key if size.value in (None, "", "?") else named.setdefault(size.value, key)
                places.setdefault(key, []).append((position, axis))
    for group in places.values():
        doubled = list(feeds)
        for position, axis in group:
            doubled[position] = torch.cat([doubled[position]] * 2, axis)
        position, axis = group[0]
        yield MadeInput(f"twice as long in axis {axis} of {inputs[position].name!r}", doubled)
