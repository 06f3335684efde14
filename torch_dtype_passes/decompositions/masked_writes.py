"""Writing through a mask, and finding its elements, with no size that depends on data.

The running count of a mask says which of the values each of its elements takes.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..rules.schemas import aten
from .registry import as_tensor, corrects, is_static


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _with_spare(x: Tensor, dim: int) -> Tensor:
    """Adds a slot of zeros at index 0 of ``dim``, for the reads and writes that do not count."""
    shape = list(x.shape)
    shape[dim] = 1
    return torch.cat([x.new_zeros(shape), x], dim)


def _nth(x: Tensor, dim: int, counts: Tensor) -> Tensor:
    """Counts from 1. An axis of one element broadcasts, and an empty one is no error."""
    if is_static(x.shape[dim], 1):
        return x
    return _with_spare(x, dim).index_select(dim, counts.clamp_max(x.shape[dim]))


def true_positions(mask: Tensor, size: int) -> Tensor:
    """Returns the flat positions of a mask's first ``size`` true elements.

    Past its last they are -1.
    """
    flat = mask.reshape(-1)
    slots = torch.where(flat, flat.cumsum(0), 0).clamp_max(size + 1)
    positions = torch.arange(flat.shape[0], device=mask.device)
    return aten.slice(positions.new_full((size + 2,), -1).index_put((slots,), positions), 0, 1, -1)


@corrects(aten.nonzero_static)
def nonzero_static(x: Tensor, *, size: int, fill_value: int) -> Tensor:
    if not x.ndim or is_static(x.numel(), 0):
        return x.new_full((size, x.ndim), fill_value, dtype=torch.int64)
    positions = true_positions(x.bool(), size)
    rest, coordinates = positions.clamp_min(0), []
    for length in (torch.sym_max(n, 1) for n in reversed(x.shape)):
        coordinates.append(rest % length)
        rest = rest // length
    return torch.where(positions.unsqueeze(1) < 0, fill_value, torch.stack(coordinates[::-1], 1))


@corrects(
    aten.index_put.default,
    aten._unsafe_index_put.default,
    when=lambda call: any(map(_is_mask, call["indices"])),
)
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    (at, first), *others = ((at, index) for at, index in enumerate(indices) if index is not None)
    if others:
        return _put_beside_other_indices(x, indices, values, accumulate)
    after = x.ndim - at - first.ndim
    values = values.reshape([*[1] * x.ndim, 1, *values.shape][-(at + 1 + after) :])
    spread = [1] * first.ndim if is_static(values.shape[at], 1) else first.shape
    values = _nth(values, at, first.reshape(-1).cumsum(0))
    values = values.reshape([*values.shape[:at], *spread, *values.shape[at + 1 :]])
    mask = first.reshape([*first.shape, *[1] * after])
    return torch.where(mask, x + values if accumulate else values, x)


def _put_beside_other_indices(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    """Writes as often as the masks could ask for. The writes too many go to a spare place."""
    shape, sizes = [], iter(x.shape)  # With one axis for each mask.
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    masks = {dim: index for dim, index in given.items() if _is_mask(index)}
    for dim in range(len(indices)):
        shape.append(math.prod(next(sizes) for _ in range(masks[dim].ndim if dim in masks else 1)))
    shape += sizes

    rows = {dim: index for dim, index in given.items() if dim not in masks and index.ndim}
    lengths = [index.shape[-1] for index in rows.values()]
    most = functools.reduce(torch.sym_max, [*lengths, *(shape[dim] for dim in masks)])
    slots = torch.arange(1, most + 1, device=x.device)
    counts = {dim: mask.sum() for dim, mask in masks.items()}
    broadcast = torch.stack([*counts.values(), *(as_tensor(n, slots) for n in lengths)])
    is_wanted = torch.logical_and(slots <= broadcast.amax(), broadcast.amin() > 0)

    given |= {dim: _nth(index, -1, slots) for dim, index in rows.items()}
    for dim, mask in masks.items():
        positions = true_positions(mask, shape[dim])
        given[dim] = _nth(positions, 0, slots.minimum(counts[dim])).clamp_min(0)
    spare = min(masks)
    given[spare] = torch.where(is_wanted, given[spare] + 1, 0)

    # Indices that are not neighbours put their axes first.
    are_neighbours = max(given) - min(given) + 1 == len(given)
    after = len(shape) - (max(given) + 1 if are_neighbours else len(given))
    if values.ndim > after:
        values = _nth(values, -1 - after, slots)
    places = [given.get(dim) for dim in range(len(indices))]
    result = aten.index_put(_with_spare(x.reshape(shape), spare), places, values, accumulate)
    return aten.slice(result, spare, 1).reshape(x.shape)
