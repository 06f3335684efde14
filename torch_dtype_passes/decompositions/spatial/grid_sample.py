"""`grid_sample` on a volume, which ONNX's GridSample takes only from opset 20 on."""

import itertools
import math

import torch
from torch import Tensor

from ...rules.lattice import FLOATS
from ...rules.schemas import aten
from ..registry import as_tensor, corrects, decomposes

_NEAREST = 1
_ZEROS, _REFLECTION = 0, 2


@corrects(aten.grid_sampler_3d, dtypes=FLOATS)
def grid_sampler_3d(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    return aten.grid_sampler(x, grid, mode, padding, aligned)


def _in_samples(coordinates: Tensor, length: int, padding: int, aligned: bool) -> Tensor:
    if padding == _REFLECTION:
        coordinates = 1 - ((coordinates + 1) % 4 - 2).abs()
    last = as_tensor(length - 1, coordinates)
    places = (coordinates + 1) / 2 * last if aligned else ((coordinates + 1) * (last + 1) - 1) / 2
    return places if padding == _ZEROS else places.clamp_min(0).minimum(last)


@decomposes(
    aten.grid_sampler,
    dtypes=FLOATS,
    when=lambda call: call["input"].ndim == 5,
    whole_from=20,
    for_onnx=True,
)
def sample_volume(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    shape = *x.shape[:2], *grid.shape[1:4]
    # Half cannot tell the neighbours on a long axis apart.
    grid = grid.flatten(1, 3).unsqueeze(1).to(torch.promote_types(grid.dtype, torch.float32))
    neighbours = []  # For each axis, the places that are read and their shares.
    for axis, length in enumerate(x.shape[2:]):
        places = _in_samples(grid.select(-1, 2 - axis), length, padding, aligned)
        low = places.round() if mode == _NEAREST else places.floor()
        shares = [torch.ones_like(low)] if mode == _NEAREST else [low + 1 - places, places - low]
        neighbours.append([(low + step, share) for step, share in enumerate(shares)])
    samples, terms = x.flatten(2), []
    for corner in itertools.product(*neighbours):
        index = torch.zeros_like(corner[0][0], dtype=torch.int64)
        is_inside = index == 0
        for (place, _), length in zip(corner, x.shape[2:], strict=True):
            fits = torch.logical_and(place >= 0, place < length)
            index = index * length + torch.where(fits, place, 0).long()
            is_inside = is_inside.logical_and(fits)
        values = samples.gather(2, index.expand(-1, x.shape[1], -1))
        terms.append(torch.where(is_inside, values * math.prod(s for _, s in corner), 0))
    return sum(terms[1:], terms[0]).to(x.dtype).reshape(shape)
