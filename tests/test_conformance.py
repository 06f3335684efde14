"""A seeded slice of the conformance sweep."""

import pytest
import torch

from benchmarks.conformance import calls, judge


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("index", range(40))
def test_a_sampled_call(index):
    call = calls.draw(0, index)
    stage, detail = judge.judge(call, "export")
    assert stage == "pass", f"{call}: {stage}: {detail}"


def test_the_judge_catches_a_silently_wrong_graph():
    call = calls.Call("mul", torch.mul, (torch.ones(4, dtype=torch.float64), 0.1), {})
    assert [stage for stage, _ in judge.evaluate(call).values()] == ["value", "pass", "pass"]
