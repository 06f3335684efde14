"""The search, on a chain of ops whose errors are given."""

import math

import torch
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.origin import Origin
from torch_dtype_passes.precision.cast_costs import with_few_casts
from torch_dtype_passes.precision.search import Search
from torch_dtype_passes.precision.view.kinds import Holds, Kind, Role
from torch_dtype_passes.precision.view.ops import Op, View
from torch_dtype_passes.reports.progress import Progress


def chain(text):
    """A capital is a matmul, and a small letter a cheap op."""
    ops = [Op("input", Kind.INPUT, Origin(""), Holds.FLOAT, elements=100)]
    for letter in text:
        kind, before = Kind.PRODUCT if letter.isupper() else Kind.OTHER, {Role.DATA: ops[-1:]}
        work = {"work": 1000.0 * letter.isupper(), "can_be_half": True}
        ops.append(Op(letter, kind, Origin(letter), Holds.FLOAT, (), 100, before, **work))
    return View(
        [*ops, Op("output", Kind.OUTPUT, Origin(""), Holds.OTHER, (), 0, {Role.DATA: ops[-1:]})]
    )


class Given:
    """Errors add up in squares. The estimates are the same unless others are given."""

    retries = 24

    def __init__(self, errors, estimates=None):
        self.errors, self.estimates, self.runs = errors, estimates or errors, 0

    def error(self, lowered, goal):
        self.runs += 1
        return math.hypot(*(self.errors.get(op.name, 0) for op in lowered))

    def harm(self, lowered):
        return {op: self.estimates.get(op.name, 0) ** 2 for op in lowered}


def in_half(ops):
    return "".join(sorted((op.name for op in ops), key=str.lower))


def searched(text, predictor, goal=1, fixed="", may_give_up=False):
    view = chain(text)
    pins = {op: "pinned" for op in view.candidates if op.name in fixed}
    search = Search(view, pins, predictor, Progress(False), may_give_up)
    search.reach(goal)
    search.narrow_again(goal)
    return search


def test_a_graph_within_the_goal_takes_one_run():
    predictor = Given({"A": 0.5})
    assert (in_half(searched("AbC", predictor).lowered), predictor.runs) == ("AbC", 1)


def test_only_the_harmful_op_widens():
    search = searched("AbCdE", Given({"A": 0.1, "C": 5, "E": 0.1}))
    assert in_half(search.lowered) == "AbdE" and "tolerance" in "".join(search.kept.values())


def test_a_cheap_op_widens_before_a_matmul_that_does_as_much_harm():
    assert in_half(searched("AbCD", Given({"A": 0.8, "b": 0.8})).lowered) == "ACD"


def test_a_fixed_op_keeps_its_reason_and_takes_cheap_neighbours_with_it():
    search = searched("AbcdE", Given({}), fixed="bd")
    assert {op.name: why for op, why in search.kept.items()} == {
        "b": "pinned",
        "c": "that saves casts",
        "d": "pinned",
    }


def test_ops_that_were_widened_on_a_wrong_estimate_are_narrowed_again():
    estimates = dict.fromkeys("bdfh", 3) | {"I": 1}
    assert in_half(searched("AbCdEfGhI", Given({"I": 5}, estimates)).lowered) == "AbCdEfGh"


def test_one_matmul_stays_in_half_unless_the_search_may_give_up():
    errors = Given({"A": 5, "B": 2})
    assert (in_half((search := searched("AB", errors)).lowered), search.best) == ("B", 2)
    assert not searched("AB", errors, may_give_up=True).lowered


def test_the_cost_of_casts_is_the_elements_that_cross_a_border():
    view = chain("AbC")
    assert with_few_casts(view, view.candidates).elements == 200
    assert with_few_casts(view, view.candidates[::2]).elements == 400


def test_a_near_tie_does_not_flood_the_graph_with_casts():
    def wrong_order(got, want):
        ours, theirs = ((scores - scores.T).sign() for scores in (got, want))
        return (ours != theirs).float().mean()

    blocks = [layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64))]
    model = nn.Sequential(*blocks, nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)).eval()
    model[-1].bias.data.fill_(-11.0)
    scores, order = model(pool := torch.randn(400, 64)).detach()[:, 0].sort()
    is_tie = (scores.half().diff() == 0) & (scores.diff() > 3e-3)
    first = is_tie.nonzero()[0].item()
    sample = pool[order[[0, first, first + 1, -1]]]
    report = tdp.explain(tdp.lower_precision(model, torch.float16, [sample], metric=wrong_order))
    assert len(report) <= 4 and "20" in report.kept_float32
    assert f"moving {report.bytes:,} bytes" in str(report)
