"""The search, the final check, `verify` and `Session` agree on how each node rounds."""

import numpy as np
import onnx
import pytest
import torch
from helpers import WEBGPU, parse_graph

import torch_dtype_passes as tdp
from torch_dtype_passes.metrics.error import error_of
from torch_dtype_passes.precision.engine import Engine
from torch_dtype_passes.precision.simulation import Simulation

GRAPHS = {
    "a product": "y = MatMul(x, w)",
    "a transposed product": "y = Gemm<transB=1>(x, w)",
    "attention's weighted mean": "p = Softmax(x) y = MatMul(p, w)",
    "a sum over rows": "s = ReduceSum(x, first) y = Mul(x, s)",
    "a mean": "s = ReduceMean(x, last) y = Sub(x, s)",
    "a running sum": "y = CumSum(x, one)",
    "a norm": "y = LayerNormalization(x, gain)",
    "plain arithmetic": "s = Sigmoid(x) y = Mul(x, s)",
}


@pytest.mark.parametrize("target", ["onnx", "onnxruntime-cuda", WEBGPU, "tensorrt"])
@pytest.mark.parametrize("nodes", GRAPHS.values(), ids=GRAPHS)
def test_every_user_of_the_rounding_model_gets_one_error(nodes, target, monkeypatch):
    model = parse_graph(f"""g (float[256, 256] x) => (float[256, 256] y)
        <int64[1] first = {{0}}, int64[1] last = {{-1}}, int64 one = {{1}}> {{ {nodes} }}""")
    random = np.random.default_rng(0)
    for name, shape in {"w": (256, 256), "gain": 256}.items():
        weight = random.random(shape, "f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    samples, predicted = [{"x": random.standard_normal((256, 256), "f") + 1}], []

    def finish(engine, attempt, **facts):
        halves = set(engine.source.candidates) - attempt.plan.float32.keys()
        layers = engine.analysis.groups_named(attempt.plan.half_weights)
        simulation = Simulation(engine.analysis, engine.calibration, layers)
        predicted.append(simulation.error(engine.analysis.groups_named(halves), 1))
        return usual(engine, attempt, **facts)

    usual = Engine.finish
    monkeypatch.setattr(Engine, "finish", finish)
    lowered = tdp.lower_precision(model, torch.float16, samples, 0.5, target=target)
    checked = tdp.explain(lowered).lowering.error
    verified = tdp.verify(model, lowered, samples=samples, target=target).outputs[0].error
    (got,), (want,) = (
        tdp.Session(m, target=target).run(None, samples[0]) for m in (lowered, model)
    )
    in_session = error_of(torch.from_numpy(got), torch.from_numpy(want), torch.float16)
    assert checked > 1e-4
    assert [*predicted, verified, in_session] == pytest.approx([checked] * 3, rel=0.02)
