import numpy as np
import pytest
import torch
from helpers import module_of

from torch_dtype_passes.samples.calls import read_sample

X = torch.ones(2)
MODEL = module_of(lambda self, x, scale: x * scale)


@pytest.mark.parametrize(
    "sample",
    [(X, X), [X.numpy(), X], {"scale": X, "x": X}, ((X,), {"scale": X}), (X, {"scale": X})],
)
def test_every_form_of_a_sample_is_the_same_call(sample):
    call = read_sample(torch.export.export(MODEL, (X, X.clone())), sample, "it")
    assert not call.kwargs and np.array_equal(call.args, [X, X])
    assert all(value is not X for value in call.args)
