"""What onnxruntime loads, we load. What is invalid gets one line that names its node."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from helpers import CPU, Function, on_onnxruntime, op_types, parse_graph, shell
from onnx import helper, numpy_helper

import torch_dtype_passes as tdp
from torch_dtype_passes.backend_names import TARGETS

X = np.linspace(-2, 2, 8, dtype="f").reshape(2, 4)
GAIN = np.float32([1, 2, 0, 0])


def graph(nodes, opset=20, ir_version=10, **weights):
    text = f"g (float[2,4] x) => (float[2,4] y) {{ {nodes} }}"
    return parse_graph(text, opset, ir_version, **weights)


def out_of_order():
    return graph("r = Relu(h) h = Cast<to=10>(x) y = Cast<to=1>(r)")


def with_the_domain_spelled_out():
    model = graph("y = ai.onnx.Neg(x)")
    model.opset_import[0].domain = "ai.onnx"
    return model


def with_weights_as_inputs():
    nodes = "s = Constant<value = int64[2] {2, 4}>() m = Mul(x, w) y = Reshape(m, s)"
    model = graph(nodes, 7, 3, w=GAIN)
    model.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [4]))
    return model


def sparse():
    def tensor(name, places):
        values = numpy_helper.from_array(np.float32([3, 5]), name)
        return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(places)), [2, 4])

    model = graph("m = Mul(x, w) y = Add(m, c)")
    model.graph.sparse_initializer.append(tensor("w", [[0, 1], [1, 2]]))
    model.graph.node.insert(
        0, helper.make_node("Constant", [], ["c"], sparse_value=tensor("c", [1, 7]))
    )
    return model


def with_a_function_of_another_opset():
    return onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 15, "own": 1]>
        g (float[2,4] x) => (float[2,4] y) { y = own.twice(x) }
        <domain: "own", opset_import: ["": 14]> twice (a) => (b) { b = Add(a, a) }""")


def with_stale_shapes():
    model = graph("r = Relu(x) y = Neg(r)", 13)
    model.graph.value_info.append(
        helper.make_tensor_value_info("r", onnx.TensorProto.FLOAT, [1, 4])
    )
    return model


def without_the_contrib_import():
    model = graph("y = com.microsoft.Gelu(x)")
    del model.opset_import[1]
    return model


def nested(depth):
    model = parse_graph("g (float[2,4] x) => (float[2,4] y0) { }", c=np.bool_(True))
    body = model.graph
    for level in range(depth):
        node = body.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        other = f"e () => (float[2,4] e{level}) {{ e{level} = Neg(x) }}"
        node.attribute.append(helper.make_attribute("else_branch", onnx.parser.parse_graph(other)))
        body = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        body.CopyFrom(onnx.parser.parse_graph(f"t () => (float[2,4] y{level + 1}) {{ }}"))
    body.node.add(op_type="Relu", input=["x"], output=[f"y{depth}"])
    return model


def calling(depth, last="Relu"):
    calls = [*(f"own.f{level}" for level in range(depth)), last]
    head = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    functions = (f"{head} f{i} (a) => (b) {{ b = {call}(a) }}" for i, call in enumerate(calls[1:]))
    return onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18, "own": 1]> '
        f"g (float[2,4] x) => (float[2,4] y) {{ y = {calls[0]}(x) }} {' '.join(functions)}"
    )


LOADABLE = {
    "out of order": out_of_order(),
    "ai.onnx": with_the_domain_spelled_out(),
    "IR 3": with_weights_as_inputs(),
    "sparse": sparse(),
    "function": with_a_function_of_another_opset(),
    "stale shapes": with_stale_shapes(),
    "no import": without_the_contrib_import(),
    "no rank": parse_graph("g (float[] x) => (float[] y) { y = Neg(x) }"),
    "early norm": graph("y = LayerNormalization(x, w)", 14, 8, w=GAIN),
    "31 bodies": nested(31),
    "90 calls": calling(90),
}


@pytest.mark.parametrize("name", LOADABLE)
def test_what_onnxruntime_loads_keeps_its_answer(name, tmp_path):
    model, before = LOADABLE[name], LOADABLE[name].SerializeToString()
    (want,) = on_onnxruntime(model, x=X)
    for target in TARGETS:
        np.testing.assert_array_equal(on_onnxruntime(tdp.legalize(model, target), x=X)[0], want)
    onnx.save(model, tmp_path / "m.onnx")
    assert all(cast.from_dtype != "unknown" for cast in tdp.explain(tmp_path / "m.onnx"))
    oracle = Function(lambda x: x * 0 + torch.from_numpy(want))
    assert tdp.verify(oracle, tmp_path / "m.onnx", torch.from_numpy(X), tolerance=1e-3).ok
    assert model.SerializeToString() == before


def test_a_model_in_memory_keeps_its_order():
    model = ir.from_proto(out_of_order())
    assert op_types(tdp.legalize(model)) == ["Cast", "Relu", "Cast"]
    assert [node.op_type for node in model.graph] == ["Relu", "Cast", "Cast"]


def test_ir_3_weights_do_not_become_inputs():
    legal = tdp.legalize(with_weights_as_inputs()).model_proto
    onnx.checker.check_model(legal, full_check=True)
    assert [value.name for value in legal.graph.input] == ["x"]


