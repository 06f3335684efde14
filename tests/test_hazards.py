"""What stays in float32 by its structure, so that the tolerance holds beyond the samples."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import DYNAMIC, as_module, exported, first_axis_dynamic, operand_dtypes
from torch import nn

import torch_dtype_passes as tdp
from benchmarks.measures import strict_error
from torch_dtype_passes.compat.programs import flat_inputs
from torch_dtype_passes.fx.program_draft import ProgramDraft
from torch_dtype_passes.precision.candidates import find_candidates
from torch_dtype_passes.precision.hazards import (
    epsilons,
    magnitudes,
    masks,
    phases,
    positions,
    unsampled,
)
from torch_dtype_passes.precision.hazards.scene import Scene
from torch_dtype_passes.precision.ranges import Ranges, measure

HALF, X = torch.float16, torch.randn(4, 4)


def kept_by(hazard, model, *args, dynamic=False, half=HALF):
    """The names of the ops that this one analysis keeps."""
    program = exported(model, *args, dynamic_shapes=first_axis_dynamic(args) if dynamic else None)
    draft, ranges = ProgramDraft(program), Ranges()
    measure(draft, flat_inputs(program, args, {}), ranges, "it")
    scene = Scene(draft, find_candidates(draft, half), ranges, half)
    found = {node for node, _ in hazard(scene) if node in scene.candidates}
    return " ".join(node.target.overloadpacket.__name__ for node in scene.nodes if node in found)


@pytest.mark.parametrize(
    ("hazard", "function", "kept"),
    [
        (magnitudes.too_large, lambda x: (x.sigmoid() * 900 * 900).log().neg(), "mul log"),
        (magnitudes.too_small, lambda x: (x.tanh() / 900 / 900).exp().neg(), "div exp"),
        (magnitudes.unsafe_inside, lambda x: x.neg().var(), "var"),
        (magnitudes.extreme_constants, lambda x: x.clamp(max=1e6) * 2 + 1e-9, "clamp add"),
        (
            epsilons.epsilon_formulas,
            lambda x: (x / (x.pow(2).mean() + 1e-9).sqrt()).neg(),
            "pow mean add sqrt div",
        ),
        (epsilons.epsilon_formulas, lambda x: x.clamp(1e-10).log10() @ x, "clamp log10"),
        (positions.positions_and_sizes, lambda x: (torch.arange(4.0) * 3).tanh() * x, "mul tanh"),
        (
            phases.arguments_of_periodic_functions,
            lambda x: (x.tanh().cumsum(0) * 9).sin().neg(),
            "cumsum mul sin",
        ),
        (phases.arguments_of_periodic_functions, lambda x: x * 7 % 1 + 1, "mul remainder"),
    ],
)
def test_an_analysis_keeps_its_own_ops_and_no_others(hazard, function, kept):
    assert kept_by(hazard, function, X) == kept


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda x, m: (x @ x + m).softmax(-1) @ x, "add softmax"),
        (lambda x, m: (x @ x + (m > 0).float() * -1e4).softmax(-1), "mul add softmax"),
        (
            lambda x, m: (s := x @ x + m.t(), e := (s - s.amax(-1, True)).exp(), e / e.sum())[2],
            "t add amax sub exp",
        ),
        (lambda x, m: F.scaled_dot_product_attention(x, x, x, m * 2), "mul"),
        (lambda x, m: (x @ x + m.tanh()).softmax(-1), ""),
    ],
)
def test_a_mask_is_what_is_added_to_scores(function, kept):
    assert kept_by(masks.attention_masks, function, X, X.clone()) == kept


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda x: (x.sum(0) * 2 / x.shape[0]).neg(), "sum mul div"),
        (lambda x: (x.cumsum(0) @ X).tanh().neg(), "cumsum matmul tanh"),
        (lambda x: F.layer_norm(x.t() @ x, (4,)).neg(), "matmul layer_norm"),
        (lambda x: (x * x.square().sum().rsqrt()).neg(), "sum rsqrt mul"),
        (lambda x: torch.einsum("na,nb->ab", x, x).sigmoid(), "einsum sigmoid"),
        (lambda x: x.sum(1).neg() + x.mean(), ""),
        (lambda x: (x @ x.t()).softmax(-1) @ x, ""),
    ],
)
def test_a_sum_over_a_dynamic_axis_until_it_is_normalized(function, kept):
    x = torch.randn(6, 4)
    assert kept_by(unsampled.sums_over_dynamic_axes, function, x, dynamic=True) == kept
    assert kept_by(unsampled.sums_over_dynamic_axes, function, x) == ""


def test_a_branch_that_no_sample_took_and_what_follows_it():
    def function(x):
        return (torch.cond(x.abs().sum() < 0, torch.exp, torch.cos, (x,)) * 2).tanh().neg()

    assert kept_by(unsampled.branches_not_taken, function, X) == "mul tanh exp"


class With(nn.Module):
    """``function(layers, *args)``."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *args):
        return self.function(self.layers, *args)


