"""`verify` fails what is broken, and passes what is sound."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, HALVES, Function, half, inside, ints, parse_graph, randn, verdict_of
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.fx.passes import resolve_autocast
from torch_dtype_passes.runtime.strict_runner import StrictRunner
from torch_dtype_passes.targets.target import backend_for

CUDA = "onnxruntime-cuda"


PLANTED = {
    "logits negated beside a mask": lambda: (
        lambda x, m: x.masked_fill(m, -1e4),
        lambda x, m: (-x).masked_fill(m, -1e4),
        (randn(4, 100), torch.rand(4, 100) > 0.5),
    ),
    "logits negated beside an added mask": lambda: (
        lambda x, m: x + m * -1e4,
        lambda x, m: m * -1e4 - x,
        (randn(4, 100), (torch.rand(4, 100) > 0.1).half()),
    ),
    "large negative outputs": lambda: (
        lambda x: x - 1e5,
        lambda x: (x - 1e5) * 1.007,
        (torch.randn(9),),
    ),
    "a float32 output beside a bfloat16 one": lambda: (
        lambda x, b: (x * 2, b + 1),
        lambda x, b: (x * 2.014, b + 1),
        (torch.randn(99), randn(99, dtype=torch.bfloat16)),
    ),
    "scores beside pixel coordinates": lambda: (
        lambda x: torch.cat([x[:, :4].abs() * 2000, x[:, 4:].sigmoid()], 1),
        lambda x: torch.cat([x[:, :4].abs() * 2000, (-x[:, 4:]).sigmoid()], 1),
        (randn(50, 5),),
    ),
    "the second best index": lambda: (
        lambda x: x.argmax(-1),
        lambda x: x.topk(2).indices[:, 1],
        (torch.randn(8, 50) + 1000,),
    ),
    "one tied index twice": lambda: (
        lambda x: x.topk(2).indices,
        lambda x: x.topk(1).indices.repeat(1, 2),
        (torch.ones(4, 6).half(),),
    ),
    "one number off by a twentieth": lambda: (
        lambda x: x.square().sum(),
        lambda x: x.square().sum() * 1.05,
        (randn(20),),
    ),
    "a wrong scale on noise": lambda: (
        lambda x: x + torch.randn_like(x),
        lambda x: x + torch.randn_like(x) * 1.1,
        (randn(50),),
    ),
    "a wrong output beside dropout": lambda: (
        lambda x: (F.dropout(x), x * 2),
        lambda x: (F.dropout(x), x * 2.2),
        (randn(50),),
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_fails_and_the_sound_graph_passes(name):
    right, wrong, args = PLANTED[name]()
    verdict = verdict_of(right, *args, exported_as=wrong)
    assert not verdict.ok
    assert "Rounding is not the cause" in verdict.remedy.text
    assert verdict_of(right, *args).ok


def test_a_tolerance_holds_for_large_negative_outputs():
    right, wrong, args = PLANTED["large negative outputs"]()
    verdict = verdict_of(right, *args, exported_as=wrong, tolerance=1e-6)
    assert (verdict.ok, verdict.outputs[0].error) == (False, pytest.approx(0.007, rel=1e-3))


@pytest.mark.parametrize(
    ("body", "op", "reason"),
    [
        ("y = Add(a, b)", "Add", "inconsistent type"),
        ("y = Relu(a)", "Relu", "elem type differs"),
        ("y = Add(b, missing)", "Add", "missing"),
        ("y = Frobnicate(b)", "Frobnicate", "no such op as Frobnicate"),
    ],
)
def test_an_invalid_graph_fails_with_the_node_and_the_reason(body, op, reason):
    model = parse_graph(f"g (float16[3] a, float[3] b) => (float[3] y) {{ {body} }}")
    verdict = tdp.verify(Function(torch.add), model, (randn(3), torch.randn(3)))
    found = verdict.first_divergence
    assert (verdict.ok, found.kind, found.onnx_op, found.node) == (False, "invalid", op, "y")
    assert reason in found.reason
    assert all("the graph is invalid" in text for text in (str(verdict), verdict.to_html()))


def test_a_graph_that_crashes_on_the_inputs_fails():
    model = parse_graph(
        "g (float[N] x) => (float[2, 2] y) { s = Constant<value_ints=[2, 2]>() y = Reshape(x, s) }"
    )
    verdict = tdp.verify(
        Function(lambda x: x.view(2, -1)), model, samples=[torch.ones(4), torch.ones(6)]
    )
    found = verdict.first_divergence
    assert (found.kind, found.onnx_op) == ("crash", "Reshape")
    assert "sample 1" in found.reason


@pytest.mark.parametrize(
    ("function", "x", "target", "reason"),
    [
        (lambda x: x @ x, randn(2, 2, dtype=torch.bfloat16), CPU, "MatMul in bfloat16"),
        (lambda x: x * x, ints(3, 4, dtype=torch.uint8), "tensorrt", "Mul in uint8"),
        (lambda x: x.softmax(0), randn(3), "tensorrt", "Softmax on a vector"),
        (torch.exp, randn(3), tdp.Target(unsupported_dtypes=[torch.float16]), "Exp in float16"),
    ],
)
def test_a_graph_that_the_target_would_not_load_fails(function, x, target, reason):
    assert verdict_of(function, x).ok
    found = verdict_of(function, x, target=target).first_divergence
    assert (found.kind, reason in found.reason) == ("unloadable", True)
    model = Function(function)
    assert tdp.verify(model, tdp.export(model, (x,), target=target), (x,), target=target).ok


@pytest.mark.parametrize(
    ("function", "op", "kind"),
    [
        (lambda x: x.mean(-1), "ReduceMean", "overflow"),
        (lambda x: (x / 9).cumsum(-1), "CumSum", "drift"),
    ],
)
def test_the_targets_narrow_kernels_are_simulated(function, op, kind):
    model, x = inside(function), torch.full((2, 4096), 20.0).half()
    assert verdict_of(model, x).ok
    verdict = verdict_of(model, x, target=CUDA)
    assert (verdict.first_divergence.kind, verdict.first_divergence.onnx_op) == (kind, op)
    assert f"target={CUDA!r}" in verdict.remedy.text
    assert tdp.verify(model, tdp.export(model, (x,), target=CUDA), (x,), target=CUDA).ok


@pytest.mark.parametrize(
    "options", ["", "<exclusive=1>", "<reverse=1>", "<exclusive=1, reverse=1>"]
)
def test_a_simulated_half_scan_is_the_same_op(options):
    body = f"axis = Constant<value_int=-2>() y = CumSum{options}(x, axis)"
    model = tdp.legalize(
        parse_graph(f"g (float16[2, 3, 2] x) => (float16[2, 3, 2] y) {{ {body} }}")
    ).model
    x, cuda = torch.arange(12.0).view(2, 3, 2).half(), backend_for(tdp.Target(CUDA), 20)
    assert torch.equal(StrictRunner(model, cuda)(x)[0], StrictRunner(model)(x)[0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.topk(20),
        lambda x: x.sort(0, descending=True),
        lambda x: x.argsort()[:, :50].int(),
        lambda x: torch.arange(1024.0)[x.topk(20).indices].sin(),
        lambda x: F.gelu(x * 1.1).round().max(1),
        lambda x: (x @ x.T / 9).sigmoid().argmax(-1),
    ],
)
def test_indices_of_tied_values_are_equal(function):
    assert verdict_of(function, randn(64, 1024, dtype=torch.bfloat16)).ok


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("head", [torch.neg, lambda y: y > 0])
def test_one_number_out(dtype, head):
    layers = nn.Linear(32, 64), nn.SiLU(), nn.LayerNorm(64), nn.Linear(64, 64), nn.SiLU()
    model = nn.Sequential(*layers, nn.Linear(64, 1), Function(head)).to(dtype).eval()
    samples = [randn(1, 32, dtype=dtype) for _ in range(60)]
    verdict = tdp.verify(model, tdp.export(model, (samples[0],)), samples=samples)
    assert (verdict.samples, verdict.failed_samples) == (60, 0)


def test_a_number_that_is_near_zero_by_chance_does_not_make_the_model_broken():
    model, x = nn.Sequential(nn.Tanh(), nn.Linear(64, 1)).half().eval(), randn(1, 64)
    model[1].bias.data -= F.linear(x.float().tanh(), *(p.float() for p in model.parameters()))[0]
    assert verdict_of(model, x).ok


def test_one_number_that_cancellation_ruins_does():
    verdict = verdict_of(lambda x: (x * x).mean() - x.mean() ** 2, randn(50) / 2 + 100)
    assert (verdict.ok, verdict.eager_break.op) == (False, "aten.sub.Tensor")


@pytest.mark.parametrize(("dtype", "fill"), [(torch.float16, -65000), (torch.float32, -1e9)])
def test_a_row_that_is_masked_throughout_is_no_alarm(dtype, fill):
    mask = torch.full((4, 4), fill, dtype=dtype).triu()
    assert verdict_of(lambda x, mask: (x + mask).softmax(-1), randn(4, 4, dtype=dtype), mask).ok


def test_a_row_of_low_scores_is_no_mask():
    """Eager loses their digits, so it must not stand in for the reference there."""
    x, shift = randn(4, 64), half(0, -2000, -2000, -2000)[:, None]
    assert (
        verdict_of(lambda x, shift: (x + shift).softmax(-1), x, shift).outputs[0].eager_error > 0.1
    )


def test_a_fill_that_is_no_round_number_is_no_overflow():
    def function(x, keep):
        scores = (x.float() + keep * (-(2.0**32) + 1)).half().softmax(-1)
        return scores * 60000 * 4 / 60000

    verdict = verdict_of(function, randn(4, 4), torch.ones(4, 4).triu(1))
    assert [site.op for site in verdict.overflows] == ["aten.mul.Tensor"]


def test_a_write_through_a_view_counts_for_the_outputs_path():
    def function(x, y):
        z = x.clone()
        z[:20] = F.silu(y).float()
        return z

    assert verdict_of(function, torch.randn(30), randn(20)).ok


def test_no_default_limit_lets_zeros_pass():
    x = half(*range(1, 40)) / 50
    verdict = verdict_of(lambda x: x + 500 - 500, x, exported_as=lambda x: x * 0)
    assert verdict.outputs[0].limit < verdict.outputs[0].error == 1


def test_the_baseline_does_not_share_a_fault_of_the_passes(monkeypatch):
    def function(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return F.linear(x, x).float()

    args = (torch.randn(8, 8),)
    program = torch.export.export(Function(function), args)
    onnx_program = tdp.export(program)
    monkeypatch.setattr(resolve_autocast, "_dissolve_regions", pytest.fail)
    output = tdp.verify(program, onnx_program).outputs[0]
    exact = F.linear(*args * 2)
    eager_error = ((function(*args) - exact).norm() / exact.norm()).item()
    assert (output.ok, output.eager_error) == (True, pytest.approx(eager_error, rel=0.3))


def test_autocast_around_the_capture_and_control_flow():
    def function(x):
        return torch.cond(x.sum() > -math.inf, F.silu, torch.neg, (x @ x,))

    with torch.autocast("cpu", dtype=torch.bfloat16):
        program = torch.export.export(Function(function), (torch.randn(8, 8),))
    assert tdp.verify(program, tdp.export(program)).ok


@pytest.mark.parametrize(
    ("function", "op", "is_compared"),
    [
        (lambda x: (x + torch.randn_like(x)).tanh(), "aten.randn_like", True),
        (lambda x: x * torch.rand(50, dtype=x.dtype), "aten.rand", True),
        (lambda x: F.dropout(x) + 1, "aten.dropout", False),
        (lambda x: torch.bernoulli(x.sigmoid()), "aten.bernoulli", False),
    ],
)
def test_random_ops_are_named_and_not_counted(function, op, is_compared):
    model, x = inside(function), randn(50)
    program, state = tdp.export(model, (x,)), torch.get_rng_state()
    verdict = tdp.verify(model, program, (x,))
    assert (verdict.ok, verdict.outputs[0].is_random) == (True, not is_compared)
    assert op in verdict.random_ops[0] and "module '1'" in str(verdict)
    assert ("except where it is random" in verdict.headline) != is_compared
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_that_is_off_is_not_random():
    assert verdict_of(nn.Sequential(nn.Dropout(), nn.Tanh()), randn(5)).random_ops == ()
