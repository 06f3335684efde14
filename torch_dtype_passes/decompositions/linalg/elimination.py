"""Gaussian elimination and substitution, written out row by row for any batch of small matrices."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...rules.schemas import aten

LARGEST = 32  # A row costs some thirty ops.
_ELSEWHERE = "compute it outside the graph and pass the result in"


def size_of(a: Tensor) -> int:
    """Returns the number of rows, which is how many steps an elimination takes."""
    if any(type(size) is not int for size in a.shape[-2:]):
        raise NotImplementedError(
            "it is written out row by row, and the size of its matrix is dynamic",
            f"Leave the last two axes out of dynamic_shapes, or {_ELSEWHERE}",
        )
    if (size := min(a.shape[-2:])) > LARGEST:
        raise NotImplementedError(
            f"it is written out row by row, for at most {LARGEST} rows, and its matrix has {size}",
            f"Split the matrix into blocks, or {_ELSEWHERE}",
        )
    return size


def row(a: Tensor, k: int) -> Tensor:
    return aten.slice(a, -2, k, k + 1)


def column(a: Tensor, k: int) -> Tensor:
    return aten.slice(a, -1, k, k + 1)


def below(a: Tensor, k: int) -> Tensor:
    return aten.slice(a, -2, k + 1)


def row_numbers(a: Tensor) -> Tensor:
    """Returns the row numbers as a column, for each matrix."""
    return torch.arange(a.shape[-2], device=a.device).unsqueeze(1).expand(*a.shape[:-1], 1)


def swapping(rows: Tensor, k: int, pivot: Tensor) -> Tensor:
    return torch.where(rows == k, pivot, torch.where(rows == pivot, k, rows))


def in_order(b: Tensor, order: Tensor) -> Tensor:
    """Returns the rows of ``b`` that a column of numbers names. The batches broadcast."""
    places = order + torch.zeros_like(b, dtype=torch.int64)
    return b.expand(places.shape).gather(-2, places)


class Factors(NamedTuple):
    both: Tensor  # L below the diagonal, and U.
    order: Tensor  # The row of the matrix that each row came from, as a column.
    pivots: Tensor  # The row that each step swapped with, counted from 1 as in LAPACK.
    diagonal: Tensor


def factor(a: Tensor) -> Factors:
    """Computes an LU factorization.

    Each step takes the first of the largest elements left in its column, as LAPACK does.
    """
    steps, columns = size_of(a), torch.arange(a.shape[-1], device=a.device)
    rows = order = row_numbers(a)
    pivots, heads = ([like.new_zeros(*a.shape[:-2], 0, 1)] for like in (rows, a))
    for k in range(steps):
        pivot = below(column(a, k), k - 1).abs().argmax(-2, keepdim=True) + k
        swap = swapping(rows, k, pivot)
        a, order = a.gather(-2, swap.expand(a.shape)), order.gather(-2, swap)
        head = column(top := row(a, k), k)
        shares = column(a, k) / torch.where(head == 0, 1, head)
        eliminated = torch.where(columns == k, shares, a - shares * top)
        a = torch.where(torch.logical_and(rows > k, columns >= k), eliminated, a)
        pivots.append(pivot)
        heads.append(head)
    swaps, diagonal = (torch.cat(parts, -2).squeeze(-1) for parts in (pivots, heads))
    return Factors(a, order, (swaps + 1).int(), diagonal)


def solve_by_substitution(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    """Solves with one triangle of ``a``, and never reads the other."""
    if not size_of(a):
        return a @ b
    if upper:
        return solve_by_substitution(a.flip(-2, -1), b.flip(-2), False, unit).flip(-2)
    rest, solved = b + torch.zeros_like(column(a, 0)), []  # The batches broadcast.
    for k in range(a.shape[-1]):
        factors = column(a, k)
        solved.append(row(rest, 0) if unit else row(rest, 0) / row(factors, k))
        rest = below(rest, 0) - below(factors, k) * solved[-1]
    return torch.cat(solved, -2)


def solve_with(both: Tensor, order: Tensor, b: Tensor) -> Tensor:
    return solve_by_substitution(
        both, solve_by_substitution(both, in_order(b, order), False, unit=True), True
    )