def sum_over_a_dynamic_image():
    def function(layers, x):
        y = layers[0](x).relu() + 1
        return layers[1](y.sum((2, 3)) / (y.shape[2] * y.shape[3]))

    samples = [(torch.rand(1, 3, 32, 32),) for _ in range(3)]
    model = With(function, nn.Conv2d(3, 4, 1), nn.Linear(4, 4))
    return model, samples, (torch.rand(1, 3, 512, 512),), (({2: DYNAMIC, 3: DYNAMIC},),)


def phase_over_a_dynamic_length():
    def function(layers, pitch):
        phase = (pitch * torch.tensor([1.0, 2.0, 3.0]) / 24000).cumsum(1) * 2 * math.pi
        return layers[0](phase.sin())

    *samples, longer = ((200 + 10 * torch.randn(1, n, 1),) for n in (200, 200, 200, 24000))
    return With(function, nn.Linear(3, 16)), samples, longer, (({1: DYNAMIC},),)


def a_float_timestep():
    def function(layers, t, x):
        angles = (t * 1000)[:, None] * torch.exp(torch.arange(16) * (-math.log(10000) / 16))
        return layers[1](x * (1 + layers[0](torch.cat([angles.sin(), angles.cos()], -1))))

    steps = [1.0, 0.75], [0.5, 0.25], [0.6613, 0.3337]
    *samples, other = ((torch.tensor(times), torch.randn(2, 16)) for times in steps)
    return With(function, nn.Linear(32, 16), nn.Linear(16, 16)), samples, other, None


def a_branch_that_no_sample_takes():
    def function(layers, x, flag):
        y = torch.cond(flag, lambda y: y * 1e6, lambda y: y + 1, (layers[0](x),))
        return layers[1](F.layer_norm(y, (8,)))

    *samples, other = ((torch.randn(4, 8), torch.tensor(flag)) for flag in (False, False, True))
    return With(function, nn.Linear(8, 8), nn.Linear(8, 4)), samples, other, None


def a_view_after_attention():
    def function(layers, x):
        q = layers[0](x).view(2, 5, 2, 8).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q).transpose(1, 2).contiguous().view(2, 5, 16)

    return (
        With(function, nn.Linear(16, 16)),
        [(torch.randn(2, 5, 16),)],
        (torch.randn(2, 5, 16),),
        None,
    )


def an_op_of_several_onnx_ops():
    def function(layers, x):
        y = layers[1](F.gelu(layers[0](x)))
        return torch.special.ndtr(y - 3)

    samples = [(torch.randn(4, 16),) for _ in range(2)]
    return With(function, nn.Linear(16, 32), nn.Linear(32, 16)), samples, samples[0], None


def a_padded_row_in_multihead_attention():
    def function(layers, x, keep):
        return layers[0](x, x, x, key_padding_mask=(1 - keep.float()) * -1e9)[0]

    x, model = torch.randn(2, 5, 16), With(function, nn.MultiheadAttention(16, 2, batch_first=True))
    return model, [(x, torch.ones(2, 5).long())], (x, torch.tensor([[1] * 5, [0] * 5])), None


def a_mask_as_an_input_of_a_written_out_softmax():
    def function(layers, x, mask):
        scores = layers[0](x) @ x.mT + mask
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True) @ x

    x, padded = torch.randn(5, 8), torch.full((5, 5), -1e9).triu()
    return With(function, nn.Linear(8, 8)), [(x, torch.zeros(5, 5))], (x, padded), None


@pytest.mark.parametrize(
    "build",
    [
        sum_over_a_dynamic_image,
        phase_over_a_dynamic_length,
        a_float_timestep,
        a_branch_that_no_sample_takes,
        a_view_after_attention,
        an_op_of_several_onnx_ops,
        a_padded_row_in_multihead_attention,
        a_mask_as_an_input_of_a_written_out_softmax,
    ],
)
def test_the_tolerance_holds_on_other_inputs_with_every_matmul_in_half(build):
    model, samples, other, shapes = build()
    lowered = tdp.lower_precision(as_module(model), HALF, samples, dynamic_shapes=shapes)
    program = tdp.export(lowered)
    for args in (*samples, other):
        assert strict_error(program.model, args, model(*args)) <= 1e-2
    assert operand_dtypes(program, "MatMul") | operand_dtypes(program, "Gemm") == {"FLOAT16"}
    assert tdp.explain(program).lowering.matmul_share == 1
