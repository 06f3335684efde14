"""Real backends by name. WebGPU's are in `test_shaders.py`."""

import sys

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import CPU, WEBGPU, Function, parse_graph, randn
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime.real.process import BackendError, BackendProcess

NEGATION = parse_graph("g (float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString()


@pytest.mark.parametrize("runner", [CPU, "openvino"])
def test_float32_is_computed_in_float32(runner):
    """OpenVINO would take bfloat16 on a CPU that has it."""
    model, x = nn.Linear(64, 64).eval(), torch.randn(8, 64)
    verdict = tdp.verify(model, tdp.export(model, (x,)), x, runner=runner)
    assert verdict.ok and 0 < verdict.outputs[0].runner_error < 1e-6
    assert f"Run on {runner}." in str(verdict)


@pytest.mark.parametrize("runner", [CPU, "openvino"])
def test_bfloat16_at_the_interface(runner):
    model, x = Function(lambda x: x * 3 + 1), randn(4, 4, dtype=torch.bfloat16)
    assert tdp.verify(model, tdp.export(model, (x,), target=CPU), x, runner=runner).ok


def test_a_missing_provider_is_an_error():
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("This onnxruntime has the provider.")
    model, x = Function(torch.neg), randn(2)
    with pytest.raises(tdp.DtypeError, match=r"not available.*no CUDAExecutionProvider.*-gpu"):
        tdp.verify(model, tdp.export(model, (x,)), x, runner="onnxruntime-cuda")


def test_a_missing_package_and_a_wrong_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    model, x = nn.Linear(2, 2).eval(), torch.randn(1, 2)
    with pytest.raises(ImportError, match=r"\[webgpu\] extra"):
        tdp.lower_precision(model, torch.float16, [x], runner=WEBGPU)
    with pytest.raises(ValueError, match="Unknown runner 'tensorrt'"):
        tdp.lower_precision(model, torch.float16, [x], runner="tensorrt")


def test_a_crash_is_an_error_and_the_next_call_works():
    feeds = {"x": np.float32([1, 2])}
    with BackendProcess(CPU) as process:
        process.open(NEGATION)
        process._child.kill()
        with pytest.raises(BackendError, match="process ended"):
            process.run(feeds)
        assert process.run(feeds)[0].tolist() == [-1, -2]


def test_a_runner_judges_a_graph_that_the_simulation_cannot_run():
    graph = parse_graph("g (float[2] x) => (float[2] y) { y = com.microsoft.Mine(x) }")
    model, x = Function(torch.neg), torch.randn(2)
    with pytest.raises(tdp.DtypeError, match="cannot run the custom op"):
        tdp.verify(model, graph, x)
    verdict = tdp.verify(model, graph, x, runner=lambda path, feeds: [-feeds["x"]])
    assert verdict.ok and "Not simulated" in str(verdict)
    assert not tdp.verify(model, graph, x, runner=lambda path, feeds: [feeds["x"]]).ok


@pytest.mark.parametrize("runner", [CPU, "openvino"])
def test_lowering_records_the_runners_error(runner):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh()).eval(), torch.randn(8, 16)
    report = tdp.explain(tdp.lower_precision(model, torch.float16, [x], runner=runner))
    assert report.lowering.runner == runner and 0 < report.lowering.runner_error < 1e-3
    assert f"On {runner} the error is" in str(report)


def test_lowering_goes_on_until_the_runner_meets_the_tolerance():
    def with_a_poor_half_tanh(path, feeds):
        graph = tdp.legalize(path).model.graph
        is_poor = any(n.op_type == "Tanh" and n.inputs[0].dtype.itemsize == 2 for n in graph)
        return [
            y * (1 + 0.05 * is_poor) for y in onnxruntime.InferenceSession(path).run(None, feeds)
        ]

    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).eval()
    samples = [torch.randn(8, 16)]
    lowered = tdp.lower_precision(model, torch.float16, samples, runner=with_a_poor_half_tanh)
    report = tdp.explain(lowered)
    assert "1" in report.kept_float32 and report.lowering.runner_error < 1e-2


def test_verify_judges_a_graph_with_the_faults_of_its_target():
    """The CPU provider's Sigmoid is 0 at -20."""
    graph = parse_graph("g (float[4] x) => (float[4] y) { s = Sigmoid(x) y = Log(s) }")
    model, x = Function(lambda x: x.sigmoid().log()), torch.full((4,), -20.0)
    assert tdp.verify(model, graph, x).ok
    assert not tdp.verify(model, graph, x, target=CPU).ok
    assert tdp.verify(model, tdp.legalize(graph, CPU), x, target=CPU).ok
