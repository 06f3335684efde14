"""A remedy that `verify` offers cures the graph."""

import json
import math

import pytest
import torch
from helpers import Attention, Function, half, inside, randn
from torch import nn

import torch_dtype_passes as tdp


class Norm(nn.Module):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()


def variance_overflows():
    model = nn.Sequential(nn.Linear(16, 16), Norm(), nn.Linear(16, 16))
    model[0].bias.data[3] = 800
    return model, randn(4, 16), "aten.pow.Tensor_Scalar"


def phase_is_noise():
    oscillator = Function(lambda pitch: torch.sin((pitch / 24000).cumsum(1) * 2 * math.pi))
    return nn.Sequential(nn.Identity(), oscillator), randn(1, 24000) + 1800, "aten.sin.default"


@pytest.mark.parametrize("build", [variance_overflows, phase_is_noise])
def test_a_model_that_is_broken_in_eager_too(build):
    model, x, op = build()
    model = model.half().eval()
    verdict = tdp.verify(model, tdp.export(model, (x,)), (x,))
    assert not verdict.ok
    assert (verdict.eager_break.op, verdict.eager_break.module) == (op, "1")
    assert "The model is broken in float16" in str(verdict) and op in verdict.to_html()
    assert (verdict.remedy.opmath, "lower_precision" in verdict.remedy.text) == (None, True)


@pytest.mark.filterwarnings("ignore:lower_precision runs nothing")
@pytest.mark.parametrize("build", [variance_overflows, phase_is_noise])
def test_lower_precision_cures_it(build):
    model, x, _ = build()
    repaired = tdp.lower_precision(model.half().eval(), torch.float16, [x])
    assert tdp.verify(model, tdp.export(repaired), (x,)).ok


def test_one_overflow_to_minus_infinity_among_many_elements_is_found():
    norm = Function(lambda x: nn.functional.rms_norm(x.float() + 1, (64,)))
    model, x = nn.Sequential(Function(lambda x: x * 300), norm).eval(), randn(4096, 64)
    x[7, 7] = -300
    verdict = tdp.verify(model, tdp.export(model, (x,)), (x,))
    for found in (verdict.first_divergence, verdict.eager_break):
        assert (found.kind, found.module) == ("overflow", "0")


def test_an_encoder_layer_is_cured_by_opmath():
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)
    model, args = nn.Sequential(nn.Linear(16, 16), layer), (randn(1, 6, 16),)
    model[0].weight.data *= 900
    model = model.half().eval()
    remedy = tdp.verify(model, tdp.export(model, args), args).remedy
    assert remedy.opmath == tdp.Opmath(modules=["1.self_attn"])
    assert tdp.verify(model, tdp.export(model, args, opmath=remedy.opmath), args).ok


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Attention(gain) for gain in (900, 1, 900, 900, 1, 900))
        self.half().eval()

    def forward(self, x):
        for block in self.blocks:
            x = (x + block(x)).tanh()
        return x


def test_one_run_and_one_remedy_for_four_overflowing_blocks():
    model, args = Blocks(), (randn(2, 5, 8),)
    verdict = tdp.verify(model, tdp.export(model, args), args)
    loud = [f"blocks.{n}" for n in (0, 2, 3, 5)]
    assert [site.module for site in verdict.overflows] == loud
    assert all(name in text for name in loud for text in (str(verdict), verdict.to_html()))
    assert json.loads(verdict.to_json())["remedy"]["opmath"]["modules"] == loud
    assert eval(f"dict({verdict.remedy})", {"Opmath": tdp.Opmath}) == {
        "opmath": verdict.remedy.opmath
    }
    assert tdp.verify(model, tdp.export(model, args, opmath=verdict.remedy.opmath), args).ok


def test_a_remedy_keeps_what_the_user_already_widened():
    model, args = Blocks(), (randn(2, 5, 8),)
    program = tdp.export(model, args, opmath=tdp.Opmath(modules=["blocks.0"]))
    verdict = tdp.verify(model, program, args)
    assert verdict.first_divergence.module == "blocks.2"
    assert tdp.verify(model, tdp.export(model, args, opmath=verdict.remedy.opmath), args).ok


@pytest.mark.parametrize("opmath", [False, True])
def test_opmath_is_not_offered_where_a_result_itself_overflows(opmath):
    model, args = inside(lambda x: x * x / x), (half(300, 1),)
    remedy = tdp.verify(model, tdp.export(model, args, opmath=opmath), args).remedy
    assert (remedy.opmath, "lower_precision" in remedy.text) == (None, True)


def test_opmath_is_not_offered_again_for_a_tolerance_that_half_cannot_meet():
    model, args = nn.Sequential(nn.Linear(8, 8), nn.SiLU()).half().eval(), (randn(4, 8),)
    remedy = tdp.verify(model, tdp.export(model, args, opmath=True), args, tolerance=1e-5).remedy
    assert (remedy.opmath, "lower_precision" in remedy.text) == (None, True)


def test_a_stock_graph_that_export_gets_right_needs_no_option():
    model, args = inside(lambda x: x * 1e5), (half(1e-3, 2e-3),)
    remedy = tdp.verify(model, torch.onnx.export(model, args, verbose=False), args).remedy
    assert remedy.text == "Export the model through torch_dtype_passes.export."


def test_a_lowered_graph_that_overflows_on_other_inputs():
    square = Function(lambda x: (x * x + 1).log())
    model, calm = nn.Sequential(nn.Linear(8, 8), square, nn.Linear(8, 8)).eval(), torch.randn(4, 8)
    program, loud = torch.export.export(model, (calm,)), calm * 1e3
    lowered = tdp.lower_precision(program, torch.float16, [calm], 0.05)
    remedy = tdp.verify(model, tdp.export(lowered), (loud,)).remedy
    assert remedy.keep_float32 == tdp.Opmath(modules=["1"])
    again = tdp.lower_precision(
        program, torch.float16, [calm], 0.05, keep_float32=remedy.keep_float32
    )
    assert tdp.verify(model, tdp.export(again), (loud,)).ok
