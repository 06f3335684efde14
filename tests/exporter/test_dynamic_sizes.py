"""Exports with a dynamic axis, run at other sizes than the example's."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    DYNAMIC,
    Function,
    assert_right,
    check_export,
    first_axis_dynamic,
    op_types,
    randn,
)

import torch_dtype_passes as tdp

F32 = torch.float32


def check_sizes(function, sizes, dtype=F32, **options):
    """The last of three axes has each size in turn. The first size is the example's."""
    inputs = [randn(2, 6, size, dtype=torch.float64, scale=9).to(dtype) for size in sizes]
    shapes = (({2: DYNAMIC},),)
    program = tdp.export(
        Function(function), inputs[:1], dynamic_shapes=shapes, target=CPU, **options
    )
    for x in inputs:
        assert_right(program, function(x), (x,))
    return program


@pytest.mark.parametrize("dtype", [F32, torch.float16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.adaptive_avg_pool1d(x.abs(), 4),
        lambda x: F.adaptive_avg_pool2d(x.abs(), (4, 5)),
        lambda x: F.adaptive_avg_pool3d(x[None].abs(), (1, None, 3)),
        lambda x: F.adaptive_max_pool1d(x, 4, return_indices=True),
        lambda x: F.adaptive_max_pool2d(x, (4, 2), return_indices=True),
        lambda x: F.adaptive_max_pool3d(x[None], 1),
    ],
)
@pytest.mark.sweep
def test_adaptive_pooling(function, dtype):
    check_sizes(function, [8, 3, 13, 20], dtype)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.chunk(2, -1),
        lambda x: x.split(5, -1),
        lambda x: x.split([2, x.shape[-1] - 3, 1], -1),
        lambda x: x.split(4, 1),
    ],
)
def test_a_split_needs_no_sequence(function, dtype, optimize):
    program = check_sizes(function, [8, 7, 10], dtype, optimize=optimize)
    assert "SplitToSequence" not in op_types(program)


@pytest.mark.parametrize("function", [torch.fft.hfft, torch.fft.irfft, torch.fft.hfftn])
def test_a_real_signal_is_longer_than_its_spectrum(function):
    check_sizes(function, [5, 9, 4])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_real_signal_along_the_first_axis(dtype):
    args, other = (torch.randn(5, 3, dtype=dtype),), torch.randn(6, 3, dtype=dtype)
    model = Function(lambda x: torch.fft.irfft(x, dim=0))
    program = tdp.export(model, args, dynamic_shapes=(({0: DYNAMIC},),), target=CPU)
    assert_right(program, model(other), (other,))


def test_float64_is_resized_by_the_exact_factor():
    check_sizes(lambda x: F.interpolate(x, scale_factor=0.6, mode="linear"), [8, 11], torch.float64)


@pytest.mark.parametrize("dim", [0, 1, -1, None])
def test_repeat_by_a_dynamic_size(dim):
    def function(x, frames):
        return x.repeat_interleave(frames.shape[0], dim=dim)

    args = torch.randn(2, 4), torch.randn(3)
    program = check_export(function, *args, dynamic_shapes=first_axis_dynamic(args))
    others = torch.randn(3, 4), torch.randn(5)
    assert_right(program, function(*others), others)
