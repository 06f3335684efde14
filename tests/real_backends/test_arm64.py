"""On onnxruntime's ARM64 wheel, under qemu-user."""

import pytest
import torch
from helpers import CPU, normal, parse_graph, randn, relative_error
from real_runs import first_output, lowered_on
from torch import nn

import torch_dtype_passes as tdp
from scripts.half_cases import CASES
from scripts.half_sweep import faults_of
from torch_dtype_passes.onnx.passes.make_names_unique import MakeNamesUnique
from torch_dtype_passes.runtime.rounding import Rounding
from torch_dtype_passes.runtime.strict_runner import StrictRunner

SLICE = "Attention AveragePool Erf Gemm MatMulNBits".split()


@pytest.mark.parametrize("case", [c for c in CASES if c.op in SLICE], ids=lambda case: case.op)
def test_a_slice_of_the_sweep(arm64, case):
    assert list(faults_of(arm64, case, case.lengths[-1], errors := [])) == []
    assert errors


def test_an_average_pool_for_the_cpu_target_loads(arm64):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AvgPool2d(2)).half().eval(), randn(1, 3, 16, 16)
    program = tdp.export(model, (x,), target=CPU, input_names=["x"])
    assert relative_error(first_output(arm64, program, x=x.numpy()), model(x)) < 2e-3


@pytest.mark.parametrize("target", [CPU, "onnxruntime-arm64"])
def test_an_old_max_pool_loads(arm64, target):
    text = "g (float16[1,4,6,6] x) => (float16[1,4,5,5] y) { y = MaxPool<kernel_shape=[2,2]>(x) }"
    program, x = tdp.legalize(parse_graph(text, opset=11), target), randn(1, 4, 6, 6)
    got = first_output(arm64, program, x=x.numpy())
    assert torch.from_numpy(got).equal(nn.functional.max_pool2d(x, 2, 1))


def test_a_global_pool_for_the_cpu_target_is_right(arm64):
    nodes = "a = Conv(x, w) b = Relu(a) c = GlobalAveragePool(b) y = Conv(c, v)"
    weights = {"w": abs(normal(16, 3, 1, 1)) / 8, "v": normal(64, 16, 1, 1)}
    assert lowered_on(arm64, nodes, abs(normal(1, 3, 112, 112)), 1e-2, CPU, **weights)[1] < 1e-2


def test_a_long_matmul_meets_its_tolerance_with_half_weights(arm64):
    record, error = lowered_on(
        arm64, "y = MatMul(x, w)", normal(32, 2048), 2e-3, w=normal(2048, 64)
    )
    assert error < 2e-3 and record.weight_share == 1


def test_a_large_bias_does_not_swallow_a_matmuls_terms(arm64):
    model, x = nn.Linear(1024, 32).half().eval(), randn(1, 16, 1024, scale=0.02)
    model.bias.data += 1
    want, errors = model.double()(x.double()), []
    for target in ("onnx", arm64.target):
        program = tdp.export(model.half(), (x,), input_names=["x"], target=target)
        errors.append(relative_error(first_output(arm64, program, x=x.numpy()), want))
        verdict = tdp.verify(model, program, (x,), target=arm64.target, tolerance=1e-3)
        assert verdict.ok == (target == arm64.target)
    assert errors[0] > 3e-3 and errors[1] < 1e-3


def test_the_error_of_a_convolution_is_foreseen(arm64):
    x, w = normal(1, 256, 8, 8), normal(32, 256, 3, 3)
    record, error = lowered_on(arm64, "y = Conv(x, w)", x, 5e-2, w=w)
    assert error > 3e-3 and 0.8 < record.error / error < 1.25


def test_the_simulation_gives_there_what_it_gives_here(arm64):
    """Its ops are float32 between casts, so no half kernel may take their place."""
    model, x = nn.Sequential(nn.Linear(2048, 8), nn.GELU()).half().eval(), randn(4, 2048)
    program = tdp.export(model, (x,), input_names=["x"])
    (want,) = StrictRunner(program.model)(x)
    Rounding().write_out_casts(program.model)
    MakeNamesUnique()(program.model)
    assert relative_error(first_output(arm64, program, x=x.numpy()), want) < 3e-4
