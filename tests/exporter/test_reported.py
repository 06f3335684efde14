"""Small models after public bug reports, which the other files cover only as part of a kind."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import check_export, first_axis_dynamic, half, ints, randn
from torch import nn

STATIC = {
    "stack of half and float": lambda: (lambda a, b: torch.stack([a, b]), randn(5), torch.randn(5)),
    "int base, float exponent": lambda: (torch.pow, torch.arange(2, 7), torch.rand(5)),
    "float mask in half attention": lambda: (
        F.scaled_dot_product_attention,
        *randn(3, 1, 2, 4, 8).unbind(),
        torch.randn(4, 4),
    ),
    "half into a float LayerNorm": lambda: (nn.LayerNorm(8), randn(2, 8)),
    "bfloat16 Conv": lambda: (
        nn.Conv2d(3, 4, 3).bfloat16(),
        randn(1, 3, 5, 5, dtype=torch.bfloat16),
    ),
    "sum of two masks": lambda: (lambda x: (x > 0.5) + (x < -0.5), torch.randn(8)),
    "cumsum of a mask": lambda: (lambda n: (n != 0).cumsum(-1), ints([0, 1, 2], [2, 0, 1])),
    "half over a large scalar": lambda: (lambda x: x / 1e5, half(2e4, -3e4, 5e4)),
}
DYNAMIC = {
    "int times a ratio of sizes": lambda: (lambda n: n * (n.shape[0] / 4), torch.arange(5)),
    "half over the root of a size": lambda: (lambda x: x / math.sqrt(x.shape[0]), randn(5, 3)),
    "double times a ratio of sizes": lambda: (
        lambda x: x * (x.shape[0] / 3),
        torch.randn(4).double(),
    ),
}


@pytest.mark.parametrize("name", STATIC)
def test_static(name):
    check_export(*STATIC[name]())


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic(name):
    function, *args = DYNAMIC[name]()
    check_export(function, *args, dynamic_shapes=first_axis_dynamic(args))


def test_half_into_a_float_rms_norm_at_opset_23():
    check_export(nn.RMSNorm(8, eps=1e-6), randn(2, 8), opset_version=23)
