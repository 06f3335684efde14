"""Each sample is its own number, so that picking a neighbour shows."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import check_calls, check_drop_in, check_export

MODES = ["nearest", "nearest-exact"]


def numbered(*shape, dtype=torch.float32):
    return (torch.arange(math.prod(shape)) % 251).reshape(shape).to(dtype)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8])
@pytest.mark.sweep
def test_each_of_eagers_kernels(mode, dtype):
    """1.1 keeps a size of 9, 2.1 doubles it, and 1.7 puts a centre on a border."""

    def model(*images):
        scaled = (F.interpolate(x, None, s, mode) for x in images for s in (1.1, 1.7, 2.1))
        return *scaled, F.interpolate(images[0], 41, None, mode)

    shapes = (1, 1, 9), (1, 1, 9, 9), (1, 1, 9, 120), (1, 1, 4, 9, 9)
    channels_last = numbered(1, 4, 9, 120, dtype=dtype).to(memory_format=torch.channels_last)
    check_export(model, *(numbered(*shape, dtype=dtype) for shape in shapes), channels_last)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_dynamic_length(mode, dtype):
    rows = (numbered(1, 2, length, dtype=dtype) for length in (4, 9, 10, 26, 90))
    check_calls(lambda x: [F.interpolate(x, None, s, mode) for s in (0.7, 1.1, 1.7, 3.0)], *rows)


def test_centres_at_a_dynamic_size():
    def model(x, like):
        return F.interpolate(x, like.shape[2:], mode="nearest-exact")

    sizes = (5, 7), (14, 23), (26, 11), (4, 41)
    check_calls(model, *((numbered(1, 1, old), numbered(1, 1, new)) for old, new in sizes))


def test_the_drop_in_path():
    x = numbered(1, 1, 9, dtype=torch.float64)
    check_drop_in(lambda x: [F.interpolate(x, None, 1.7, mode) for mode in MODES], x)
