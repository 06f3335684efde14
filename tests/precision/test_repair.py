"""`lower_precision` on half, bfloat16 and autocast models."""

import copy

import pytest
import torch
from helpers import Function, Overflowing, exported, operand_dtypes, randn
from torch import nn

import torch_dtype_passes as tdp
from benchmarks.measures import strict_error
from torch_dtype_passes.errors import DtypeWarning

HALF = torch.float16


def interface_of(program):
    graph = program.model.graph
    return [(value.name, value.dtype) for value in (*graph.inputs, *graph.outputs)]


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Linear(16, 16), layer)
    model[0].weight.data *= 900
    return model, randn(1, 6, 16)


@pytest.mark.parametrize("build", [encoder, lambda: (Overflowing(), randn(2, 5, 8))])
def test_a_half_model_that_overflows_comes_back_right(build):
    model, x = build()
    model = model.half().eval()
    repaired = tdp.lower_precision(model, HALF, [x])
    program, want = tdp.export(repaired), copy.deepcopy(model).float()(x.float())
    assert strict_error(program.model, (x,), want) <= 1e-2
    assert interface_of(program) == interface_of(tdp.export(model, (x,)))
    assert {weight.dtype for weight in repaired.state_dict.values()} == {HALF}
    assert 0 < tdp.explain(program).lowering.matmul_share < 1
    assert tdp.verify(model, program, x).ok


def test_even_if_nothing_can_be_half():
    model, x = Function(lambda x: (x + 900) - 900), randn(8)
    with pytest.warns(UserWarning, match="runs nothing in float16") as caught:
        repaired = tdp.lower_precision(model, HALF, [x], 1e-3)
    assert caught.pop(DtypeWarning).filename == __file__
    torch.testing.assert_close(repaired.module()(x), x, atol=1e-4, rtol=0)


def test_a_bfloat16_checkpoint_goes_to_float16():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)).bfloat16().eval()
    x = randn(4, 8, dtype=torch.bfloat16)
    program = tdp.export(tdp.lower_precision(model, HALF, [x], 3e-3))
    assert operand_dtypes(program, "Gemm") == {"FLOAT16"}
    assert {dtype.name for _, dtype in interface_of(program)} == {"BFLOAT16"}
    everything = tdp.export(tdp.lower_precision(model, HALF, [x], 1e-3, lower_io=True))
    assert len(tdp.explain(everything)) == 0


def test_an_autocast_model():
    class Autocast(Overflowing):
        def forward(self, x):
            with torch.autocast("cpu", dtype=HALF):
                return super().forward(x)

    model, x = Autocast(), torch.randn(2, 5, 8)
    program = tdp.export(tdp.lower_precision(exported(model, x), HALF, [x]))
    assert [dtype.name for _, dtype in interface_of(program)] == ["FLOAT", "FLOAT16"]
    assert strict_error(program.model, (x,), Overflowing.forward(model, x)) <= 1e-2


def test_written_buffers_and_bit_casts_keep_their_dtypes():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4).half())

        def forward(self, x):
            self.total += x
            return x * 300 * 300 / 9e4, x.view(torch.int16), x.view(torch.int16).view(HALF) + 1

    model, x = Model().eval(), randn(4)
    module = tdp.lower_precision(exported(model, x), HALF, [x]).module()
    torch.testing.assert_close(module(x), (x, x.view(torch.int16), x + 1))
    assert module.total.dtype == HALF


def test_a_lowered_program_can_be_lowered_again():
    model, x = nn.Linear(8, 8).eval(), torch.randn(4, 8)
    again = tdp.lower_precision(tdp.lower_precision(model, HALF, [x]), torch.bfloat16, [x], 0.05)
    assert (tdp.explain(again).lowering.dtype, again.state_dict["bias"].dtype) == (
        "bfloat16",
        torch.bfloat16,
    )