def test_a_signal_without_its_last_axis():
    text = "g (float[2,4] x) => (y) { n = Neg(x) y = STFT(n, step, , step) }"
    model = parse_graph(text, step=np.int64(2))
    legal = tdp.legalize(model, CPU)
    np.testing.assert_array_equal(*(on_onnxruntime(m, x=X)[0] for m in (legal, model)))


@pytest.mark.parametrize("target", TARGETS[:4])
def test_a_contrib_op_is_typed_for_the_next_one(target):
    text = """g (float[1,1,2,2] x) => (float[1,1,4,4] y) {
        e = com.microsoft.QuickGelu(x) r = Resize<mode="cubic">(e, , s) y = Neg(r) }"""
    model, x = parse_graph(text, s=np.float32([1, 1, 2, 2])), X[0].reshape(1, 1, 2, 2)
    legal = tdp.legalize(model, target)
    assert {node.outputs[0].dtype.name for node in legal.model.graph} == {"FLOAT"}
    np.testing.assert_array_equal(*(on_onnxruntime(m, x=x)[0] for m in (legal, model)))


@pytest.mark.parametrize("target", TARGETS)
def test_what_follows_a_custom_op_is_left_alone(target):
    model = graph('c = own.Op(x) r = Resize<mode="cubic">(c, , s) y = Sigmoid(r)', s=GAIN[:2])
    model.opset_import.add(domain="own", version=1)
    assert op_types(tdp.legalize(model, target)) == ["Op", "Resize", "Sigmoid"]


def test_the_result_of_a_contrib_op_is_rounded():
    text = """g (float16[4,4] x) => (float16[4,4] y) {
        p = com.microsoft.FusedMatMul(x, x) y = Mul(p, s) }"""
    model = Function(lambda x: (x.float() @ x.float() / 1024).half())
    fused, x = parse_graph(text, s=np.float16(1 / 1024)), torch.full((4, 4), 400.0).half()
    found = tdp.verify(model, fused, x).first_divergence
    assert (found.kind, found.onnx_op) == ("overflow", "FusedMatMul")


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float8_e4m3fn", "int8"])
@pytest.mark.parametrize("is_external", [False, True])
def test_quantized_weights_verify(dtype, is_external, tmp_path):
    codes = np.random.default_rng(0).integers(0, 8, (64, 64))
    text = "g (float[2,64] x) => (float[2,64] y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }"
    stored = codes.astype(getattr(ml_dtypes, dtype, dtype))
    model = parse_graph(text, 21, q=stored, s=np.float32(0.125))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=is_external)
    exact = Function(lambda x: x @ (torch.from_numpy(codes).float() / 8))
    assert tdp.verify(exact, tmp_path / "m.onnx", torch.randn(2, 64), tolerance=1e-5).ok


BRANCH = "{0}_branch = {0} () => (float[2,4] {0}_y) {{ {1} {0}_y = {2} }}"
BRANCHES = BRANCH.format("then", "", "Neg(x)"), BRANCH.format("else", "[bad]", "Relu(x, x)")
INVALID = {
    "a loose end": graph("[bad] y = Add(x, nothing)"),
    "a cycle": graph("[bad] a = Add(x, y) y = Neg(a)"),
    "a cast to nothing": graph("[bad] y = Cast(x)"),
    "no such op": graph("[bad] y = Negate(x)"),
    "an op of a later opset": graph("[bad] y = Mod<fmod=1>(x, x)", 9),
    "a contrib op's arity": graph("[bad] y = com.microsoft.BiasGelu(x)"),
    "two dtypes": graph("[bad] y = Add(x, w)", w=np.float16(1)),
    "two shapes": graph("[bad] y = MatMul(x, x)"),
    "a name used twice": graph("y = Neg(x) [bad] y = Relu(x)"),
    "in a branch": graph(f"y = If<{', '.join(BRANCHES)}>(c)", c=np.bool_(True)),
}


@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_file_gets_one_line_that_names_the_node(name, tmp_path):
    onnx.save(INVALID[name], tmp_path / "m.onnx")
    result = shell("legalize", tmp_path / "m.onnx", "-o", tmp_path / "out.onnx")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "node 'bad'" in line
    assert shell("explain", tmp_path / "m.onnx").returncode in (0, 2)


@pytest.mark.parametrize(
    "model",
    [nested(32), nested(400), calling(400), calling(2, "own.f0")],
    ids=["32", "400", "calls", "circle"],
)
def test_nesting_past_the_limit(model, tmp_path):
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    for given in (model, tmp_path / "m.onnx"):
        with pytest.raises(ValueError, match=r"nested too deeply.* 31 levels"):
            tdp.legalize(given)


def test_a_half_file_with_a_float32_interface_is_held_to_halfs_limit():
    model, x = torch.nn.Linear(64, 64, bias=False).eval(), torch.randn(8, 64)
    head, weight = "g (float[8,64] x) => (float[8,64] y)", model.weight.detach().T.numpy()
    converted = f"{head} {{ h = Cast<to=10>(x) p = MatMul(h, w) y = Cast<to=1>(p) }}"
    assert tdp.verify(model, parse_graph(converted, w=weight.astype("e")), x).ok
    assert not tdp.verify(model, parse_graph(converted, w=weight.astype("e") * 1.02), x).ok
    stray = f"{head} {{ h = Cast<to=10>(x) f = Cast<to=1>(h) y = MatMul(f, w) }}"
    assert not tdp.verify(model, parse_graph(stray, w=weight), x).ok
