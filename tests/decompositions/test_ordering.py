import math

import pytest
import torch
from helpers import HALVES, Function, check_calls, check_export
from hypothesis import given
from hypothesis import strategies as st

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime.strict_runner import StrictRunner

DTYPES = [torch.int8, *HALVES, torch.float64]


def tied(*shape, dtype=torch.float32):
    return torch.randint(-2, 2, shape).to(dtype)


def ordered(x):
    sorts = (x.sort(stable=True, dim=d, descending=bool(d)) for d in (0, 1))
    picks = x.median(1), x.median(0, keepdim=True), x.median(), x.nanmedian()
    return *sorts, x.argsort(stable=True), *picks, x.kthvalue(1, 0).values


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sweep
def test_ties_give_eagers_indices(dtype):
    calls = [tied(*shape, dtype=dtype) for shape in ((3, 9), (1, 1), (4, 40))]
    check_calls(ordered, *calls)
    check_export(lambda x: (x.cummax(1), x.cummin(0), x.mode(1), x.mode(0, True)), calls[0])


def test_bools_and_single_numbers():
    check_export(lambda x: (x.cummax(1), x.sort(stable=True), x.mode()), torch.rand(2, 7) < 0.5)
    check_export(
        lambda x: (x.cummin(0), x.cumprod(0), x.sort(stable=True), x.kthvalue(1), x.median(0)),
        torch.tensor(3.0),
    )


@pytest.fixture(scope="module")
def on_any_row():
    def every(x):
        return *ordered(x), x.nanmedian(1).values, x.cummax(1), x.cummin(1)

    shapes = (({1: torch.export.Dim("n", max=40)},),)
    program = tdp.export(Function(every), (torch.ones(1, 5),), dynamic_shapes=shapes)
    return every, StrictRunner(program.model)


@given(st.lists(st.sampled_from([0, 1, -1, 2.5, math.inf, -math.inf, math.nan]), min_size=1))
def test_nan_is_above_inf(on_any_row, row):
    (every, graph), x = on_any_row, torch.tensor([row[:40]], dtype=torch.float32)
    want = torch.utils._pytree.tree_leaves(every(x))
    torch.testing.assert_close(list(graph(x)), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("length", [5, 100])
@pytest.mark.parametrize("pick", [lambda x: x.kthvalue(3), torch.mode], ids=["kthvalue", "mode"])
def test_a_tied_index_names_an_equal_element(pick, length):
    x = tied(8, length)
    program = tdp.export(Function(pick), (x,))
    values, indices = program(x)
    assert values.equal(pick(x).values) and x.gather(1, indices[:, None])[:, 0].equal(values)
    assert len(program.model.graph) < 60


def test_sorting_what_a_filter_left():
    scores = tied(20)
    check_calls(lambda x: x[x > 0].sort(stable=True, descending=True), scores, scores.clamp_max(0))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sweep
def test_cumprod(dtype):
    calls = [(torch.rand(2, n, dtype=torch.float64) * 4 - 2).to(dtype) for n in (5, 1, 19)]
    check_calls(lambda x: (x.cumprod(1), x[:, :1].cumprod(0, dtype=torch.float64)), *calls)


def test_cumprod_overflows_only_where_a_running_product_does():
    rows = [[first, *[10.0] * 60] for first in (0, 1e-30, -1, math.inf, math.nan)]
    rows += [[1e30, *[0.1] * 60], [0, math.inf, *[1] * 59]]
    check_export(lambda x: x.cumprod(1).unbind(1), torch.tensor(rows))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_histc(dtype):
    x = torch.cat([torch.randint(-1, 10, (50,)), torch.full((3000,), 3)]).to(dtype)
    check_calls(lambda x: (x.histc(8, 0, 7), x.histc(4)), x[:60], x[:50], x[60:63])
    assert check_export(lambda x: x.float().histc(8, 0, 7), x)(x)[0].max() > 3000
