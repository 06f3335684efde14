"""On WebGPU's real shaders, through software Vulkan."""

import json
import os
from importlib.metadata import version

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    WEBGPU,
    Function,
    assert_same,
    on_onnxruntime,
    parse_graph,
    randn,
    relative_error,
)
from packaging.version import Version
from torch import nn
from webgpu_forms import END_PADDINGS, MISREAD_CONVOLUTIONS, backward_slice, padded_at_the_end

import torch_dtype_passes as tdp
from scripts.half_cases import CASES
from scripts.half_sweep import faults_of
from scripts.real_backends import Shaders
from torch_dtype_passes.cli import main
from torch_dtype_passes.runtime.real.process import BackendProcess

pytestmark = pytest.mark.skipif(
    "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER" not in os.environ,
    reason="WebGPU's real shaders need Vulkan. `make test-webgpu` sets it up and runs them.",
)


@pytest.fixture(scope="module")
def process():
    with Shaders() as opened:
        yield opened


def on_shaders(process, program, *args):
    process.open(program.model_proto.SerializeToString())
    names = (value.name for value in program.model.graph.inputs)
    feeds = dict(zip(names, (x.numpy() for x in args), strict=True))
    return list(map(torch.from_numpy, process.run(feeds)))


SLICE = "Erf Gelu Gemm LayerNormalization MatMul ReduceLogSumExp Sigmoid Softmax".split()


@pytest.mark.parametrize("case", [c for c in CASES if c.op in SLICE], ids=lambda case: case.op)
def test_a_slice_of_the_sweep(process, case):
    assert list(faults_of(process, case, 4100, errors := [])) == []
    assert errors


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x.mean(-1), torch.full((2, 4096), 20.0).half()),
        (lambda x: x.logsumexp(-1), torch.full((2, 8), 100.0)),
        (lambda x: x.split(1, 1), torch.randn(2, 20).half()),
        (lambda x: F.max_pool2d(x, 2, return_indices=True), torch.randn(1, 2, 4, 4).half()),
        (lambda x: (x & x[0], x & x[:, :1], x.where(x[0], ~x)), torch.rand(8, 8) > 0.5),
        (lambda x: x.expand(2, 4), torch.tensor(3, dtype=torch.uint8)),
        (lambda x: x.index_put([torch.tensor([1, 1])], x[:2], True), torch.ones(4, 2).half()),
    ],
    ids=["mean", "logsumexp", "split", "indices", "bools", "byte", "scatter"],
)
def test_what_the_target_works_around_matches_eager(process, function, x):
    program = tdp.export(Function(function), (x,), target=WEBGPU)
    assert_same(on_shaders(process, program, x), function(x))


@pytest.mark.parametrize("form", MISREAD_CONVOLUTIONS)
def test_a_convolution_that_the_shaders_misread(process, form):
    build, shape = MISREAD_CONVOLUTIONS[form]
    model, x = build().eval(), torch.randn(shape)
    (got,) = on_shaders(process, tdp.export(model, (x,), target=WEBGPU), x)
    (unmended,) = on_shaders(process, tdp.export(model, (x,)), x)
    assert relative_error(got, model(x)) < 1e-5
    # The plugin reads this form rightly from 0.5. The workaround stays for the releases before.
    is_fixed = form == "groups of six" and Version(version("onnxruntime-ep-webgpu")) >= Version(
        "0.5"
    )
    assert (relative_error(unmended, model(x)) < 1e-5) == is_fixed


@pytest.mark.parametrize("form", END_PADDINGS)
def test_a_file_that_pads_the_end_only(process, form):
    model, x = padded_at_the_end(form), randn(1, 4, 2, 2)
    (got,) = on_shaders(process, tdp.legalize(model, WEBGPU), x)
    assert relative_error(got, on_onnxruntime(model, x=x.numpy())[0]) < 1e-5


def test_a_slice_that_goes_backwards(process):
    x = torch.randn(6, 5)
    program = tdp.legalize(backward_slice([-2, 1], [0, 4], [-2, 1]), WEBGPU)
    assert on_shaders(process, program, x)[0].equal(x[[4, 2], 1:4])


@pytest.mark.parametrize("opset", [20, 23])
def test_the_error_of_attention_is_foreseen(opset):
    model, args = Function(F.scaled_dot_product_attention), [randn(1, 2, 256, 64) for _ in range(3)]
    program = tdp.export(model, tuple(args), target=WEBGPU, opset_version=opset)
    (output,) = tdp.verify(model, program, args, runner=WEBGPU, tolerance=0.02).outputs
    assert output.ok and 1 / 1.5 < output.error / output.runner_error < 1.5


@pytest.mark.parametrize("how", ["target", "runner"])
def test_the_tolerance_holds_on_the_shaders(process, how):
    """All in half, this is 6e-4 off with float32 sums, and 4e-3 here."""
    model = nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 64)).eval()
    samples = [torch.randn(32, 64) for _ in range(2)]
    program = tdp.export(tdp.lower_precision(model, torch.float16, samples, 3e-3, **{how: WEBGPU}))
    assert tdp.explain(program).lowering.weight_share > 0.95
    assert all(relative_error(*on_shaders(process, program, x), model(x)) <= 3e-3 for x in samples)


def test_the_report_has_both_errors_and_the_ops_on_the_cpu(tmp_path, capsys):
    model = (
        nn.Sequential(nn.Linear(1536, 32), Function(lambda x: x + x.round() * 1e-4)).half().eval()
    )
    exported = torch.export.export(model, (randn(1, 16, 1536),))
    torch.export.save(exported, tmp_path / "m.pt2")
    tdp.export(exported, f=tmp_path / "m.onnx")
    files = [str(tmp_path / name) for name in ("m.pt2", "m.onnx")]
    assert (
        main(["verify", *files, "--runner", WEBGPU, "--tolerance", "0.02", "--json", "--debug"])
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    (output,) = report["outputs"]
    assert 2e-3 < output["runner_error"] < 2e-2
    assert 1 / 1.5 < output["error"] / output["runner_error"] < 1.5
    assert "Round" in report["runner_on_cpu"]


def test_two_runners_that_are_open_at_once_do_not_corrupt_each_other(process):
    """In one process these two graphs would share a compiled shader."""
    shapes = [([1, 1, 8, 1], [2, 1, 1, 8]), ([2, 1, 1, 8], [1, 1, 8, 1])]
    with BackendProcess(WEBGPU) as second:
        runs = []
        for runner, (a, b) in zip((process, second), shapes, strict=True):
            text = f"g (bool{a} a, bool{b} b) => (bool[2,1,8,8] y) {{ y = And(a, b) }}"
            runner.open(parse_graph(text).SerializeToString())
            runs.append(
                (runner, {"a": torch.rand(a).numpy() > 0.5, "b": torch.rand(b).numpy() > 0.5})
            )
        for runner, feeds in runs * 2:
            assert np.array_equal(runner.run(feeds)[0], feeds["a"] & feeds["b"])
