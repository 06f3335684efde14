"""A default session fuses neighbours, so these run on one."""

import numpy as np
import pytest
import torch
from helpers import (
    CPU,
    Function,
    assert_same,
    check_calls,
    check_export,
    on_onnxruntime,
    op_types,
    parse_graph,
    randn,
)

import torch_dtype_passes as tdp

F32 = torch.float32
TRANSPOSED = {
    "plain": lambda a, v: a.mT @ v,
    "scaled": lambda a, v: (a.mT * 2) @ v,
    "behind a sum": lambda a, v: (a.mT + a.relu().mT) @ v,
}


@pytest.mark.parametrize("form", TRANSPOSED)
@pytest.mark.parametrize("dtype", [torch.float16, F32])
def test_a_transposed_matrix_times_a_vector(form, dtype):
    check_export(TRANSPOSED[form], randn(4, 4, dtype=dtype), randn(4, dtype=dtype))
    check_calls(TRANSPOSED[form], *[(randn(2, n, 3).to(dtype), randn(n).to(dtype)) for n in (3, 5)])


def test_the_default_target_is_guarded_and_tensorrt_is_not():
    model, args = Function(TRANSPOSED["plain"]), (randn(4, 4, dtype=F32), randn(4, dtype=F32))
    program = tdp.export(model, args)
    assert_same(program(*args), model(*args))
    assert op_types(tdp.legalize(program, CPU)) == op_types(program)
    assert op_types(tdp.export(model, args, target="tensorrt")) == ["Transpose", "MatMul"]


@pytest.mark.parametrize("opset", [9, 13])
def test_a_file_with_a_transposed_matrix_times_a_vector(opset):
    text = "g (float[2,2] a, float[2] v) => (float[2] y) { t = Transpose(a) y = MatMul(t, v) }"
    a, v = np.float32([[1, 2], [3, 4]]), np.float32([1, 10])
    (y,) = on_onnxruntime(tdp.legalize(parse_graph(text, opset), CPU), a=a, v=v)
    assert y.tolist() == [31, 42]


def norm(centre=lambda x: x - x.mean(-1, keepdim=True), power=2, keepdim=True):
    weight, bias = randn(4, dtype=F32), randn(4, dtype=F32)

    def function(x):
        x = centre(x)
        return x / (x.pow(power).mean(-1, keepdim) + 0.1).sqrt() * weight + bias

    return function


FALSE_NORMS = {
    "fourth power": ({"power": 4}, (4, 4)),
    "spread without its axis": ({"keepdim": False}, (4, 4)),
    "mean without its axis": ({"centre": lambda x: x - x.mean(-1)}, (4, 4)),
    "mean first": ({"centre": lambda x: x.mean(-1, keepdim=True) - x}, (4, 4)),
    "of a vector": ({}, (4,)),
    "of a vector, not centred": ({"centre": lambda x: x}, (4,)),
    "of a column": ({"centre": lambda x: x}, (4, 1)),
}


@pytest.mark.parametrize("form", FALSE_NORMS)
def test_what_only_looks_like_a_layer_norm(form):
    options, shape = FALSE_NORMS[form]
    check_export(norm(**options), randn(*shape, dtype=F32))


@pytest.mark.parametrize("options", [{}, {"centre": lambda x: x}])
def test_a_true_norm_is_left_to_be_fused(options):
    assert "Reshape" not in op_types(check_export(norm(**options), randn(3, 4, dtype=F32)))


def test_verify_runs_a_real_session_where_a_guard_is_missing():
    model, args = Function(TRANSPOSED["plain"]), (randn(4, 4, dtype=F32), randn(4, dtype=F32))
    stock = torch.onnx.export(model, args, verbose=False)
    verdict = tdp.verify(model, stock, args, target=CPU)
    is_right = torch.allclose(stock(*args)[0], model(*args), atol=1e-5)  # A later release may be.
    assert (verdict.runner, verdict.ok) == (CPU, is_right)
    assert is_right or "legalize" in str(verdict.remedy)

    verdict = tdp.verify(model, tdp.legalize(stock, CPU), args, target=CPU)
    assert (verdict.runner, verdict.ok) == (None, True)
