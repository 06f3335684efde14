"""The model of a sum that is kept in half, against adding the terms one by one."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import WEBGPU, parse_graph, randn, relative_error

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime.half_nodes import HalfNodes
from torch_dtype_passes.runtime.strict_runner import StrictRunner
from torch_dtype_passes.targets.target import backend_for

MATMUL = "g (float16[M,K] a, float16[K,N] b) => (float16[M,N] y) { y = MatMul(a, b) }"


def one_by_one(a, b):
    total = np.zeros((len(a), b.shape[1]), np.float16)
    for column, row in zip(a.numpy().T, b.numpy(), strict=True):
        total += np.outer(column, row)
    return total


def in_the_graph(a, b):
    backend = backend_for(tdp.Target(WEBGPU), 20)
    return StrictRunner(ir.from_proto(parse_graph(MATMUL)), backend)(a, b)[0]


def in_the_search(a, b):
    (node,) = ir.from_proto(parse_graph(MATMUL.replace("float16", "float"))).graph
    nodes = HalfNodes(backend_for(tdp.Target(WEBGPU), 20), torch.float16)
    (result,) = nodes.run(node, [0, 1], [a.float().numpy(), b.float().numpy()], pytest.fail)
    return torch.from_numpy(result).half()


@pytest.mark.parametrize("model", [in_the_graph, in_the_search])
@pytest.mark.parametrize("terms", [32, 512, 4096])
@pytest.mark.parametrize(
    "shaped", [lambda x: x, torch.abs, lambda x: (x - 1).relu()], ids=["any", "positive", "sparse"]
)
def test_its_error_is_that_of_the_real_sum(model, terms, shaped):
    a, b = shaped(randn(32, terms)), randn(terms, 32)
    b = b.abs() if shaped is torch.abs else b
    exact = a.double() @ b.double()
    foreseen, real = (relative_error(add(a, b), exact) for add in (model, one_by_one))
    assert 1 / 1.5 < foreseen / real < 1.5


@pytest.mark.parametrize("model", [in_the_graph, in_the_search])
def test_small_whole_numbers_add_exactly(model):
    a, b = torch.randint(-3, 4, (2, 8, 16)).half()
    assert torch.equal(model(a, b.T), a @ b.T)


def test_it_gives_the_same_answer_each_time():
    a, b = randn(8, 512), randn(512, 8)
    assert torch.equal(in_the_graph(a, b), in_the_graph(a, b))
