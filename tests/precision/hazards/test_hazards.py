"""What stays in float32 by its structure, so that the tolerance holds beyond the samples."""

import math

import pytest
import torch
import torch.nn.functional as F
from analyses import analyses_of
from helpers import DYNAMIC, Function, as_module, exported, first_axis_dynamic, operand_dtypes
from torch import nn

import torch_dtype_passes as tdp
from benchmarks.measures import strict_error
from torch_dtype_passes.precision.hazards import (
    coordinates,
    epsilons,
    front_ends_and_heads,
    lengths,
    magnitudes,
    masks,
    phases,
    positions,
    unsampled,
    whole_numbers,
    written_out,
)

HALF, X = torch.float16, torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


def names_of(hazard, analysis):
    kept = analysis.by_group(hazard(analysis.facts))
    ids = (analysis.groups.ids[group] for group in analysis.groups.candidates if group in kept)
    return " ".join(name.partition("#")[0] for _, name in ids)


def kept_by(hazard, model, *args, dynamic=False):
    """The names of the ops that this one analysis keeps: in the program, and in its ONNX file."""
    program = exported(model, *args, dynamic_shapes=first_axis_dynamic(args) if dynamic else None)
    return " | ".join(names_of(hazard, analysis) for analysis in analyses_of(program, args))


@pytest.mark.parametrize(
    ("hazard", "function", "kept"),
    [
        (
            magnitudes.too_large,
            lambda x: (x.sigmoid() * 900 * 900).log().neg(),
            "mul log | Mul Log",
        ),
        (magnitudes.too_small, lambda x: (x.tanh() / 900 / 900).exp().neg(), "div exp | Div Exp"),
        (
            magnitudes.unsafe_inside,
            lambda x: F.rms_norm(x.neg(), (4,)),
            "rms_norm | RMSNormalization",
        ),
        (
            magnitudes.extreme_constants,
            lambda x: x.clamp(max=1e6) * 2 + 1e-9,
            "clamp add | Clip Add",
        ),
        (
            epsilons.epsilon_formulas,
            lambda x: (x / (x.pow(2).mean() + 1e-9).sqrt()).neg(),
            "pow mean add sqrt div | Pow ReduceMean Squeeze Add Sqrt Div",
        ),
        (epsilons.epsilon_formulas, lambda x: x.clamp(1e-10).log10() @ x, "clamp log10 | Clip Log"),
        (
            phases.arguments_of_periodic_functions,
            lambda x: (x.tanh().cumsum(0) * 9).sin().neg(),
            "cumsum mul sin | CumSum Mul Sin",
        ),
        (
            phases.arguments_of_periodic_functions,
            lambda x: x * 7 % 1 + 1,
            "mul remainder | Mul Mod",
        ),
    ],
)
def test_an_analysis_keeps_its_own_ops_and_no_others(hazard, function, kept):
    assert kept_by(hazard, function, X) == kept


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda x, m: (x.tanh() + m).softmax(-1) @ x, "add softmax | Add Softmax"),
        # Attention applies its mask in half, so only what makes the mask is kept.
        (lambda x, m: (x @ x + m).softmax(-1) @ x, " | "),
        (lambda x, m: (x @ x + (m > 0).float() * -1e4).softmax(-1), "mul | Mul"),
        (lambda x, m: ((x @ x + m) * 2).softmax(-1), "add mul softmax | Add Mul Softmax"),
        (
            lambda x, m: (s := x @ x + m.t(), e := (s - s.amax(-1, True)).exp(), e / e.sum())[2],
            "t add amax sub exp | Transpose Add ReduceMax Sub Exp",
        ),
        (lambda x, m: F.scaled_dot_product_attention(*[x[None, None]] * 3, m * 2), "mul | Mul"),
        (lambda x, m: (x @ x + m.tanh()).softmax(-1), " | "),
    ],
)
def test_a_mask_is_what_is_added_to_scores(function, kept):
    assert kept_by(masks.attention_masks, function, X, X.clone()) == kept


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda x: (x.sum(0) * 2 / x.shape[0]).neg(), "sum mul div | ReduceSum Mul Div"),
        (lambda x: (x.cumsum(0) @ X).tanh().neg(), "cumsum matmul tanh | CumSum MatMul Tanh"),
        (
            lambda x: F.layer_norm(x.t() @ x, (4,)).neg(),
            "matmul layer_norm | MatMul LayerNormalization",
        ),
        (
            lambda x: (x * x.square().sum().rsqrt()).neg(),
            "sum rsqrt mul | ReduceSum Sqrt Reciprocal Mul",
        ),
        (lambda x: torch.einsum("na,nb->ab", x, x).sigmoid(), "einsum sigmoid | Einsum Sigmoid"),
        (lambda x: x.sum(1).neg() + x.mean(), " | "),
        (lambda x: (x @ x.t()).softmax(-1) @ x, " | "),
    ],
)
def test_a_sum_over_a_dynamic_axis_until_it_is_normalized(function, kept):
    x = torch.randn(6, 4)
    assert kept_by(unsampled.sums_over_dynamic_axes, function, x, dynamic=True) == kept
    assert kept_by(unsampled.sums_over_dynamic_axes, function, x) == " | "


