"""What needs no ARM64 backend. `tests/real_backends` has the rest."""

import platform

import pytest
import torch
from helpers import CPU, operand_dtypes, randn
from torch import nn

import torch_dtype_passes as tdp

ARM64 = "onnxruntime-arm64"


@pytest.mark.parametrize("target", [CPU, ARM64])
def test_what_is_grossly_wrong_there_runs_in_float32(target):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AvgPool2d(2)).half().eval()
    program = tdp.export(model, (randn(1, 3, 8, 8),), target=target)
    assert operand_dtypes(program, "AveragePool") == {"FLOAT"}
    assert operand_dtypes(program, "Conv") == {"FLOAT16"}


def test_on_an_arm64_machine_the_cpu_target_foresees_its_half_sums(monkeypatch):
    model, x = nn.Linear(4096, 16).eval(), torch.randn(2, 8, 4096)
    lowered = tdp.lower_precision(model, torch.float16, [x], 2e-3, target=ARM64)
    assert operand_dtypes(tdp.export(lowered), "MatMul") == {"FLOAT"}
    for machine, dtype in (("x86_64", "FLOAT16"), ("aarch64", "FLOAT")):
        monkeypatch.setattr(platform, "system", lambda: "Linux")
        monkeypatch.setattr(platform, "machine", lambda machine=machine: machine)
        lowered = tdp.lower_precision(model, torch.float16, [x], 2e-3, target=CPU)
        assert operand_dtypes(tdp.export(lowered), "MatMul") == {dtype}


@pytest.mark.parametrize(("keys", "dtype"), [(256, "FLOAT16"), (1500, "FLOAT")])
def test_attention_over_many_keys_stays_in_float32_at_any_tolerance(keys, dtype):
    class Attention(nn.Linear):
        def forward(self, x):
            return (super().forward(x[:4]) @ x.T).softmax(-1) @ x

    x = torch.randn(keys, 8)
    program = tdp.export(
        tdp.lower_precision(Attention(8, 8).eval(), torch.float16, [x], 0.5, target=ARM64)
    )
    products = [node for node in program.model.graph if node.op_type == "MatMul"]
    assert products[-1].inputs[0].dtype.name == dtype
