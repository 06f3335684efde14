"""Masks are made safe for half once, and no cast lies inside what a backend fuses."""

import math

import numpy as np
import pytest
import torch
from helpers import Function, normal, op_types, operand_dtypes, parse_graph
from torch import nn

import torch_dtype_passes as tdp
from benchmarks.measures import strict_error

HALF, LOWEST = torch.float16, torch.finfo(torch.float32).min


class Layers(nn.ModuleList):
    def __init__(self, masking, gain=1.0):
        super().__init__(nn.Linear(8, 8) for _ in range(3))
        self.masking, self.gain = masking, gain

    def forward(self, x, mask):
        for layer in self:
            x = layer(x)
            x = x + self.masking(x @ x.mT * self.gain, mask).softmax(-1) @ x
        return x


def both_ways(model, args, *options):
    yield tdp.export(tdp.lower_precision(model.eval(), HALF, [args], *options))
    yield tdp.lower_precision(tdp.export(model, args), HALF, [args], *options)


KEEP = torch.ones(5, 5, dtype=torch.bool)
MASKINGS = {
    "a float input": (lambda scores, mask: scores + mask, lambda keep: (~keep) * LOWEST),
    "filled": (lambda scores, keep: scores.masked_fill(~keep, -1e9), lambda keep: keep),
    "two masks": (
        lambda scores, keep: torch.where(KEEP.tril(), scores, -1e9) + (1 - keep.float()) * -1e9,
        lambda keep: keep,
    ),
}


@pytest.mark.parametrize(("masking", "mask_of"), MASKINGS.values(), ids=MASKINGS)
def test_attention_is_half_throughout_though_no_sample_has_padding(masking, mask_of):
    model, x = Layers(masking), torch.randn(5, 8) / 2
    padded = x, mask_of(KEEP.tril(1))
    for program in both_ways(model, (x, mask_of(KEEP))):
        assert operand_dtypes(program, "Softmax") == {"FLOAT16"} and len(tdp.explain(program)) <= 6
        assert strict_error(program.model, padded, model(*padded)) < 3e-3
        nothing = x * 30, mask_of(~KEEP)
        assert math.isfinite(strict_error(program.model, nothing, model(*nothing)))


def test_a_row_of_minus_infinity_still_gives_zeros():
    class Zeroing(nn.Linear):
        def forward(self, x, mask):
            x = super().forward(x)
            return (x @ x.mT + mask).softmax(-1).nan_to_num(0) @ x

    model, x = Zeroing(8, 8), torch.randn(5, 8)
    padded = x, torch.where(KEEP.tril(-1), 0, -math.inf)
    for program in both_ways(model, (x, torch.zeros(5, 5))):
        assert strict_error(program.model, padded, model(*padded)) < 3e-3


def test_a_fully_masked_row_in_the_samples_keeps_the_softmax_in_float32_if_it_matters():
    model = Layers(lambda scores, keep: scores + (1 - keep.float()) * -1e4)
    args = torch.randn(5, 8), KEEP.tril(-1)
    for program in both_ways(model, args):
        assert operand_dtypes(program, "Softmax") == {"FLOAT"}
        assert operand_dtypes(program, "MatMul") == {"FLOAT16"}
        assert strict_error(program.model, args, model(*args)) < 1e-2


def test_explain_names_the_attention_that_the_tolerance_broke():
    class Offset(nn.Linear):
        def forward(self, x, bias):
            x = super().forward(x)
            return (x @ x.mT + bias).softmax(-1) @ x

    # Half has no digits left for the scores beside this bias.
    model, args = (
        nn.ModuleDict({"block": Offset(8, 8)}),
        (torch.randn(5, 8), torch.full((5, 5), 900.0)),
    )
    model.forward = lambda x, bias: model["block"](x, bias)
    for program in both_ways(model, args):
        report = tdp.explain(program)
        assert report.lowering.broken_units == (("attention", "block"),)
        assert "the attention in block has casts inside" in str(report)


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def test_a_gelu_whose_cube_would_overflow_is_one_half_op_or_float32_throughout():
    model = nn.Sequential(nn.Linear(8, 8), Function(tanh_gelu), nn.Linear(8, 8)).eval()
    x = torch.randn(4, 8) * 100
    whole, pieces = (
        tdp.export(tdp.lower_precision(model, HALF, [x], opset_version=n), opset_version=n)
        for n in (20, 18)
    )
    assert operand_dtypes(whole, "Gelu") == {"FLOAT16"} and len(tdp.explain(whole)) == 2
    assert operand_dtypes(pieces, "Mul") == {"FLOAT"} and "Gelu" not in op_types(pieces)
    assert max(strict_error(p.model, (x,), model(x)) for p in (whole, pieces)) < 3e-3


def test_a_tiny_bias_of_a_file_adds_no_cast():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).eval(), torch.randn(2, 4, 8)
    model[0].bias.data *= 1e-6
    assert len(tdp.explain(tdp.lower_precision(tdp.export(model, (x,)), HALF, [x]))) == 2


def test_verify_does_not_blame_a_mask_that_was_raised():
    text = """g (float[4,8] x, float[4,4] mask) => (float[4,8] y) { t = Transpose(x)
        s = MatMul(x, t) [masked] m = Add(s, mask) p = Softmax(m) y = MatMul(p, x) }"""
    model, mask = parse_graph(text), np.triu(np.full((4, 4), -1e9, "f"), 1)
    half = tdp.lower_precision(model, torch.float16, samples := [(normal(4, 8), mask)])
    (layer,) = (
        x
        for x in tdp.verify(model, half, samples=samples).layers
        if x.module == "masked" and x.op == "Add"
    )
    assert layer.dtype == "float16" and layer.error < 1e-2
