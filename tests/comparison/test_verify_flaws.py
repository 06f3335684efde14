"""No tolerance and no metric excuses garbage, and each still excuses rounding."""

import copy
import math

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from helpers import HALVES, Function, exported, parse_graph, randn, verdict_of
from torch import nn

import torch_dtype_passes as tdp


def changed_choices(got, want):
    return (got.argmax(-1) != want.argmax(-1)).float().mean()


def blind(got, want):
    return 0.0


LENIENT = [{"metric": changed_choices}, {"metric": blind, "tolerance": 1}, {"tolerance": math.inf}]


@pytest.mark.parametrize("options", LENIENT, ids=["argmax", "blind", "infinite"])
@pytest.mark.parametrize("fill", [math.nan, math.inf])
def test_nan_and_inf_fail_on_any_terms(fill, options):
    def wrong(x):
        return torch.where(x == x.amax(-1, True), fill, x * 2)

    verdict = verdict_of(lambda x: x * 2, torch.randn(4, 5), exported_as=wrong, **options)
    assert not verdict.ok and "NaN or inf in 4 elements" in str(verdict)
    assert "no error limit excuses" in verdict.headline


def test_an_overflow_that_a_metric_overlooks_is_located():
    verdict = verdict_of(lambda x: x * 300 * 300, randn(4, 5), metric=blind, tolerance=0.1)
    assert (verdict.ok, verdict.first_divergence.kind) == (False, "overflow")


def test_a_mask_that_became_infinite_is_no_flaw():
    x, mask = torch.randn(4, 5), torch.eye(4, 5, dtype=torch.bool)
    verdict = verdict_of(
        lambda x: x.masked_fill(mask, -1e9),
        x,
        exported_as=lambda x: x.masked_fill(mask, -math.inf),
        metric=changed_choices,
    )
    assert verdict.ok


def test_nan_from_the_runner_fails_under_a_metric():
    def runner(path, feeds):
        return [torch.full((4, 5), math.nan)]

    verdict = verdict_of(torch.neg, torch.randn(4, 5), metric=blind, runner=runner)
    assert not verdict.ok and "NaN" in verdict.runner_failure


def test_lowering_under_a_metric_does_not_accept_nan():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1)).eval(), torch.randn(4, 8)
    model[0].weight.data *= 1e5
    lowered = tdp.lower_precision(exported(model, x), torch.float16, [x], metric=blind)
    assert lowered.module()(x).isfinite().all()


def sparse():
    x = torch.zeros(100, 100)
    x[0, :5] = 1
    return x


def first_changed(result, value):
    return torch.where(torch.arange(len(result)) == 0, value, result)


GARBAGE = {
    "far off": (
        lambda x: x * 2,
        lambda x: x * 2 + (x % 10 == 0) * 10**6,
        lambda: torch.arange(100),
    ),
    "off by one": (lambda x: x * 2, lambda x: x * 2 + (x == 7), lambda: torch.arange(100)),
    "lost mask": (lambda x: x > 0.5, lambda x: x > 2, sparse),
    "lost mask of nonzeros": (lambda x: x.bool(), lambda x: x > 2, sparse),
    "clear winner": (
        lambda x: x.argmax(-1),
        lambda x: first_changed(x.argmax(-1), 3),
        lambda: torch.eye(100) + torch.randn(100, 100) / 50,
    ),
    "a bin that is far away": (
        lambda x: (x * 10).floor().long(),
        lambda x: first_changed((x * 10).floor().long(), 500),
        lambda: torch.randn(100),
    ),
}


@pytest.mark.parametrize("name", GARBAGE)
def test_integers_that_no_float_error_can_tip_are_exact(name):
    right, wrong, make = GARBAGE[name]
    verdict = verdict_of(right, make(), exported_as=wrong, tolerance=0.1)
    assert not verdict.ok and verdict.outputs[0].error <= 0.1
    assert "no float error" in verdict.outputs[0].flaw
    assert "Rounding is not the cause" in verdict.remedy.text


def test_an_integer_that_no_float_feeds_is_exact_under_a_metric():
    args = torch.randn(9), torch.arange(9)
    options = {"exported_as": lambda x, i: (x > 0, i + (i == 3)), "metric": blind}
    verdict = verdict_of(lambda x, i: (x > 0, i + 0), *args, **options)
    assert [output.ok for output in verdict.outputs] == [True, False, True]


