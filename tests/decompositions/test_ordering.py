import math

import pytest
import torch
from helpers import HALVES, Function, check_calls, check_export
from hypothesis import given
from hypothesis import strategies as st

import torch_dtype_passes as tdp
from torch_dtype_passes.backends.strict_runner import StrictRunner
from torch_dtype_passes.decompositions.quickselect import LONGEST_ROW, selected_index

DTYPES = [torch.int8, *HALVES, torch.float64]


def tied(*shape, dtype=torch.float32):
    return torch.randint(-2, 2, shape).to(dtype)


def ordered(x):
    sorts = (x.sort(stable=True, dim=d, descending=bool(d)) for d in (0, 1))
    picks = x.median(1), x.median(0, keepdim=True), x.median(), x.nanmedian()
    return *sorts, x.argsort(stable=True), *picks, x.kthvalue(1, 0).values


@pytest.mark.parametrize("dtype", DTYPES)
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


@pytest.mark.parametrize("length", range(1, LONGEST_ROW + 1))
def test_quickselect_leaves_ties_where_eager_does(length):
    x = tied(300, length)
    x[:150] = torch.where(x[:150] == 0, math.nan, x[:150])
    for rank in range(length):
        want = x.kthvalue(rank + 1, keepdim=True).indices
        assert selected_index(x, rank, length).equal(want)
        assert selected_index(x, rank, LONGEST_ROW).equal(want)


def test_a_tied_kth_value_has_eagers_index_in_a_short_row():
    check_export(lambda x: x.kthvalue(3, 0), tied(5, 40, dtype=torch.bfloat16))
    calls = tied(40, 4), tied(9, 2), tied(40, 16), torch.randn(3, 50)
    check_calls(lambda x: x.kthvalue(2, keepdim=True), *calls)


def test_a_kth_value_alone_pays_nothing_for_its_index():
    program = tdp.export(Function(lambda x: x.kthvalue(3).values), (tied(2, 7),))
    assert len(program.model.graph) < 50


@pytest.mark.xfail(raises=AssertionError, reason="In a long row eager's index follows no rule.")
@pytest.mark.parametrize("pick", [lambda x: x.kthvalue(11), torch.mode], ids=["kthvalue", "mode"])
def test_ties_in_a_long_row_give_eagers_indices(pick):
    check_export(pick, tied(8, 100))


def test_a_tied_kth_value_has_the_index_of_a_stable_sort_in_a_long_row():
    x = tied(4, 30)
    values, indices = tdp.export(Function(lambda x: x.kthvalue(11)), (x,))(x)
    assert values.equal(x.kthvalue(11).values)
    assert indices.equal(x.argsort(stable=True)[:, 10])


def test_only_an_index_in_a_long_row_gets_a_warning(recwarn):
    x = tied(4, 30)
    check_export(lambda x: (x.mode(0), x.mode().values), x)
    assert not any("equal element" in str(warning.message) for warning in recwarn)
    with pytest.warns(UserWarning, match=r"aten\.mode.* at .*another equal element"):
        tdp.export(Function(torch.mode), (x,))


def test_sorting_what_a_filter_left():
    scores = tied(20)
    check_calls(lambda x: x[x > 0].sort(stable=True, descending=True), scores, scores.clamp_max(0))


@pytest.mark.parametrize("dtype", DTYPES)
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
