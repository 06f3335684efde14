"""A seeded slice of the conformance sweep."""

import re

import pytest
import torch

from benchmarks.conformance import calls, judge

NO_COUNTERPART = r"No ONNX function found|in (float|int)64.*allow_narrowing"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("index", range(40))
def test_a_sampled_call(index):
    call = calls.draw(0, index)
    stage, detail = judge.judge(call, "export")
    # ONNX has nothing to write these with, and torch.export cannot capture some calls at all.
    has_no_counterpart = stage == "refused" and re.search(NO_COUNTERPART, detail)
    assert stage in ("pass", "capture") or has_no_counterpart, f"{call}: {stage}: {detail}"


def test_the_judge_catches_a_silently_wrong_graph():
    call = calls.Call("mul", torch.mul, (torch.ones(4, dtype=torch.float64), 0.1), {})
    assert [stage for stage, _ in judge.evaluate(call).values()] == ["value", "pass", "pass"]
