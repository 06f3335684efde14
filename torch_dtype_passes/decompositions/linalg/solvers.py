"""Inverses, solutions, determinants and factors of small dense matrices.

Where eager raises for a matrix that is singular or not positive definite, these give inf or NaN.
"""

from typing import Any

import torch
from torch import Tensor

from ...compat.symbols import example_size
from ...rules.lattice import FLOATS
from ...rules.schemas import aten
from ..registry import corrects
from .elimination import (
    below,
    column,
    factor,
    in_order,
    row,
    row_numbers,
    size_of,
    solve_by_substitution,
    solve_with,
    swapping,
)


def _first_of(failed: Tensor) -> Tensor:
    """Returns LAPACK's ``info``: the first step that failed, counted from 1, or else 0."""
    passed = (failed.cumsum(-1) == 0).sum(-1)
    return torch.where(passed == failed.shape[-1], 0, passed + 1).int()


def _identity(like: Tensor) -> Tensor:
    rows, columns = (torch.arange(size, device=like.device) for size in like.shape[-2:])
    return (rows.unsqueeze(1) == columns).to(like.dtype)


@corrects(aten.linalg_inv_ex, dtypes=FLOATS)
def inv_ex(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    both, order, _, diagonal = factor(a)
    return solve_with(both, order, _identity(a)), _first_of(diagonal == 0)


@corrects(aten.linalg_inv, aten.inverse, dtypes=FLOATS)
def inv(a: Tensor) -> Tensor:
    return inv_ex(a)[0]


@corrects(aten._linalg_solve_ex, dtypes=FLOATS)
def solve_and_factors(a: Tensor, b: Tensor, *, left: bool, **_: Any) -> tuple[Tensor, ...]:
    sizes = [list(map(example_size, shape)) for shape in (a.shape[:-1], b.shape)]
    both, order, pivots, diagonal = factor(a if left else a.mT)
    if b.ndim == 1 or sizes[0] == sizes[1]:  # Eager takes these for vectors.
        x = solve_with(both, order, b.unsqueeze(-1)).squeeze(-1)
    elif left:
        x = solve_with(both, order, b)
    else:
        x = solve_with(both, order, b.mT).mT
    return x, both, pivots, _first_of(diagonal == 0)


@corrects(aten.linalg_solve, dtypes=FLOATS)
def solve(a: Tensor, b: Tensor, *, left: bool) -> Tensor:
    return solve_and_factors(a, b, left=left)[0]


@corrects(aten.linalg_solve_triangular, dtypes=FLOATS)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool
) -> Tensor:
    if left:
        return solve_by_substitution(a, b, upper, unitriangular)
    x = solve_by_substitution(a.mT, b.mT, not upper, unitriangular)
    return x.mT


@corrects(aten.triangular_solve, dtypes=FLOATS)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool
) -> tuple[Tensor, Tensor]:
    x = solve_by_substitution(a.mT if transpose else a, b, upper != transpose, unit)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:]).clone()


@corrects(aten.linalg_lu_factor_ex, dtypes=FLOATS)
def lu_factor(a: Tensor, *, pivot: bool, **_: Any) -> tuple[Tensor, Tensor, Tensor]:
    if not pivot:
        raise NotImplementedError("it does not pivot", "Pass pivot=True")
    both, _order, pivots, diagonal = factor(a)
    return both, pivots, _first_of(diagonal == 0)


def _order_of(both: Tensor, pivots: Tensor) -> Tensor:
    rows = order = row_numbers(both)
    for k in range(size_of(both)):
        order = order.gather(-2, swapping(rows, k, column(pivots, k).unsqueeze(-1) - 1))
    return order


@corrects(aten.lu_unpack, dtypes=FLOATS)
def lu_unpack(
    both: Tensor, pivots: Tensor, wants_factors: bool = True, wants_order: bool = True
) -> tuple[Tensor, ...]:
    size, nothing = size_of(both), both.new_zeros(0)
    permutation = (row_numbers(both) == _order_of(both, pivots).mT).to(both.dtype)
    lower, upper = aten.slice(both, -1, 0, size), aten.slice(both, -2, 0, size)
    factors = (lower.tril(-1) + _identity(lower), upper.triu()) if wants_factors else [nothing] * 2
    return permutation if wants_order else nothing, *factors


@corrects(aten.linalg_lu, dtypes=FLOATS)
def lu(a: Tensor, *, pivot: bool) -> tuple[Tensor, ...]:
    both, pivots, _ = lu_factor(a, pivot=pivot)
    return lu_unpack(both, pivots)


@corrects(aten.linalg_lu_solve, dtypes=FLOATS)
def lu_solve(both: Tensor, pivots: Tensor, b: Tensor, *, left: bool, adjoint: bool) -> Tensor:
    order, b = _order_of(both, pivots), b if left else b.mT
    if left != adjoint:
        x = solve_with(both, order, b)
    else:  # With the transposed matrix, whose factors come the other way round.
        x = solve_by_substitution(
            both.mT, solve_by_substitution(both.mT, b, False), True, unit=True
        )
        x = in_order(x, order.sort(-2).indices)
    return x if left else x.mT


@corrects(aten._linalg_slogdet, dtypes=FLOATS)
def slogdet_and_factors(a: Tensor) -> tuple[Tensor, ...]:
    both, _, pivots, diagonal = factor(a)
    is_swapped = pivots != torch.arange(1, a.shape[-1] + 1, device=a.device)
    sign = torch.where(is_swapped, -diagonal, diagonal).sign().prod(-1)
    return sign, diagonal.abs().log().sum(-1), both, pivots


@corrects(aten.linalg_slogdet, aten.slogdet, dtypes=FLOATS)
def slogdet(a: Tensor) -> tuple[Tensor, ...]:
    return slogdet_and_factors(a)[:2]


@corrects(aten.linalg_cholesky_ex, dtypes=FLOATS)
def cholesky_ex(a: Tensor, *, upper: bool, **_: Any) -> tuple[Tensor, Tensor]:
    if not size_of(a):
        return a.clone(), a.new_zeros(a.shape[:-2], dtype=torch.int32)
    rest, columns, heads = a.mT if upper else a, [], []
    for k in range(a.shape[-1]):
        heads.append(row(column(rest, 0), 0))
        first = column(rest, 0) / heads[-1].sqrt()
        columns.append(aten.constant_pad_nd(first, [0, 0, k, 0]))
        rest = aten.slice(below(rest, 0), -1, 1) - below(first, 0) * below(first, 0).mT
    lower, failed = torch.cat(columns, -1), (torch.cat(heads, -1).squeeze(-2) > 0).logical_not()
    return lower.mT if upper else lower, _first_of(failed)


@corrects(aten.linalg_cholesky, dtypes=FLOATS)
def cholesky(a: Tensor, upper: bool) -> Tensor:
    return cholesky_ex(a, upper=upper)[0]


if hasattr(aten, "cholesky"):  # torch 2.14 removed it.
    corrects(aten.cholesky, dtypes=FLOATS)(cholesky)


@corrects(aten.cholesky_solve, dtypes=FLOATS)
def cholesky_solve(b: Tensor, root: Tensor, upper: bool) -> Tensor:
    lower = root.mT if upper else root
    return solve_by_substitution(lower.mT, solve_by_substitution(lower, b, False), True)


@corrects(aten.cholesky_inverse, dtypes=FLOATS)
def cholesky_inverse(root: Tensor, upper: bool) -> Tensor:
    return cholesky_solve(_identity(root), root, upper)
