"""No pass changes the answer of a graph that another tool wrote, at any opset."""

import numpy as np
import onnx
import pytest
import torch
from helpers import CPU, WEBGPU, Function, on_onnxruntime, op_types, parse_graph
from onnx.reference import ReferenceEvaluator

import torch_dtype_passes as tdp
from benchmarks import node_tests
from torch_dtype_passes.backend_names import TARGETS


def assert_keeps_its_answer(model, target, **feeds):
    legal = tdp.legalize(model, target).model_proto
    onnx.checker.check_model(legal, full_check=True)
    assert legal.opset_import[0].version == model.opset_import[0].version
    got, want = (node_tests.on_the_reference(m, feeds) for m in (legal, model))
    assert node_tests.agree(got, want), (got, want)
    return legal


@pytest.mark.parametrize(
    "nodes",
    [
        "q = Cast<to=19>(x) y = Cast<to=1>(q)",
        "q = Cast<to=19, saturate=0>(x) f = Cast<to=1>(q) r = Cast<to=19>(f) y = Cast<to=1>(r)",
        """a = Cast<to=17>(x) b = Cast<to=17, saturate=0>(x)
        f = Cast<to=1>(a) g = Cast<to=1>(b) y = Add(f, g)""",
    ],
    ids=["saturates", "round trip", "two modes"],
)
def test_float8_casts_keep_their_modes(nodes):
    model = parse_graph(f"g (float[2] x) => (float[2] y) {{ {nodes} }}")
    assert_keeps_its_answer(model, "onnx", x=np.float32([1e6, 3]))


def test_a_number_is_printed_in_the_dtype_that_it_was_cast_to():
    text = "g (bool[1] x) => (string[1] y) { n = Cast<to=7>(x) y = Cast<to=8>(n) }"
    assert (
        ReferenceEvaluator(tdp.legalize(parse_graph(text)).model_proto).run(
            None, {"x": np.array([True])}
        )[0]
        == "1"
    )


@pytest.mark.parametrize("opset", [7, 9, 10])
def test_a_clip_with_attributes(opset):
    text = "g (double[2] x) => (double[2] y) { c = Clip<min=0.0, max=1.0>(x) y = Neg(c) }"
    target = CPU if opset > 7 else tdp.Target(op_dtypes={"Clip": [torch.float32]})
    assert_keeps_its_answer(parse_graph(text, opset, 6), target, x=np.float64([-3, 3]))


def test_any_of_nothing_is_false():
    model = parse_graph("g (bool[N] x) => (bool y) { y = ReduceMax<keepdims=0>(x) }")
    assert_keeps_its_answer(model, "tensorrt", x=np.zeros(0, bool))


@pytest.mark.parametrize("opset", [7, 9, 12])
@pytest.mark.parametrize(
    ("graph", "target", "x"),
    [
        ("(int64[3] x) => (int64[1] y) { y = ReduceSum(x) }", CPU, [2**55, -3, 1]),
        ("(int32[3] x) => (int8[3] y) { y = Cast<to=3>(x) }", "tensorrt", np.int32([-300, 200, 5])),
        ("(float[2] x) => (float[1] y) { y = ReduceLogSumExp(x) }", WEBGPU, np.float32([99, 98])),
        (
            "(float[8] x) => (float[1] h) { a, b, c, d, e, f, g, h = Split(x) }",
            WEBGPU,
            np.arange(8, dtype="f"),
        ),
    ],
    ids=["sum", "wrap", "maximum", "split"],
)
def test_a_workaround_writes_only_ops_of_the_opset(graph, target, x, opset):
    model = parse_graph(f"g {graph}", opset, 6)
    assert len(assert_keeps_its_answer(model, target, x=np.asarray(x)).graph.node) > 1


def test_a_rewrite_that_the_opset_cannot_hold_is_refused():
    model = parse_graph("g (float[N,M] x) => (float[N,M] y) { [eye] y = EyeLike(x) }", 9, 6)
    with pytest.raises(tdp.DtypeError, match=r"node 'eye'.* Range, which opset 9 lacks.* 11"):
        tdp.legalize(model, "tensorrt")


def test_half_sums_are_simulated_at_opset_7():
    text = "g (float16[8,4096] x) => (float16[8,8] y) { t = Transpose(x) y = MatMul(x, t) }"
    model, graph = Function(lambda x: x @ x.T), parse_graph(text, 7, 3)
    x = torch.randn(8, 4096).half()
    assert tdp.verify(model, graph, x).ok and not tdp.verify(model, graph, x, target=WEBGPU).ok


def test_a_backends_answer_depends_on_integer_attributes():
    """onnxruntime has an LSTM, but none that takes its batch first."""
    lstm = "{0} = LSTM<hidden_size=1, layout={1}>(x, w, w)"
    text = (
        f"g (float[1,1,1] x) => (a, b) {{ {lstm.format('a', 0)} [second] {lstm.format('b', 1)} }}"
    )
    with pytest.raises(tdp.DtypeError, match="node 'second'"):
        tdp.legalize(parse_graph(text, w=np.ones((1, 4, 1), "f")), CPU)


def test_the_last_digits_of_a_kernel_stay_without_an_eager_model():
    model = parse_graph("g (float[1,20,1] x) => (float[1,20,2] y) { y = DFT(x) }")
    assert op_types(tdp.legalize(model, CPU)) == ["DFT"]


def test_reversing_sequences_is_an_op_on_tensors():
    text = "g (bool[2,1] x) => (bool[2,1] y) { y = ReverseSequence(x, n) }"
    target = tdp.Target(op_dtypes={"ReverseSequence": [torch.int32]})
    legal = tdp.legalize(parse_graph(text, n=np.int64([2])), target)
    assert op_types(legal) == ["Cast", "ReverseSequence", "Cast"]
    assert on_onnxruntime(legal, x=np.array([[True], [False]]))[0].tolist() == [[False], [True]]


def test_a_slice_of_onnxs_node_tests():
    tests = node_tests.node_tests()[::40]
    outcomes = {
        (test.name, target): node_tests.judge(test, target)
        for test in (*tests, *list(node_tests.variants(tests))[::4])
        for target in TARGETS
    }
    assert sum(outcome == "right" for outcome, _ in outcomes.values()) > 300
    assert not {key: seen for key, seen in outcomes.items() if node_tests.is_fault(key[1], seen[0])}
