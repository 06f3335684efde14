import math

import pytest
import torch
from helpers import CPU, DYNAMIC, Function, check_calls, check_drop_in, check_export
from torch import linalg

import torch_dtype_passes as tdp

FLOATS = [torch.float32, torch.float64]


def matrices(*batch, size=4, dtype=torch.float32):
    """Well conditioned, with their large elements off the diagonal."""
    turned = torch.eye(size).roll(1, 0) * 3
    return (turned + torch.rand(*batch, size, size) / size).to(dtype)


def test_systems():
    def function(a, b):
        solved = linalg.solve(a, b[..., 0]), linalg.solve(a, b.mT, left=False)
        return *solved, linalg.solve(a[0], b), a.matrix_power(-2)

    check_export(function, matrices(3, dtype=torch.float64), torch.rand(3, 4, 2).double())


def test_any_batch():
    calls = [(matrices(n, size=3), torch.rand(n, 3, 2)) for n in (2, 1, 5)]
    check_calls(lambda a, b: (linalg.solve(a, b), linalg.slogdet(a)), *calls)


def test_a_small_pivot_is_passed_over_as_in_eager():
    a = torch.tensor([[[1e-20, 1], [1, 1]], [[0, 2], [-3, 1]], [[1, 2], [-1, 5]]])
    check_drop_in(lambda a: (a.inverse(), linalg.lu_factor_ex(a), linalg.lu(a), a.slogdet()), a)


@pytest.mark.parametrize("upper", [False, True])
def test_only_one_triangle_is_read(upper):
    def function(a, b):
        options = [{}, {"left": False}, {"unitriangular": True}]
        root = linalg.cholesky(a, upper=upper)
        solved = [linalg.solve_triangular(a, b, upper=upper, **given) for given in options]
        return *solved, root, b.cholesky_solve(root, upper), root.cholesky_inverse(upper)

    a = torch.rand(2, 3, 3) + 3 * torch.eye(3)
    unread = torch.ones(3, 3, dtype=torch.bool).triu(1)
    check_export(function, a.masked_fill(unread.T if upper else unread, math.nan), torch.rand(3, 3))


def test_solving_with_stored_factors():
    def function(a, b):
        factors = linalg.lu_factor(a)
        options = [{"left": left, "adjoint": adjoint} for left in (0, 1) for adjoint in (0, 1)]
        return [linalg.lu_solve(*factors, b, **{k: bool(v) for k, v in o.items()}) for o in options]

    check_export(function, matrices(2, size=3), torch.rand(3, 3))


def test_a_singular_matrix_says_so():
    def function(a):
        return linalg.slogdet(a), linalg.inv_ex(a).info, linalg.cholesky_ex(a).info

    check_export(function, torch.tensor([[[1.0, 2], [2, 4]], [[0, 0], [0, 1]], [[2, 0], [0, 1]]]))
    program = tdp.export(Function(linalg.inv), (torch.eye(2),), target=CPU)
    assert not program(torch.ones(2, 2))[0].isfinite().any()


def test_a_determinant_too_large_for_its_dtype():
    check_export(linalg.slogdet, matrices(size=5) * 1e20)


def test_a_program_that_was_decomposed_before():
    def function(a):
        return linalg.inv(a), linalg.solve(a, a[0]), linalg.slogdet(a), linalg.cholesky(a @ a.mT)

    a = matrices(size=2)
    program = torch.export.export(Function(function), (a,)).run_decompositions()
    want = torch.utils._pytree.tree_leaves(function(a))
    torch.testing.assert_close(list(tdp.export(program, target=CPU)(a)), want)
    assert tdp.verify(program, tdp.export(program), (a,)).ok


def test_the_error_checks_that_a_retrace_brings_in_are_dropped():
    def function(a):
        a = a.clone()
        a[0] += 1
        return linalg.lu_factor(a), linalg.solve_ex(a, a.T + 5, check_errors=True).result

    check_export(function, matrices(size=2))


@pytest.mark.parametrize(
    ("size", "shapes", "message"),
    [
        (33, None, "linalg_inv.*at most 32 rows.*has 33.*Split the matrix"),
        (3, (({0: DYNAMIC, 1: DYNAMIC},),), "linalg_inv.*dynamic.*Leave the last two axes out"),
    ],
)
def test_large_and_dynamic_matrices_are_refused(size, shapes, message):
    with pytest.raises(tdp.DtypeError, match=message):
        tdp.export(Function(linalg.inv), (torch.eye(size),), dynamic_shapes=shapes)


def test_lowering_leaves_a_system_in_float32():
    model, a = Function(lambda a: linalg.inv(a @ a) @ a), matrices(2)
    lowered = tdp.lower_precision(model, torch.float16, [a])
    assert tdp.explain(lowered).lowering.matmul_share == 1
    assert tdp.verify(model, tdp.export(lowered), (a,)).ok


@pytest.mark.parametrize("dtype", FLOATS)
def test_distances(dtype):
    def function(a, b):
        orders = 0, 0.5, 1, 2, 3, math.inf
        return [(torch.cdist(a, b, p), torch.pdist(b, p)) for p in orders]

    sizes = (5, 4), (2, 7), (1, 2)
    calls = [(torch.randn(2, m, 3).to(dtype), torch.randn(n, 3).to(dtype)) for m, n in sizes]
    check_calls(function, *calls)
    check_export(lambda a, b: torch.cdist(a, b, math.inf), calls[0][0][:0], calls[0][1])
    check_drop_in(lambda a, b: (torch.cdist(a, b), torch.cdist(a, b, 1)), *calls[0])