def test_arithmetic_on_positions_until_it_is_bounded():
    def function(x):
        return (torch.arange(x.shape[0]).float() * 3).tanh()[:, None] * x

    assert (
        kept_by(positions.positions_and_sizes, function, X, dynamic=True) == "mul tanh | Mul Tanh"
    )


def test_a_branch_that_no_sample_took_and_nothing_after_it():
    def function(x):
        return (torch.cond(x.abs().sum() < 0, torch.exp, torch.cos, (x,)) * 2).tanh().neg()

    assert kept_by(unsampled.branches_not_taken, function, X) == "exp | Exp"


class With(nn.Module):
    """``function(layers, *args)``."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *args):
        return self.function(self.layers, *args)


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda x: ((e := x.exp()) / e.sum(-1, True)).neg(), "exp sum div | Exp ReduceSum Div"),
        (
            lambda x: (x * (x * x).mean(0, True).add(0.1).rsqrt()).neg(),
            "mul mean add rsqrt mul | Mul ReduceMean Add Sqrt Reciprocal Mul",
        ),
        (
            lambda x: (x - x.mean(-1, True)) / (x.square().sum(-1, True) / 4).sqrt(),
            "square sum div sqrt div | Pow ReduceSum Div Sqrt Div",
        ),
        (
            lambda x: x * (1 / x.abs().sum()),
            "abs sum reciprocal mul mul | Abs ReduceSum Reciprocal Mul",
        ),
        (lambda x: (y := x.t()) / y.sum(-1, True), "sum div | ReduceSum Div"),
        (lambda x: x / x.tanh().sum() + x / (x + 1), " | "),
    ],
)
def test_a_softmax_or_a_norm_that_is_written_out(function, kept):
    assert kept_by(written_out.written_out_formulas, function, X) == kept


@pytest.mark.parametrize(
    ("function", "width", "kept"),
    [
        (
            lambda x: torch.cat([x.neg().tanh(), x.argmax(1, True).float()], 1),
            3000,
            "tanh cat | Tanh Concat",
        ),
        (lambda x: torch.cat([x.neg().tanh(), x.argmax(1, True).float()], 1), 80, " | "),
        (
            lambda x: (x.tanh() + x.topk(1).indices.float() * 2).sigmoid().neg(),
            3000,
            "mul add sigmoid | Mul Add Sigmoid",
        ),
        (
            lambda x: (x.tanh() * 4000).round().flip(0).sigmoid().neg(),
            8,
            "round flip sigmoid | Round Slice Sigmoid",
        ),
    ],
)
def test_whole_numbers_that_half_cannot_count(function, width, kept):
    x = torch.linspace(1, 0, width).expand(2, -1).contiguous()  # No label is large here.
    assert kept_by(whole_numbers.whole_numbers, function, x) == kept


def test_sampling_coordinates_back_to_the_layer_that_makes_them():
    def warp(layers, image, grid):
        return F.grid_sample(image.neg(), grid + layers[0](grid.sin()).tanh(), align_corners=True)

    args = torch.rand(1, 1, 4, 4), torch.rand(1, 4, 4, 2)
    found = kept_by(coordinates.sampling_coordinates, With(warp, nn.Linear(2, 2, False)), *args)
    assert found == "tanh add grid_sampler | Tanh Add GridSample"


def test_coordinates_of_sampling_that_is_written_out():
    def look_up(table, x):
        place = x.sigmoid() * 3
        return table.neg()[place.floor().long()] * (place - place.floor())

    assert (
        kept_by(coordinates.sampling_coordinates, look_up, X[0], X[1])
        == "sigmoid mul floor floor sub | Sigmoid Mul Floor Sub"
    )


def test_the_source_of_a_length_stays_in_float32_or_is_named():
    def speak(layers, x):
        durations = layers[0](x).exp().ceil().long()[:, 0]
        return layers[1](x)[torch.arange(4).repeat_interleave(durations)]

    def model(width):
        return With(speak, nn.Linear(4, width, False), nn.Linear(4, 8, False))

    assert kept_by(lengths.sources_of_a_length, model(1), X) == "linear exp ceil | Gemm Exp Ceil"
    with pytest.warns(UserWarning, match="aten.ceil.* decides the length of an output"):
        assert kept_by(lengths.sources_of_a_length, model(9), X) == " | "


def test_a_threshold_that_decides_a_length():
    def detect(x):
        return (x @ x)[x.tanh()[:, 0] > 0]

    assert kept_by(lengths.sources_of_a_length, detect, X) == "tanh select gt | Tanh Gather Greater"
    assert kept_by(lengths.sources_of_a_length, lambda x: detect(x).sum(0), X) == " | "


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (
            lambda n, x: n[1](n[0]((x * 2).t().tanh()).sin()).exp().t(),
            "mul t tanh exp t | Mul Transpose Tanh Exp Transpose",
        ),
        (lambda n, x: ((y := n[0](x)) + n[1](y)).relu(), " | "),
        (lambda n, x: ((y := n[0](x)) @ y.t()).softmax(-1) @ n[1](x), " | "),
        (lambda n, x: (((y := n[1](n[0](x))) @ y.t()).softmax(-1) @ y).exp(), "exp | Exp"),
        (lambda n, x: (x * 2).tanh() @ x, " | "),
    ],
)
def test_the_front_end_and_the_head_unless_they_hold_real_work(function, kept):
    model = With(function, nn.Linear(4, 4, False), nn.Linear(4, 4, False))
    assert kept_by(front_ends_and_heads.front_ends_and_heads, model, X) == kept


def test_a_large_fixed_filter_is_real_work():
    model = With(lambda n, x: n[0](((x @ model.bank).square() + 1).log()), nn.Linear(256, 2))
    model.bank = torch.randn(256, 256)
    analysis, _ = analyses_of(exported(model, x := torch.randn(256, 256)), (x,))
    assert names_of(front_ends_and_heads.front_ends_and_heads, analysis) == ""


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


@pytest.mark.parametrize(
    ("layer", "x"), [(nn.Linear(4, 4), X), (nn.Linear(4, 4), X[None]), (nn.Conv1d(4, 4, 1), X.T)]
)
def test_a_small_bias_keeps_no_layer_in_float32(layer, x):
    layer.bias.data.fill_(1e-4)
    assert kept_by(magnitudes.too_small, layer, x) == " | "


def test_a_small_learned_bias_is_no_epsilon():
    layer = nn.Linear(4, 4)
    layer.bias.data.fill_(1e-6)
    assert kept_by(epsilons.epsilon_formulas, layer, X[None]) == " | "


@pytest.mark.parametrize(
    "middle",
    [
        nn.GroupNorm(2, 4),
        Function(lambda x: F.adaptive_avg_pool2d(x, 3)),
        Function(lambda x: F.interpolate(x, size=(9, 9), mode="bicubic", antialias=True)),
        Function(lambda x: x * x.norm(dim=1, keepdim=True)),
        Function(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)),
        Function(lambda x: F.scaled_dot_product_attention(x, x, x, x @ x.mT > 0)),
        Function(lambda x: F.dropout(torch.cat(x.chunk(2, 1)[::-1], 1), 0.1, False).contiguous()),
    ],
)
def test_what_an_op_does_inside_is_no_hazard(middle):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), middle, nn.Conv2d(4, 4, 1)).eval()
    sample, shapes = torch.randn(2, 3, 8, 8), ({0: DYNAMIC, 2: torch.export.Dim.AUTO},)
    lowered = tdp.lower_precision(model, HALF, [sample], dynamic_shapes=shapes)
    assert tdp.explain(lowered).kept_float32 == {}
