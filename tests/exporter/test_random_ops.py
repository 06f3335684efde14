"""Random ops have eager's dtype, range, mean and spread on onnxruntime, and differ between runs."""

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, HALVES, Function

import torch_dtype_passes as tdp

DRAWS = 40_000
UNBOUNDED = ("randn", "randn_like", "normal")
OPS = {
    "rand": lambda x: torch.rand(x.shape, dtype=x.dtype),
    "rand_like": torch.rand_like,
    "randn": lambda x: x + torch.randn(x.shape, dtype=x.dtype),
    "randn_like": lambda x: x + torch.randn_like(x),
    "normal": lambda x: torch.normal(1.0, x),
    "bernoulli": torch.bernoulli,
    "dropout": lambda x: F.dropout(x, 0.3, training=True) * 2,
    "multinomial": lambda x: torch.multinomial(x[:4].cumsum(0), DRAWS, replacement=True),
}


def drawn(function, x, **options):
    onnxruntime.set_seed(20_240_229)  # Its generator gives the same numbers for 0 and for 1.
    program = tdp.export(Function(function), (x,), target=CPU, **options)
    onnx.checker.check_model(program.model_proto, full_check=True)
    return program(x)[0], program(x)[0]


@pytest.mark.parametrize(
    ("dtype", "opset"), [(HALVES[0], 20), (HALVES[1], 20), (HALVES[0], 22), (torch.float32, 22)]
)
@pytest.mark.parametrize("name", OPS)
def test_the_distribution_is_eagers(name, dtype, opset):
    x = torch.full((DRAWS,), 0.2, dtype=dtype)
    (got, again), want = drawn(OPS[name], x, opset_version=opset), OPS[name](x)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert not torch.equal(got, again)
    got, want = got.double(), want.double()
    # Seven standard errors of the difference.
    assert abs(got.mean() - want.mean()) < 0.05 * want.std()
    assert abs(got.std() - want.std()) < 0.05 * want.std()
    if name.startswith("rand") and name not in UNBOUNDED:
        assert 0 <= got.min() <= got.max() < 1
    elif name not in UNBOUNDED:
        torch.testing.assert_close(got.unique(), want.unique(), rtol=1e-2, atol=0)


def test_multinomial_without_replacement_draws_each_class_once():
    weights = torch.tensor([1.0, 0.0, 3.0]).repeat(4000, 1)
    got, _ = drawn(lambda w: torch.multinomial(w, 2), weights)
    assert (got.sum(1) == 2).all()
    assert (got[:, 0] == 2).double().mean().item() == pytest.approx(0.75, abs=0.04)
