"""A dynamic size that is 1 in the example must not broadcast or vanish in a decomposition."""

import pytest
import torch
import torch.nn.functional as F
from helpers import check_calls, randn

from benchmarks.conformance import calls, judge

FUNCTIONS = {
    "adaptive average pool": lambda x: F.adaptive_avg_pool1d(x.t(), 3),
    "adaptive max pool": lambda x: F.adaptive_max_pool1d(x, 3, return_indices=True),
    "cumprod": lambda x: x.cumprod(0),
    "logcumsumexp": lambda x: x.logcumsumexp(0),
    "diagonal": lambda x: x.diagonal(),
    "mode": lambda x: x.mode(0).values,
    "variance": lambda x: x.var(0),
    "variance without a degree of freedom": lambda x: x.var(0, correction=3),
}


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_example_of_size_one(name):
    check_calls(FUNCTIONS[name], *(randn(rows, 5, dtype=torch.float32) for rows in (1, 2, 7)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "only"), [("size-one", "^trace$"), ("layers", "AdaptiveAvg")])
def test_a_sampled_call(family, only):
    assert judge.judge(calls.draw(0, 0, family, only), "export") == ("right", "")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_resizing_with_aligned_corners_to_one_sample(dtype):
    def function(x, like):
        return F.interpolate(x, like.shape[0], mode="linear", align_corners=True)

    check_calls(function, *((randn(1, 2, 5, dtype=dtype), randn(n)) for n in (7, 1, 3)))


def test_antialiasing_past_the_border_gives_zero():
    resize = torch.ops.aten._upsample_bilinear2d_aa
    check_calls(lambda x: resize(x, (3, 3), False, 1.7, 0.9), randn(1, 2, 10, 1).float())
