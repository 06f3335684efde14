import pytest
import torch
from helpers import aten, check_calls, check_drop_in, check_export, ints, op_types, randn

ALL = slice(None)


def mask(*shape, count):
    return (torch.randperm(torch.Size(shape).numel()) < count).reshape(shape)


def assigned(key):
    def function(x, values, *indices):
        x = x.clone()
        x[key(*indices)] = values
        return x

    return function


# A key, the shape of its mask, and the shape of the values for a mask with n true elements.
KEYS = {
    "first": (lambda m: m, (3,), lambda n: (n, 4, 5)),
    "middle": (lambda m: (ALL, m), (4,), lambda n: (3, n, 1)),
    "last": (lambda m: (..., m), (5,), lambda n: (n,)),
    "two axes": (lambda m: (ALL, m), (4, 5), lambda n: (3, n)),
    "all axes": (lambda m: m, (3, 4, 5), lambda n: (n,)),
    "a row": (lambda m: (ALL, m), (4,), lambda n: (1, 1, 1, 5)),
    "a number": (lambda m: (..., m), (4, 5), lambda n: ()),
    "after an int": (lambda m: (1, ALL, m), (5,), lambda n: (4, n)),
    "after a slice": (lambda m: (slice(1, 3), m), (4,), lambda n: (n, 5)),
}


@pytest.mark.parametrize("name", KEYS)
def test_assignment_through_one_mask(name):
    key, shape, values = KEYS[name]
    calls = [(randn(3, 4, 5), randn(*values(n)), mask(*shape, count=n)) for n in (2, 0, 1, 3)]
    assert "NonZero" not in op_types(check_calls(assigned(key), *calls))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float64])
def test_every_size_may_be_dynamic(dtype):
    calls = [
        (randn(b, n, dtype=dtype), randn(b, k, dtype=dtype), mask(n, count=k))
        for b, n, k in ((2, 5, 3), (1, 1, 1), (4, 9, 0))
    ]
    check_calls(assigned(lambda m: (ALL, m)), *calls)


def test_updating_what_a_mask_reads():
    def function(x, m):
        x = x.clone()
        x[:, m] *= 3
        return x, aten.index_put(x, [None, m], x[:1, :1], True)

    check_calls(function, *((randn(2, 4), mask(4, count=n)) for n in (2, 0, 4)))


BESIDE = {
    "next to it": (lambda m, i: (ALL, m, i), (4,), lambda n: (3, n)),
    "apart": (lambda m, i: (i, ALL, m), (5,), lambda n: (n, 4)),
    "two axes": (lambda m, i: (m, i), (3, 4), lambda n: (n,)),
    "a number": (lambda m, i: (m, i), (3,), lambda n: ()),
}


@pytest.mark.parametrize("name", BESIDE)
def test_a_mask_beside_an_index(name):
    key, shape, values = BESIDE[name]
    # A mask with one true element broadcasts, and so does one index.
    counts = (2, 2, 2), (3, 3, 3), (1, 3, 3), (3, 1, 3), (0, 1, 0), (0, 0, 0)
    calls = [
        (randn(3, 4, 5), randn(*values(n)), mask(*shape, count=true), ints(-1, 0, 1)[:indices])
        for true, indices, n in counts
    ]
    check_calls(assigned(key), *calls)


def test_two_masks_and_a_column_of_indices():
    x, i, masks = randn(3, 4, 5), ints([2], [0]), (mask(4, count=2), mask(5, count=2))
    check_export(assigned(lambda i, a, b: (i, a, b)), x, randn(2, 2), i, *masks)
    check_drop_in(assigned(lambda a, b: (ALL, a, b)), x, randn(3, 2), *masks)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.bfloat16, torch.float64])
def test_the_other_reads_and_writes_by_index(dtype):
    def function(x, index, source):
        reduced = [
            x.index_reduce(1, index, source, how, include_self=own)
            for how, own in (("prod", True), ("mean", False), ("amax", False), ("amin", True))
        ]
        puts = x.put(index - 2, source[0], accumulate=True), x.put(index[:1], source[0, :1])
        return *reduced, *puts, x.masked_select(x[0] > 0), x.diagonal_scatter(source[0, :1], -1)

    calls = [
        (
            randn(2, n, dtype=dtype, scale=3),
            ints(*index),
            randn(2, len(index), dtype=dtype, scale=3),
        )
        for n, index in ((4, (1, 0, 1)), (6, (5, 5, 2, 5, 0)))
    ]
    check_calls(function, *calls)


@pytest.mark.filterwarnings("ignore:The reduce argument")
def test_scatter_with_its_older_reductions():
    def function(x, index):
        return x.scatter(1, index, 3, reduce="multiply"), x.scatter(1, index, x, reduce="add")

    check_export(function, randn(2, 4), ints([0, 0, 3], [1, 2, 1]))


def test_nonzero_static():
    def function(x):
        return [x.nonzero_static(size=size, fill_value=-7) for size in (1, 4, 30)]

    check_calls(function, randn(2, 3).relu(), torch.zeros(4, 1).half(), randn(5, 4).relu())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_repeat_interleave_to_a_given_size(dtype):
    def function(x, repeats, like):
        size = like.shape[0]
        whole = torch.repeat_interleave(repeats, output_size=size)
        return whole, x.repeat_interleave(repeats, 1, output_size=size)

    counts = (0, 2, 0, 3), (1, 4, 0)
    calls = [(randn(2, len(n), 3), ints(*n, dtype=dtype), torch.ones(sum(n))) for n in counts]
    check_calls(function, *calls, (randn(2, 2, 3), ints(4, 3, dtype=dtype), torch.ones(7)))


def test_rolling_by_a_dynamic_amount():
    check_calls(lambda x: (torch.fft.fftshift(x), x.roll(x.shape[0])), randn(4, 5), randn(3, 1))
