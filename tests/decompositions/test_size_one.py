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
