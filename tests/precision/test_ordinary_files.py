"""Forms that exporters write every day: odd axes, branches, and an interface beyond tensors."""

import numpy as np
import onnx
import pytest
import torch
from helpers import normal, on_onnxruntime, parse_graph

import torch_dtype_passes as tdp

W, X = normal(8, 3), normal(5, 8, seed=1)
NAMES = np.array(["a", "b", "c"], object)


def assert_close(got, want):
    if isinstance(want, list | dict):
        assert len(got) == len(want)
        for key in want if isinstance(want, dict) else range(len(want)):
            assert_close(got[key], want[key])
    elif np.asarray(want).dtype.kind == "f":
        np.testing.assert_allclose(got, want, atol=2e-2)
    else:
        np.testing.assert_array_equal(got, want)


def lowered(model, feeds, path, **options):
    half = tdp.lower_precision(model, torch.float16, [feeds], **options)
    half.save(path := str(path / "half.onnx"))
    assert tdp.explain(path).lowering.matmul_share == 1
    assert_close(on_onnxruntime(path, **feeds), want := on_onnxruntime(model, **feeds))
    assert_close(tdp.Session(path).run(None, feeds), want)
    assert tdp.verify(model, path, samples=[feeds]).ok
    assert onnx.load(path).graph.output == half.model_proto.graph.output
    return half.model_proto


def test_an_axis_stored_as_minus_one(tmp_path):
    model = parse_graph("g (float[N,8] x) => (float[N,3] y) { y = MatMul(x, w) }", w=W)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = -1
    assert on_onnxruntime(lowered(model, {"x": X}, tmp_path), x=X[:2])[0].shape == (2, 3)


def test_a_squeeze_written_as_an_if(tmp_path):
    text = """g (float[N,C,8] x) => (float[N,3] y) { shape = Shape(x) size = Gather(shape, axis)
        is_one = Equal(size, axis)
        flat = If(is_one) <then_branch = t () => (float[N,8] a) { a = Squeeze(x, axis) },
            else_branch = e () => (float[] b) { b = Identity(x) }>
        y = MatMul(flat, w) }"""
    model = parse_graph(text, 16, axis=np.int64([1]), w=W)
    for branch in model.graph.node[3].attribute:
        branch.g.output[0].type.tensor_type.ClearField("shape")
    lowered(model, {"x": X[:, None]}, tmp_path)


INTERFACES = {
    "labels as strings": (
        """(float[N,8] x) => (string[N] label, float[N,3] p) { l = MatMul(x, w) p = Softmax(l)
        i = ArgMax<axis=1, keepdims=0>(p) label = Gather(names, i) }""",
        {"x": X},
    ),
    "a sequence as an output": (
        "(float[N,8] x) => (seq(float[1,3]) y) { a = MatMul(x, w) y = SplitToSequence(a) }",
        {"x": X},
    ),
    "maps as an output": (
        """(float[N,8] x) => (seq(map(int64, float)) y) { l = MatMul(x, w) p = Softmax(l)
        y = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1, 2]>(p) }""",
        {"x": X},
    ),
    "a sequence as an input": (
        """(seq(float[M,8]) rows) => (float[N,3] y) { x = ConcatFromSequence<axis=0>(rows)
        y = MatMul(x, w) }""",
        {"rows": [X[:2], X[2:]]},
    ),
    "strings as an input": (
        """(string[N] word, float[N,8] x) => (float[N,3] y, string[N] same) {
        i = ai.onnx.ml.LabelEncoder<keys_strings=["a", "b"], values_int64s=[0, 1]>(word)
        e = Gather(w, i) m = MatMul(x, w) y = Add(m, e) same = Identity(word) }""",
        {"word": np.array(list("abbab")), "x": X},
    ),
    "a map as an input": (
        """(map(int64, float) counts) => (float[1,3] y) {
        x = ai.onnx.ml.DictVectorizer<int64_vocabulary=[0, 1, 2, 3, 4, 5, 6, 7]>(counts)
        y = MatMul(x, w) }""",
        {"counts": {1: 0.5, 6: 2.0}},
    ),
}


@pytest.mark.parametrize("name", INTERFACES)
def test_an_interface_beyond_tensors_stays(name, tmp_path):
    text, feeds = INTERFACES[name]
    model = parse_graph(f"g {text}", 16, w=W, **({"names": NAMES} if "names" in text else {}))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 2))
    graph = lowered(model, feeds, tmp_path).graph
    assert (graph.input, graph.output) == (model.graph.input, model.graph.output)
    assert_close(
        on_onnxruntime(tdp.legalize(model, "onnx"), **feeds), on_onnxruntime(model, **feeds)
    )


@pytest.mark.parametrize("opset", [11, 18])
def test_a_squeeze_gets_its_axes_for_tensorrt(opset):
    model = parse_graph("g (float[N,1,8,1] x) => (float[N,8] y) { y = Squeeze(x) }", opset)
    legal = tdp.legalize(model, "tensorrt")
    assert on_onnxruntime(legal, x=X[:1, None, :, None])[0].shape == (1, 8)


def test_a_small_file_gains_no_stored_shapes():
    steps = " ".join(f"a{i + 1} = Tanh(a{i})" for i in range(20))
    text = f"g (float[N,8] x) => (float[N,3] a20) {{ a0 = MatMul(x, w) {steps} }}"
    half = tdp.lower_precision(parse_graph(text, w=W), torch.float16, [X]).model_proto
    assert not any(value.name in ("a3", "a19") for value in half.graph.value_info)


def test_a_gelu_ahead_of_all_half_ops_keeps_its_bits():
    text = """g (float[N,8] x) => (float[N,3] a, float[N,3] y) { [first] m = MatMul(x, w)
        d = Div(m, root) e = Erf(d) p = Add(e, one) q = Mul(m, p) a = Mul(q, half)
        y = MatMul(x, w) }"""
    numbers = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    model = parse_graph(text, 20, w=W, **numbers)
    half = tdp.lower_precision(model, torch.float16, [X], keep_float32=["first", "Div", "Erf"])
    assert "Gelu" not in {node.op_type for node in half.model.graph}
