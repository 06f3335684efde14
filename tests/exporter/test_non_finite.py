"""An infinity or a NaN stays where eager has it, and nowhere else."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import OLDEST_TORCH, check_calls, check_drop_in, check_export, op_types, randn

from benchmarks.conformance import calls, judge
from benchmarks.conformance.call import FLOATS

NAN, INF = math.nan, math.inf


def with_specials(dtype):
    """A NaN takes each place in a row once, since a backend's maximum may depend on the place."""
    rows = [[NAN, 0.5, -2], [0.25, NAN, 0], [-1, 0.75, NAN], [-INF, INF, 3], [0, 1, -4]]
    return torch.tensor(rows, dtype=dtype)


def masked_around(x, offset):
    is_kept = torch.ones_like(x, dtype=torch.bool).triu(offset).tril(offset)
    return x.masked_fill(~is_kept, -INF)


@pytest.mark.parametrize("check", [check_export, check_drop_in])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_diagonal_ignores_the_mask_around_it(check, dtype):
    def model(x):
        main, upper = masked_around(x, 0), masked_around(x, 2)
        trace = (main[0].float() if OLDEST_TORCH else main[0]).trace()  # It has no half kernel.
        aliases = trace, main[0].diag(), torch.linalg.diagonal(upper, offset=2)
        return main.diagonal(0, 1, 2), torch.diagonal_copy(upper, -2, -1, 1), *aliases

    check(model, randn(2, 4, 5).to(dtype))


@pytest.mark.parametrize("offset", [-2, 0, 1])
def test_a_diagonal_of_dynamic_sides(offset):
    shapes = (5, 2, 7), (8, 2, 3), (3, 2, 3)
    check_calls(lambda x: x.diagonal(offset, 0, 2), *(randn(*shape) for shape in shapes))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.int64])
def test_a_diagonal_of_integers_and_one_outside_the_matrix(dtype):
    x = torch.arange(12).reshape(3, 4).remainder(5).to(dtype)
    check_export(lambda x: (x.diagonal(-1), x.diagonal(4), x.diagonal(-7)), x)


@pytest.mark.parametrize("check", [check_export, check_drop_in])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_clamp_keeps_the_infinity_at_its_open_end(check, dtype):
    def model(x):
        return x.clamp(min=0.5), x.clamp_max(0.5), x.clamp_min(x[4, 1]), F.normalize(x[3:])

    check(model, with_specials(dtype))


def test_an_open_end_costs_no_node():
    assert op_types(check_export(lambda x: x.clamp(min=0.5), randn(3))) == ["Clip"]


@pytest.mark.parametrize("order", [INF, -INF])
@pytest.mark.parametrize("dtype", FLOATS)
def test_an_infinity_norm_keeps_a_nan(order, dtype):
    def model(x):
        norm = torch.linalg.vector_norm
        whole = norm(x, order), norm(x[4], order, keepdim=True), norm(x[0, 0], order)
        return norm(x, order, 1), x.norm(order, 0, True), x[1].dist(x[4], order), *whole

    check_export(model, with_specials(dtype))


def test_cdist_skips_a_nan_that_pdist_keeps():
    check_export(lambda x: (torch.cdist(x, x, INF), F.pdist(x, INF)), with_specials(torch.float32))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_nan_passes_for_no_number(dtype):
    def model(x):
        return x.heaviside(x[4]), x.angle(), x.logit(1e-6), torch.special.logit(x, 0.3)

    check_export(model, with_specials(dtype))


@pytest.mark.xfail(strict=True, reason="ONNX leaves open what Sign gives for NaN.")
def test_the_sign_of_a_nan():
    check_export(torch.sign, with_specials(torch.float32))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("index", range(4))
def test_a_sampled_call(index):
    call = calls.draw(0, index, "non-finite", only="^(diag|trace|clamp|renorm)$")
    assert not all(tensor.isfinite().all() for tensor in call.tensors)
    assert judge.judge(call, "export") == ("right", "")