STEPS = {
    "threshold": lambda y: y > 0.1,
    "two floats": lambda y: y[:, :8] < y[:, 8:],
    "argmax": lambda y: y.argmax(-1),
    "ranks": lambda y: y.argsort(-1),
    "truncation": lambda y: (y * 3).long(),
    "rounding": lambda y: (y * 3).round().int(),
    "rounding in place": lambda y: (y * 3).floor_().long(),
    "a count": lambda y: (y > 0).sum(-1),
    "a looked-up class": lambda y: (torch.arange(16) * 1000)[y.argmin(-1)],
    "all of the best": lambda y: y == y.amax(-1, keepdim=True),
    "buckets": lambda y: torch.bucketize(y, torch.linspace(-1, 1, 9, dtype=y.dtype)),
}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_what_half_tips_is_excused(name, dtype):
    layers = nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), Function(STEPS[name])
    model, x = nn.Sequential(*layers).eval(), torch.randn(3000, 16) * 4
    program = tdp.export(copy.deepcopy(model).to(dtype), (x.to(dtype),))
    verdict = tdp.verify(model, program, x, tolerance=0.05)
    assert verdict.ok, verdict


def test_an_error_of_the_tolerances_size_may_tip():
    x = torch.randn(5000)
    verdict = verdict_of(lambda x: x > 0.5, x, exported_as=lambda x: x * 1.01 > 0.5, tolerance=1e-2)
    assert verdict.ok and verdict.outputs[0].error > 0


def noisy(nodes, size=4096):
    return parse_graph(f"g (float[{size}] x) => (float[{size}] y) {{ {nodes} y = Add(x, n) }}")


@pytest.mark.parametrize("size", [3, 4096])
@pytest.mark.parametrize(
    ("draw", "nodes", "ok"),
    [
        (torch.randn_like, "n = RandomNormalLike(x)", True),
        (torch.randn_like, "n = RandomNormalLike<scale=50.0>(x)", False),
        (torch.randn_like, "n = RandomNormalLike<scale=1.1>(x)", False),
        (torch.rand_like, "n = RandomUniformLike<high=0.0>(x)", False),
        (torch.randn_like, "n = RandomNormalLike<mean=0.5>(x)", False),
        (torch.randn_like, "n = RandomUniformLike(x)", False),
        (torch.rand_like, "n = RandomUniformLike<low=-1.0>(x)", False),
        (lambda x: torch.rand_like(x) * 2 - 1, "n = RandomUniformLike<low=-1.0>(x)", True),
        (lambda x: torch.randn_like(x) * 50, "n = RandomNormalLike<scale=50.0>(x)", True),
    ],
)
def test_a_draw_follows_eagers_distribution(draw, nodes, ok, size):
    verdict = tdp.verify(Function(lambda x: x + draw(x)), noisy(nodes, size), torch.ones(size))
    assert (verdict.ok, verdict.outputs[0].is_random) == (ok, False)


def test_two_draws_that_are_the_same_numbers_fail():
    model, x = Function(lambda x: torch.randn_like(x) - torch.randn_like(x) + x), torch.ones(50)
    program = tdp.export(model, (x,))
    assert tdp.verify(model, program, x).ok
    for node in program.model.graph:
        if node.op_type.startswith("Random"):
            node.attributes.add(ir.AttrFloat32("seed", 1.0))
    assert not tdp.verify(model, program, x).ok


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda x: F.dropout(x, 0.1), lambda x: F.dropout(x, 0.6)),
        (lambda x: F.dropout(x, 0.5), lambda x: x * 1),
        (lambda x: torch.bernoulli(x / 4), lambda x: torch.bernoulli(1 - x / 4)),
        (lambda x: x + torch.randn_like(x), lambda x: x + 0),
    ],
)
def test_an_output_that_stays_random_is_distributed_like_eagers(right, wrong):
    x = torch.ones(4096)
    assert verdict_of(right, x).ok
    verdict = verdict_of(right, x, exported_as=wrong)
    assert not verdict.ok and "has random numbers of" in str(verdict)
