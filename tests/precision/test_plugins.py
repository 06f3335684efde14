"""Custom ops and TensorRT's plugins, at a file's end and in its middle."""

import numpy as np
import onnx
import pytest
import torch
from helpers import normal, parse_graph, relative_error, shell

import torch_dtype_passes as tdp

W, X = normal(8, 8), normal(4, 8, seed=1)
SHIFT = {"acme.Shift": lambda x, by: x + by}


def with_domain(text, domain, **weights):
    model = parse_graph(text, 16, **weights)
    model.opset_import.extend([onnx.helper.make_opsetid(domain, 1)] * bool(domain))
    return model


def in_the_middle(steps="b = acme.Shift<by=2.0>(a)", dtype="float"):
    text = f"g ({dtype}[N,8] x) => ({dtype}[N,8] y) {{ a = MatMul(x, w) {steps} y = MatMul(b, w) }}"
    return with_domain(text, "acme", w=W if dtype == "float" else np.float16(W))


def operands_of(program, op_type):
    (node,) = (node for node in program.model.graph if node.op_type == op_type)
    return [value.dtype.name for value in node.inputs]


@pytest.mark.parametrize("domain", ["TRT", ""])
def test_a_plugin_at_the_end_is_judged_by_its_inputs(domain):
    op = f"{domain}.BatchedNMS_TRT".lstrip(".")
    text = f"""g (float[1,16,8] x) => (int32[1,1] n, float[1,5,4] kept) {{ boxes = MatMul(x, w)
        l = MatMul(x, w) scores = Sigmoid(l) n, b = {op}<topK=5>(boxes, scores, w)
        kept = Identity(b) }}"""
    model, samples = with_domain(text, domain, w=W / 3), [normal(1, 16, 8)]
    half = tdp.lower_precision(model, torch.float16, samples, target="tensorrt", lower_io=True)
    assert operands_of(half, "BatchedNMS_TRT") == ["FLOAT"] * 3
    assert tdp.explain(half).lowering.matmul_share == 1
    assert half.model_proto.graph.output == model.graph.output
    assert tdp.verify(model, half.model_proto, samples=samples).ok
    assert not tdp.verify(with_domain(text, domain, w=W), half, samples=samples).ok


def test_one_in_the_middle_runs_by_the_users_function():
    half = tdp.lower_precision(in_the_middle(), torch.float16, [X], custom_ops=SHIFT)
    assert operands_of(half, "Shift") == ["FLOAT"] and tdp.explain(half).lowering.matmul_share == 1
    assert tdp.verify(in_the_middle(), half, samples=[X], custom_ops=SHIFT).ok
    for model in (in_the_middle(), half.model_proto):
        (got,) = tdp.Session(model, custom_ops=SHIFT)(torch.tensor(X))
        assert relative_error(got, torch.tensor((X @ W + 2) @ W)) < 1e-2


def test_results_that_have_no_stored_dtype():
    model = in_the_middle("i, s = acme.Order(a) g = Gather(a, i) b = Mul(g, s)")
    ops = {"acme.Order": lambda x: (np.arange(len(x))[::-1], np.float64(2))}
    half = tdp.lower_precision(model, torch.float16, [X], custom_ops=ops)
    (got,) = tdp.Session(half.model_proto, custom_ops=ops).run(None, {"x": X})
    assert relative_error(torch.tensor(got), torch.tensor(2 * X[::-1] @ W @ W)) < 1e-2


def test_half_operands_stay_half_in_a_repair():
    half = tdp.lower_precision(in_the_middle(dtype="float16"), torch.float16, [X], custom_ops=SHIFT)
    assert operands_of(half, "Shift") == ["FLOAT16"]


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        (None, r"custom_ops=\{'acme.Shift': function\}"),
        ({"Shift": abs}, r"custom_ops=\{'acme.Shift': function\}"),
        ({"acme.Shift": lambda x: x}, r"attributes \['by'\] by name"),
        ({"acme.Shift": lambda x, by: None}, "Return an array for each"),
    ],
)
def test_a_missing_or_wrong_function_is_explained(ops, message):
    with pytest.raises((tdp.DtypeError, ValueError), match=message):
        tdp.lower_precision(in_the_middle(), torch.float16, [X], custom_ops=ops)


def test_from_the_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "acme_ops.py").write_text("def shift(x, by): return x + by")
    onnx.save(in_the_middle(), "m.onnx")
    options = "--axis", "N=4", "--custom-op", "acme.Shift=acme_ops:shift"
    with pytest.warns(UserWarning, match="RANDOM"):
        assert shell("lower", "m.onnx", "-o", "h.onnx", *options).returncode == 0
    assert shell("verify", "m.onnx", "h.onnx", *options).returncode == 0
    assert "--custom-op acme.Shift=" in shell("verify", "m.onnx", "h.onnx", *options[:2]).stderr
