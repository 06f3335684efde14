"""`verify` passes only what it compared, and fails only what is wrong."""

import numpy as np
import pytest
import torch
from helpers import Function, normal, parse_graph, verdict_of

import torch_dtype_passes as tdp

X = normal(4, 8)
ROWS = "g (float[N,8] x) => (float[N,8] y)"


def logarithms(seed):
    return parse_graph(ROWS + "{ l = Log(x) y = MatMul(l, w) }", w=normal(8, 8, seed=seed))


@pytest.mark.parametrize("x", [-abs(X), X[:0]], ids=["NaN", "empty"])
@pytest.mark.parametrize("options", [{}, {"tolerance": 1}, {"metric": lambda got, want: 0}])
def test_samples_without_a_finite_answer_prove_nothing(x, options):
    verdict = tdp.verify(logarithms(0), logarithms(1), samples=[{"x": x}], **options)
    assert not verdict.ok and "prove nothing" in verdict.headline and "Give real" in str(verdict)
    assert "prove nothing" in verdict.to_html()


def test_one_sample_with_an_answer_is_enough():
    assert tdp.verify(logarithms(0), logarithms(0), samples=[{"x": -abs(X)}, {"x": abs(X)}]).ok


def test_a_module_that_returns_only_nan_proves_nothing():
    assert verdict_of(Function(torch.log), -torch.ones(3)).proves_nothing


def test_an_output_that_was_not_compared_is_named():
    verdict = verdict_of(lambda x: (x.log(), x.neg()), -torch.ones(3))
    assert verdict.ok and verdict.uncompared == ("log",) and "untested: log" in str(verdict)


@pytest.mark.parametrize("opset", [21, 23, 24])
def test_a_lowered_dequantize_passes(opset):
    text = ROWS + "{ d = DequantizeLinear(q, s) a = MatMul(x, d) y = MatMul(a, w) }"
    codes = (normal(8, 8) * 40).astype("b")
    model = parse_graph(text, opset, q=codes, s=np.float32(0.004), w=normal(8, 8, seed=1))
    half = tdp.lower_precision(model, torch.float16, [{"x": X}])
    assert tdp.verify(model, half.model_proto, samples=[{"x": X}]).ok


def test_a_loop_with_no_condition_input_stops_where_onnxruntime_does():
    text = """g (float[2] x) => (float[2] y) { y = Loop(ten, "", x) <body = b
        (int64 i, bool c, float[2] a) => (bool go, float[2] z) {
            go = Less(i, two) z = Add(a, x) }> }"""
    model = parse_graph(text, 17, 8, ten=np.int64(10), two=np.int64(2))
    assert tdp.verify(model, model, samples=[{"x": np.float32([1, 2])}]).ok
