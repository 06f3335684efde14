"""The outputs of a sigmoid or a softmax are judged as probabilities."""

import numpy as np
import pytest
import torch
from helpers import normal, on_onnxruntime, parse_graph
from listings import parse

import torch_dtype_passes as tdp
from torch_dtype_passes.metrics.error import error_of
from torch_dtype_passes.onnx.graph.probabilities import is_a_probability


def detector(bias=-10, scale=0.8, activation="Relu"):
    text = f"""g (float[1,64] x) => (float[1,1] y) {{ h = MatMul(x, w) r = {activation}(h)
        l = MatMul(r, v) b = Add(l, bias) y = Sigmoid(b) }}"""
    return parse_graph(
        text, 16, w=normal(64, 64) / 8, v=normal(64, 1) * scale, bias=np.float32(bias)
    )


def test_a_score_near_zero_blocks_nothing():
    model, samples = detector(), list(normal(200, 1, 64))
    half = tdp.lower_precision(model, torch.float16, samples)
    assert tdp.explain(half).lowering.matmul_share == 1
    assert tdp.verify(model, half, samples=samples[:40]).ok
    session = tdp.Session(half)
    for x in samples[:40]:
        assert abs(session.run(None, {"x": x})[0] - on_onnxruntime(model, x=x)[0]) < 1e-2


@pytest.mark.parametrize("fault", [{"bias": -11}, {"scale": 0.11}, {"activation": "Tanh"}])
def test_a_wrong_model_fails_though_all_its_scores_are_near_zero(fault):
    terms, samples = {"scale": 0.1}, list(normal(8, 1, 64) * 3)
    assert max(on_onnxruntime(detector(**terms), x=x)[0] for x in samples) < 5e-3
    wrong = detector(**terms | fault)
    assert not tdp.verify(detector(**terms), wrong, samples=samples, tolerance=1e-2).ok


def test_a_flat_distribution_is_judged_by_its_own_size():
    logits = torch.randn(2, 50000) / 10
    got, want = (logits * 1.3).softmax(-1), logits.softmax(-1)
    assert error_of(got, want, torch.float16, True) == pytest.approx(0.03, rel=0.1)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("s = Sigmoid(x) t = Transpose(s) y = ReduceMean(t)", True),
        ("e = Exp(x) s = ReduceSum(e) y = Div(e, s)", True),
        ("s = Softmax(x) y = Concat<axis=0>(s, x)", False),
        ("s = Sigmoid(x) y = Mul(s, x)", False),
        ("y = LogSoftmax(x)", False),
    ],
)
def test_which_values_are_probabilities(steps, expected):
    model = parse(f"g (float[2,2] x) => (float[A,B] y) {{ {steps} }}")
    assert is_a_probability(model.graph.outputs[0]) == expected
