"""``rescale=True``: exact in float32, and all of a stream that outgrows float16 in half."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, exported
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torch_dtype_passes as tdp
from benchmarks import models
from benchmarks.measures import strict_error
from torch_dtype_passes.fx.nodes import dtype_of
from torch_dtype_passes.fx.program_draft import ProgramDraft
from torch_dtype_passes.precision.apply.program_scales import rescale
from torch_dtype_passes.precision.sources.float32_program import remove_regions_and_notes

HALF = torch.float16


def rescaled(program, exponents):
    draft = ProgramDraft(program)
    remove_regions_and_notes(draft)
    nodes = draft.root.graph.nodes
    rescale(draft, {node: exponents[node.name] for node in nodes if node.name in exponents})
    return draft.finish()


def ops_of(program):
    return [
        n.target.overloadpacket.__name__ for n in program.graph.nodes if n.op == "call_function"
    ]


def test_the_factor_goes_into_weights_and_out_through_an_epsilon():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.LayerNorm(4)), torch.randn(2, 4)
    result = rescaled(exported(model, x), {"linear": -5, "relu": -5})
    assert ops_of(result) == ["linear", "relu", "layer_norm"]
    assert torch.equal(result.state_dict["0.bias"] * 32, model[0].bias)
    assert result.graph.output_node().args[0][0].args[4] == 1e-5 / 1024
    assert torch.equal(result.module()(x), model(x))


def test_any_other_op_gets_its_operand_back_through_one_multiplication():
    model, x = nn.Sequential(nn.Linear(4, 4), Function(lambda y: (y.tanh(), y))), torch.randn(2, 4)
    assert ops_of(rescaled(exported(model, x), {"linear": -5})) == ["linear", "mul", "tanh"]


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(8, 8), nn.Linear(8, 8, bias=False)
        self.head.weight, self.twice = self.embed.weight, nn.Linear(8, 8)
        self.conv, self.norm = nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4)
        self.w, self.bn = nn.Parameter(torch.randn(8, 8)), nn.BatchNorm1d(4)

    def forward(self, ids, past):
        x = self.embed(ids) * 3
        x = x + self.twice(self.twice(x).relu()) + 0.5
        cache = torch.cat([past, x], 1)
        a, b = self.conv(F.pad(cache, (1, 0), value=2.0)[..., :8]).chunk(2, 1)
        x = torch.where(a > 0, a, b.clamp(-1, 2)).masked_fill(b < -1, 7) @ self.w.t()
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3) / x.std() - torch.ones_like(x)
        x = F.scaled_dot_product_attention(x, x, F.normalize(x, dim=-1))
        x = torch.addmm(self.w[0], x[0], self.w) / (x.abs().sqrt() + 1)
        y = self.bn(self.norm(cache)) + F.rms_norm(cache, (8,)) + F.instance_norm(cache)
        return self.head(x), cache, y, x.argmax(), cache.max(1).values


@pytest.fixture(scope="module")
def everything():
    args = torch.tensor([[1, 2]]), torch.randn(1, 2, 8)
    return exported(Everything(), *args), args


@settings(max_examples=40, deadline=None)
@given(st.data())
def test_any_choice_of_exponents_gives_the_same_outputs(everything, data):
    program, args = everything
    names = [
        n.name
        for n in program.graph.nodes
        if n.op == "call_function" and dtype_of(n) == torch.float32
    ]
    exponents = data.draw(st.dictionaries(st.sampled_from(names), st.integers(-6, 3), min_size=8))
    result = rescaled(program, exponents)
    torch.testing.assert_close(
        result.module()(*args), program.module()(*args), rtol=1e-6, atol=1e-6
    )
    assert torch.equal(result.state_dict["embed.weight"], result.state_dict["head.weight"])


def loud_llama(where):
    model, args, _ = models.build("tiny-llama", "fp32")
    llama = model.model
    llama.lm_head.weight = llama.model.embed_tokens.weight
    for layer in llama.model.layers:
        if where == "down_proj":
            layer.mlp.down_proj.weight.data *= 2e8
        else:
            layer.mlp.up_proj.weight.data *= 2e5
            layer.mlp.down_proj.weight.data *= 1e3
    return model, args


class GroupNormBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.norm, self.conv = nn.GroupNorm(2, inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        self.conv.weight.data *= 7e5

    def forward(self, x):
        return (self.shortcut(x) + self.conv(F.silu(self.norm(x)))) / 1.0


def loud_decoder(_):
    up = nn.Upsample(scale_factor=2), nn.Conv2d(8, 8, 3, padding=1)
    blocks = GroupNormBlock(8, 8), *up, GroupNormBlock(8, 4), GroupNormBlock(4, 4)
    head = nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 3, 3)
    return nn.Sequential(nn.Conv2d(4, 8, 1), *blocks, *head).eval(), (torch.randn(1, 4, 6, 6),)


@pytest.mark.parametrize(
    ("build", "where"), [(loud_llama, "down_proj"), (loud_llama, "up_proj"), (loud_decoder, None)]
)
def test_a_stream_that_reaches_a_million_runs_in_half(build, where):
    model, args = build(where)
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    program = tdp.export(tdp.lower_precision(model, HALF, [args], 3e-3, rescale=True))
    report = tdp.explain(program)
    assert max(scale.largest for scale in report.lowering.scales) > 1e6
    assert "Scaled by 2^-" in str(report)
    assert report.lowering.matmul_share > 0.9999
    adds = [node for node in program.model.graph if node.op_type == "Add"]
    stream = [
        n for n in adds if n.outputs[0].dtype.is_floating_point() and n.outputs[0].shape[-1] != 1
    ]
    assert {node.outputs[0].dtype.name for node in stream} == {"FLOAT16"}
    assert strict_error(program.model, args, model(*args)) <= 3e-3
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_explain_recommends_it_where_it_would_help():
    model, args = loud_decoder(None)
    report = tdp.explain(tdp.lower_precision(model, HALF, [args], 3e-3))
    assert report.lowering.matmul_share < 0.5
    assert "rescale=True" in str(report) and "rescale=True" in report.to_html()
    calm = tdp.lower_precision(nn.Linear(2, 2).eval(), HALF, [torch.ones(2)], rescale=True)
    assert "cale" not in str(tdp.explain(calm))


def test_verify_compares_scaled_layers_at_their_own_size():
    model, args = loud_decoder(None)
    program = tdp.export(tdp.lower_precision(model, HALF, [args], 3e-3, rescale=True))
    layers = tdp.verify(model, program, args).layers
    errors = {layer.module: layer.error for layer in layers if "conv" in layer.op}
    assert len(errors) == 7 and max(errors.values()) < 3e-3


@pytest.mark.parametrize(
    "product",
    [
        torch.matmul,
        lambda x, w: torch.einsum("ab,bc->ac", x, w),
        lambda x, w: torch.tensordot(x, w, 1),
        lambda x, w: F.linear(x, w.t()),
    ],
)
def test_a_product_takes_the_factor_into_its_weight_however_it_is_spelled(product):
    class Loud(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (nn.Parameter(torch.randn(8, 8) * 1e5) for _ in range(2))
            self.norm = nn.LayerNorm(8)

        def forward(self, x):
            return self.norm(torch.subtract(product(x, self.first), product(x, self.second)))

    report = tdp.explain(
        tdp.lower_precision(Loud().eval(), HALF, [torch.randn(4, 8)], rescale=True)
    )
    assert (report.lowering.matmul_share, report.lowering.weight_share, len(report)) == (1, 1, 2)
