"""Given a module, `verify` judges by the module itself, and leaves it as it was."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import HALVES, Function, ints, parse_graph, randn, verdict_of
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.comparison.program.runs import WidenedMode
from torch_dtype_passes.exporter.capture.module_runs import run_module
from torch_dtype_passes.samples.calls import Call


def branching(exported, otherwise):
    return lambda x: exported(x) if torch.compiler.is_exporting() else otherwise(x)


def largest_change(got, want):
    return (got - want).abs().max()


BRANCHES = {
    "other values": (torch.neg, lambda x: 2 * x),
    "slightly other values": (lambda x: F.gelu(x, approximate="tanh"), F.gelu),
    "beside a random draw": (lambda x: torch.rand_like(x) - x, lambda x: torch.rand_like(x) + x),
    "another shape": (lambda x: x[1:], torch.neg),
    "another dtype": (lambda x: x.double(), torch.neg),
}


@pytest.mark.parametrize(
    "options",
    [{}, {"tolerance": 1e-5}, {"metric": largest_change}],
    ids=["default", "tolerance", "metric"],
)
@pytest.mark.parametrize("name", BRANCHES)
def test_a_graph_of_the_other_branch_fails(name, options):
    verdict = verdict_of(branching(*BRANCHES[name]), torch.randn(64), **options)
    assert (verdict.ok, verdict.uncaptured) == (False, ("output 0",))
    assert "against the module itself" in str(verdict) and "is_exporting()" in verdict.remedy.text


def test_a_branch_on_the_onnx_exporter_behind_tied_scores():
    def function(x):
        best = x.topk(2).indices
        return best, x[best] * (-1 if torch.onnx.is_in_onnx_export() else 1)

    verdict = verdict_of(function, torch.ones(50))
    assert (verdict.ok, verdict.uncaptured) == (False, ("output 1",))
    assert verdict.outputs[0].ok


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_a_graph_of_the_modules_own_branch_passes(dtype):
    def own(x):
        return (x.float().softmax(-1).to(x.dtype) @ x).tanh()

    verdict = verdict_of(branching(torch.neg, own), randn(9, 9, dtype=dtype), exported_as=own)
    assert (verdict.ok, verdict.uncaptured) == (True, ("output 0",))
    assert 0 < verdict.outputs[0].eager_error < 4 * torch.finfo(dtype).eps


def test_a_module_that_returns_more_than_its_capture():
    model = branching(lambda x: {"y": -x}, lambda x: {"debug": x.sum(), "y": -x})
    graph = parse_graph("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    verdict = tdp.verify(Function(model), graph, torch.randn(4))
    assert (verdict.ok, verdict.left_out) == (True, ("debug",))


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_branches_that_differ_by_rounding_alone_are_the_same(dtype):
    model = branching(lambda x: x * x.sigmoid(), F.silu)
    verdict = verdict_of(model, randn(200, dtype=dtype))
    assert (verdict.ok, verdict.uncaptured) == (True, ())


def test_a_module_that_runs_only_while_it_is_exported():
    with pytest.raises(ValueError, match="raises ZeroDivisionError"):
        verdict_of(branching(torch.neg, lambda x: 1 / 0), torch.randn(3))


@pytest.mark.parametrize("as_program", [False, True])
def test_a_weight_that_the_model_writes_to_stays_as_it_was(as_program):
    model, args = nn.Embedding(4, 8, max_norm=0.5).eval(), (ints(0, 1),)
    before = model.weight.detach().clone()
    plain = tdp.export(nn.Embedding.from_pretrained(before).eval(), args)
    source = torch.export.export(model, args) if as_program else model
    assert not tdp.verify(source, plain, args).ok
    assert torch.equal(model.weight, before)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.ones(3)), nn.BatchNorm1d(3)
        self.total, self.calls = torch.zeros(3), 0

    def forward(self, x):
        self.calls += 1
        self.latest = x
        self.total += x.sum(0)
        self.weight.data[0] += 1
        return self.norm(x.neg_()) * self.weight + self.total


@pytest.mark.parametrize("in_float64", [False, True])
def test_a_run_leaves_the_module_and_its_inputs_as_they_were(in_float64):
    model, x = Restless(), torch.randn(5, 3)
    twin, given = copy.deepcopy(model), x.clone()
    got = run_module(
        model, Call((x,), {}), WidenedMode(torch.float64).widened if in_float64 else None
    )
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert (model.calls, model.total.any(), hasattr(model, "latest")) == (0, False, False)
    assert torch.equal(x, given)
    assert got.dtype == (torch.float64 if in_float64 else torch.float32)
    assert in_float64 or torch.equal(got, twin(given))


def test_the_verify_option_of_export_judges_by_the_module(caplog):
    tdp.export(Function(branching(torch.neg, torch.abs)), (torch.ones(3),), verify=True)
    assert "against the module itself" in caplog.text
