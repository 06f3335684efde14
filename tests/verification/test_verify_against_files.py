"""`verify` with an ONNX model as its reference."""

import json

import numpy as np
import onnx
import pytest
from helpers import parse_graph, shell

import torch_dtype_passes as tdp

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((8, 16), "f"), RANDOM.standard_normal((16, 16), "f") / 4
NORM = (
    "[square] s = Mul(x, x) m = ReduceMean<axes=[1]>(s) r = Sqrt(m) n = Div(x, r) y = MatMul(n, w)"
)


def graph(nodes, dtype="float", result=None, rows="N", **weights):
    stored = {
        k: np.asarray(v, "e" if dtype == "float16" else "f")
        for k, v in ({"w": W} | weights).items()
    }
    head = f"g ({dtype}[{rows},16] x) => ({result or f'{dtype}[{rows},16]'} y)"
    return parse_graph(f"{head} {{ {nodes} }}", 14, 8, **stored)


def test_a_half_file_alone():
    model = graph(NORM, "float16")
    assert tdp.verify(model, model, {"x": X}).ok
    verdict = tdp.verify(model, model, samples=[{"x": X}, {"x": X * 400}])
    found = verdict.first_divergence
    assert (verdict.ok, verdict.worst_sample) == (False, 1)
    assert (found.kind, found.onnx_op, found.node) == ("overflow", "Mul", "square")
    assert "node: square" in str(verdict) and "torch-dtype-passes lower" in found.remedy
    assert "eager" not in str(verdict)


@pytest.mark.parametrize(
    ("nodes", "scale", "kind", "node"),
    [
        (NORM, 1e-5, "underflow", "square"),
        ("h = MatMul(x, w) [shift] s = Add(h, c) y = Sub(s, c)", 1, "drift", "back"),
    ],
)
def test_what_rounding_ruins_is_not_excused(nodes, scale, kind, node):
    model = graph(nodes.replace("y = Sub", "[back] y = Sub"), "float16", c=2000)
    found = tdp.verify(model, model, {"x": X * scale}).first_divergence
    assert (found.kind, found.node) == (kind, node)


def test_a_half_file_against_the_float32_one():
    nodes = "[first] a = MatMul(x, w) r = Relu(a) [second] y = MatMul(r, v)"
    exact = graph(nodes, v=W)
    assert tdp.verify(exact, graph(nodes, "float16", v=W), X).ok
    verdict = tdp.verify(exact, graph(nodes, "float16", v=W * 1.02), X)
    assert verdict.first_divergence.node == "second" and "same weights" in verdict.remedy.text
    assert not tdp.verify(exact, graph(nodes, v=W * 1.0002), X).ok


def test_an_index_may_tip_only_where_rounding_can_tip_it():
    nodes = "a = MatMul(x, w) y = ArgMax<axis=1, keepdims=0>(a)"
    exact, x = graph(nodes, result="int64[N]"), RANDOM.standard_normal((4000, 16), "f")
    assert tdp.verify(exact, graph(nodes, "float16", "int64[N]"), x, tolerance=0.01).ok
    wrong = graph(nodes, "float16", "int64[N]", w=W * np.r_[1.1, np.ones(15)])
    assert not tdp.verify(exact, wrong, x, tolerance=0.05).ok


def test_from_the_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(
        graph(
            f"h = Mul(z, c) {NORM.replace('(x', '(h').replace('x)', 'h)')}".replace("z,", "x,"),
            c=900,
        ),
        "m.onnx",
    )
    np.savez("a.npz", x=X)

    def run(line):
        return shell(*line.split())

    lower = "lower m.onnx --samples a.npz --target tensorrt"
    report = json.loads(
        run(f"{lower} -o half.onnx --save-plan plan.json --json --html r.html").stdout
    )
    assert report["lowering"]["matmul_share"] == 1 and "square" in report["kept_float32"]
    assert "square" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert json.loads(run("verify m.onnx half.onnx --samples a.npz --json --html v.html").stdout)[
        "ok"
    ]
    assert run("verify half.onnx --samples a.npz").returncode == 0
    assert run(f"{lower} -o again.onnx --plan plan.json").returncode == 0
    assert onnx.load("again.onnx").graph == onnx.load("half.onnx").graph
    assert (
        run(f"{lower} -o m.onnx").returncode
        == run(f"{lower} -o b.onnx --save-plan a.npz").returncode
        == 2
    )


@pytest.mark.filterwarnings("ignore:THE INPUTS WERE RANDOM")
def test_random_inputs_are_said_loudly_and_recorded(tmp_path):
    text = "g (int64[N,5] ids) => (float[N,5,16] y) { e = Gather(w, ids) y = MatMul(e, w) }"
    onnx.save(parse_graph(text, w=W), source := tmp_path / "m.onnx")
    refused = shell("lower", source, "-o", half := tmp_path / "half.onnx")
    assert refused.returncode == 2 and not half.exists()
    assert all(part in refused.stderr for part in ("'N'", "'ids'", "--samples", "--axis N="))
    assert "WERE RANDOM" in shell("lower", source, "-o", half, "--axis", "N=3").stdout
    assert tdp.explain(half).lowering.random_inputs
    judged = shell("verify", half)  # The file records the size.
    assert judged.returncode == 0 and "WERE RANDOM" in judged.stdout
