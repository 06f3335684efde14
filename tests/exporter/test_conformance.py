"""A seeded slice of the conformance sweep."""

import pytest
import torch

from benchmarks.conformance import calls, judge
from benchmarks.conformance.call import Call

pytestmark = pytest.mark.filterwarnings("ignore")


# The calls that the exporter has no translation for. All others must be right.
REFUSED = {9, 14, 22, 26, 28, 32}


@pytest.mark.parametrize("index", range(40))
def test_a_sampled_call(index):
    call = calls.draw(0, number := index)
    while (verdict := judge.judge(call, "export")) is None:  # torch.export cannot capture it.
        call = calls.draw(0, number := number + 1000)
    outcome, detail = verdict
    # Each release of torch has other sample inputs, so only the pinned one has a list.
    may_be_refused = index in REFUSED or not torch.__version__.startswith("2.13")
    is_refused = outcome == "no lowering" or "allow_narrowing" in detail
    assert outcome == "right" or (may_be_refused and is_refused), f"{call}: {verdict}"


@pytest.mark.parametrize("index", range(8))
def test_a_chain_of_calls(index):
    assert judge.judge(calls.draw(0, index, "chains"), "export") == ("right", "")


def test_the_judge_catches_a_silently_wrong_graph():
    call = Call("mul", torch.mul, (torch.ones(4, dtype=torch.float64), 0.1), {})
    outcomes = [outcome for outcome, _ in judge.evaluate(call).values()]
    assert outcomes == ["silently wrong", "right", "right"]


def test_the_judge_tells_a_missing_kernel_from_an_invalid_graph():
    x = torch.ones(2, dtype=torch.bfloat16)
    assert judge.judge(Call("mul", torch.mul, (x, x), {}), "stock")[0] == "no kernel"
    assert judge.judge(Call("cos", torch.cos, (x,), {}), "stock")[0] == "invalid"
