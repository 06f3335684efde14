"""Writes two plans and a lowered file, as commit 5b01051 stores them. Run it with that code."""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

import torch_dtype_passes as tdp

GRAPH = """<ir_version: 8, opset_import: ["": 17]> g (float[N, 8] x) => (float[N, 8] y) {
    ["/block/a/MatMul"] a = MatMul(x, w) ["/block/b/MatMul"] b = MatMul(x, v)
    ["/block/Add"] s = Add(a, b) ["/norm/Norm"] n = LayerNormalization(s, g)
    ["/head/MatMul"] h = MatMul(n, u) ["/head/Tanh"] y = Tanh(h) }"""
ROWS = torch.linspace(-2, 2, 32).reshape(4, 8)
SAMPLES = [{"x": ROWS.numpy()}]


def loud_module():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh())
    model[0].weight.data *= 1e5
    return model.eval()


if __name__ == "__main__":
    folder, random = Path(__file__).parent, np.random.default_rng(0)
    model = onnx.parser.parse_model(GRAPH)
    for name, scale in {"w": 5e3, "v": 5e3, "u": 0.3, "g": 1}.items():
        weight = random.normal(0, scale, 8 if name == "g" else (8, 8)).astype("f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, folder / "unplanned.onnx")
    options = {"rescale": True, "keep_float32": ["Tanh"], "lower_io": "x"}
    lowered = tdp.lower_precision(model, torch.float16, SAMPLES, 2e-2, **options)
    lowered.save(folder / "planned.onnx")
    tdp.explain(lowered).plan.save(folder / "planned.plan.json")

    options = {"rescale": True, "keep_float32": tdp.Opmath(modules=["3"]), "lower_io": True}
    lowered = tdp.lower_precision(loud_module(), torch.float16, [ROWS], 2e-2, **options)
    tdp.explain(lowered).plan.save(folder / "module.plan.json")
