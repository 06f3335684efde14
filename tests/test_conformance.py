"""A seeded slice of the conformance sweep."""

import pytest
import torch

from benchmarks.conformance import calls, judge
from benchmarks.conformance.call import Call

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("index", range(40))
def test_a_sampled_call(index):
    call = calls.draw(0, index)
    while (verdict := judge.judge(call, "export")) is None:  # torch.export cannot capture it.
        call = calls.draw(0, index := index + 1000)
    outcome, detail = verdict
    # ONNX has nothing to write some calls with, and onnxruntime nothing to run some dtypes with.
    assert outcome in ("right", "no lowering") or "allow_narrowing" in detail, f"{call}: {verdict}"


def test_the_judge_catches_a_silently_wrong_graph():
    call = Call("mul", torch.mul, (torch.ones(4, dtype=torch.float64), 0.1), {})
    outcomes = [outcome for outcome, _ in judge.evaluate(call).values()]
    assert outcomes == ["silently wrong", "right", "right"]


def test_the_judge_tells_a_missing_kernel_from_an_invalid_graph():
    x = torch.ones(2, dtype=torch.bfloat16)
    assert judge.judge(Call("mul", torch.mul, (x, x), {}), "stock")[0] == "no kernel"
    assert judge.judge(Call("cos", torch.cos, (x,), {}), "stock")[0] == "invalid"
