"""Reading and writing a diagonal. Stock multiplies by a mask, which makes NaN of inf beside it."""

import torch
from torch import Tensor

from ...rules.lattice import FLOATS
from ...rules.schemas import aten
from ..registry import corrects, is_static


def _order_ending_in(dim1: int, dim2: int, ndim: int) -> list[int]:
    """Returns an order for `permute`.

    These ops also run after the retrace, when `movedim` has no translation.
    """
    last = [dim1 % ndim, dim2 % ndim]
    return [dim for dim in range(ndim) if dim not in last] + last


@corrects(aten.diagonal.default, aten.diagonal_copy, aten.linalg_diagonal)
def diagonal(x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    matrices = x.permute(_order_ending_in(dim1, dim2, x.ndim))
    rows, columns = matrices.shape[-2:]
    row, column = max(-offset, 0), max(offset, 0)
    length = torch.sym_max(torch.sym_min(rows - row, columns - column), 0)
    places = torch.arange(length, device=x.device) * (columns + 1) + (row * columns + column)
    return matrices.flatten(-2).index_select(-1, places)


@corrects(aten.diag, when=lambda call: call["self"].ndim == 2)
def diag(x: Tensor, offset: int) -> Tensor:
    return diagonal(x, offset, 0, 1)


@corrects(aten.trace, dtypes=FLOATS)
def trace(x: Tensor) -> Tensor:
    return diagonal(x, 0, 0, 1).sum()


@corrects(aten.diagonal_scatter)
def diagonal_scatter(x: Tensor, diagonal: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    if is_static(diagonal.shape[-1], 0):
        return x.clone()
    order = _order_ending_in(dim1, dim2, x.ndim)
    matrices = x.permute(order)
    rows, columns = (torch.arange(n, device=x.device) for n in matrices.shape[-2:])
    by_row = diagonal.index_select(-1, (rows + min(offset, 0)).clamp(0, diagonal.shape[-1] - 1))
    is_on_it = columns - rows.unsqueeze(-1) == offset
    result = torch.where(is_on_it, by_row.unsqueeze(-1), matrices)
    return result.permute([order.index(dim) for dim in range(x.ndim)])
