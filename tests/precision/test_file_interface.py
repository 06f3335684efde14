"""A lowered file keeps its inputs and outputs, and takes the forms that other tools write."""

import numpy as np
import onnx
import pytest
import torch
from helpers import normal, on_onnxruntime, parse_graph, relative_error

import torch_dtype_passes as tdp

HALF, X, GAIN = torch.float16, normal(4, 8), np.ones(8, "f")
ROWS = "g (float[N,8] x) => (float[N,8] y)"


def names_of(values):
    return [value.name for value in values]


def test_rescaling_leaves_a_weight_that_can_be_fed():
    text = """g (float[8,8] w, float[N,8] x) => (float[N,8] y) {
        a = MatMul(x, w) b = MatMul(x, v) s = Add(a, b) y = LayerNormalization(s, g) }"""
    w, v, other = (normal(8, 8, seed=seed) * 3e3 for seed in range(3))
    model = parse_graph(text, w=w, v=v, g=GAIN)
    half = tdp.lower_precision(model, HALF, [{"x": X}], rescale=True)
    assert tdp.explain(half).lowering.scales and names_of(half.model.graph.inputs) == ["w", "x"]
    feeds = {"x": X, "w": other.astype(half.model.graph.inputs[0].dtype.numpy())}
    for (got,) in (on_onnxruntime(half, **feeds), tdp.Session(half).run(None, feeds)):
        assert relative_error(got, on_onnxruntime(model, x=X, w=other)[0]) < 1e-2


def test_a_number_that_can_be_fed_keeps_its_dtype_and_is_not_folded():
    text = """g (float[N,8] x, float t, float unused) => (float[N,8] y) {
        a = MatMul(x, w) y = Mul(a, t) }"""
    model = parse_graph(text, w=normal(8, 8), t=np.float32(1), unused=np.float32(0))
    half, feeds = tdp.lower_precision(model, HALF, [{"x": X}]), {"x": X, "t": np.array(3, "f")}
    assert names_of(half.model.graph.inputs) == ["x", "t", "unused"]
    assert (
        relative_error(on_onnxruntime(half, **feeds)[0], on_onnxruntime(model, **feeds)[0]) < 1e-2
    )


@pytest.mark.parametrize("lower_io", [False, True])
@pytest.mark.parametrize("is_an_input", [False, True])
def test_a_weight_that_is_an_output_keeps_its_name(lower_io, is_an_input):
    inputs = "float[N,8] x" + ", float[8,8] w" * is_an_input
    text = f"g ({inputs}) => (float[N,8] y, float[8,8] w) {{ y = MatMul(x, w) }}"
    half = tdp.lower_precision(
        parse_graph(text, w=normal(8, 8)), HALF, [{"x": X}], lower_io=lower_io
    )
    dtype = np.float16 if lower_io else np.float32
    assert names_of(half.model.graph.outputs) == ["y", "w"]
    assert np.array_equal(on_onnxruntime(half, x=X.astype(dtype))[1], normal(8, 8).astype(dtype))


def test_rescaling_around_a_sequence():
    text = f"""{ROWS} {{ a = MatMul(x, w) b = MatMul(x, w) q = SequenceConstruct(a, b)
        c = SequenceAt(q, i) s = Add(c, a) y = LayerNormalization(s, g) }}"""
    model = parse_graph(text, w=normal(8, 8) * 1e4, g=GAIN, i=np.int64(1))
    half = tdp.lower_precision(model, HALF, [{"x": X}], rescale=True)
    assert relative_error(on_onnxruntime(half, x=X)[0], on_onnxruntime(model, x=X)[0]) < 1e-2


@pytest.mark.parametrize("opset", [13, 15, 16])
def test_a_branch_in_bfloat16(opset):
    text = """g (float[N,8] x, bool c) => (float[N,8] y) { y = If(c) <
        then_branch = a () => (float[N,8] p) { p = MatMul(x, w) },
        else_branch = b () => (float[N,8] q) { q = MatMul(x, v) }> }"""
    model = parse_graph(text, opset, w=normal(8, 8), v=normal(8, 8, seed=1))
    samples = [{"x": X, "c": np.array(c)} for c in (True, False)]
    half = tdp.lower_precision(model, torch.bfloat16, samples, 0.05)
    onnx.checker.check_model(half.model_proto, full_check=True)
    assert tdp.explain(half).lowering.matmul_share == 1


def test_samples_whose_outputs_are_empty_are_refused():
    with pytest.raises(ValueError, match="prove nothing"):
        tdp.lower_precision(parse_graph(ROWS + "{ y = Neg(x) }"), HALF, [{"x": X[:0]}])
