"""The target for WebGPU, which needs no Vulkan. `real/test_shaders.py` runs the real shaders."""

import dataclasses
import logging

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    WEBGPU,
    Function,
    casts,
    check_export,
    on_onnxruntime,
    op_types,
    operand_dtypes,
    parse_graph,
    randn,
    relative_error,
)
from torch import nn
from webgpu_forms import END_PADDINGS, MISREAD_CONVOLUTIONS, backward_slice, padded_at_the_end

import torch_dtype_passes as tdp
from scripts.half_cases import CASES
from torch_dtype_passes.backend_names import TARGETS
from torch_dtype_passes.runtime.strict_runner import StrictRunner
from torch_dtype_passes.targets import target
from torch_dtype_passes.targets.kernel_table import kernel_table
from torch_dtype_passes.targets.onnxruntime_webgpu.shaders import STEPS
from torch_dtype_passes.targets.target import backend_for

TABLE = kernel_table(WEBGPU)


def test_the_command_line_knows_every_target():
    assert tuple(target._BACKENDS) == TARGETS


def test_the_sweep_has_every_op_that_the_provider_takes_in_half():
    in_half = {
        op
        for op, kernels in TABLE.kernels.items()
        if any(d.name == "FLOAT16" for k in kernels for ds in k.allowed.values() for d in ds)
    }
    assert {op for op in in_half if onnx.defs.has(op)} <= {case.op for case in CASES}


def test_every_op_that_the_sweep_found_wrong_has_a_model():
    assert set(TABLE.found["wrong_in_half"]) <= STEPS.keys()


@pytest.mark.parametrize(
    ("function", "x", "op"),
    [
        (lambda x: x.mean(-1), torch.full((2, 4096), 20.0).half(), "ReduceMean"),
        (torch.tanh, torch.linspace(-1e-3, 1e-3, 64).half(), "Tanh"),
        (lambda x: x.cumsum(-1), torch.ones(2, 4096).half(), "CumSum"),
    ],
)
def test_a_wrong_shader_fails_verify_and_is_widened(function, x, op):
    model = Function(function)
    failed = tdp.verify(model, tdp.export(model, (x,)), x, target=WEBGPU)
    assert (failed.ok, failed.first_divergence.onnx_op) == (False, op)
    assert WEBGPU in failed.remedy.text
    program = check_export(model, x, target=WEBGPU)
    assert operand_dtypes(program, op) == {"FLOAT"}
    assert tdp.verify(model, program, x, target=WEBGPU).ok


def test_other_ops_stay_in_half():
    def function(x):
        return F.layer_norm(x @ x, (8,)).sigmoid().exp().amax(0)

    assert casts(check_export(function, randn(8, 8), target=WEBGPU)) == []


def test_a_long_matmul_fails_verify(caplog):
    """4,096 ones give 2,048."""
    model, args = Function(torch.matmul), (torch.ones(4, 4096).half(), torch.ones(4096, 4).half())
    with caplog.at_level(logging.WARNING, "torch_dtype_passes"):
        program = tdp.export(model, args, target=WEBGPU)
    assert "4096 terms" in caplog.text
    unasked = tdp.verify(model, program, args)
    assert unasked.ok and f"Pass target={WEBGPU!r}" in str(unasked)
    failed = tdp.verify(model, program, args, target=WEBGPU)
    assert (failed.ok, failed.first_divergence.onnx_op) == (False, "MatMul")


@pytest.mark.parametrize("sizes", [None, list(range(1, 61))])
def test_a_split_with_many_results_goes_in_stages(sizes):
    names = [f"y{i}" for i in range(60)]
    call = "Split<axis=1>(x, sizes)" if sizes else "Split<axis=1, num_outputs=60>(x)"
    outputs = ", ".join(f"float[2,{name}_size] {name}" for name in names)
    graph = parse_graph(
        f"g (float[2,N] x) => ({outputs}) {{ {', '.join(names)} = {call} }}",
        **{"sizes": np.int64(sizes)} if sizes else {},
    )
    legal, x = tdp.legalize(graph, WEBGPU), torch.randn(2, sum(sizes) if sizes else 179)
    assert max(len(node.outputs) for node in legal.model.graph) <= 7
    got = onnxruntime.InferenceSession(legal.model_proto.SerializeToString()).run(
        names, {"x": x.numpy()}
    )
    assert [y.tolist() for y in got] == [y.tolist() for y in x.split(sizes or 3, 1)]


def test_bools_that_broadcast_go_through_integers():
    a, b = torch.rand(3, 4) > 0.5, torch.rand(4) > 0.5
    program = check_export(lambda a, b: (a & b, a.where(b, ~a)), a, b, target=WEBGPU)
    assert "And" not in op_types(program) and "BOOL" not in operand_dtypes(program, "Mul")
    assert casts(check_export(torch.logical_and, a, ~a, target=WEBGPU)) == []


def test_an_op_whose_shader_lacks_a_result_is_left_to_the_cpu():
    def function(x):
        return F.max_pool2d(x, 2, return_indices=True)

    program = check_export(function, randn(1, 2, 4, 4), target=WEBGPU)
    assert "MaxPool" in [op.onnx_op for op in tdp.explain(program).on_cpu]


@pytest.mark.parametrize("form", MISREAD_CONVOLUTIONS)
def test_a_convolution_that_the_shaders_misread_is_written_otherwise(form):
    build, shape = MISREAD_CONVOLUTIONS[form]
    model, args = build().eval().half(), (randn(*shape),)
    assert tdp.verify(model, check_export(model, *args, target=WEBGPU), args, target=WEBGPU).ok
    assert not tdp.verify(model, tdp.export(model, args), args, target=WEBGPU).ok


@pytest.mark.parametrize("form", END_PADDINGS)
def test_a_files_padding_at_the_end_is_kept_out_of_its_convolution(form):
    model, x = padded_at_the_end(form), randn(1, 4, 2, 2).numpy()
    program = tdp.legalize(model, WEBGPU)
    assert "Pad" in op_types(program)
    assert op_types(program)[-2:] == ["Reshape", "Conv"]
    (got,), (want,) = (on_onnxruntime(m, x=x) for m in (program, model))
    np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


def test_other_convolutions_stay_as_they_are():
    layers = nn.Conv2d(3, 12, 3), nn.Conv2d(12, 6, 3, groups=3), nn.Conv2d(6, 8, 1)
    program = tdp.export(nn.Sequential(*layers).eval(), (torch.randn(1, 3, 6, 6),), target=WEBGPU)
    assert op_types(program) == ["Conv"] * 3


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(("start", "end"), [(-2, 0), (3, -99), (99, -3), (-99, -99), (1, 4)])
def test_a_backward_slice_goes_forwards_in_the_flipped_tensor(start, end, dtype):
    model, x = backward_slice([start, 1], [end, 4], [-2, 1], dtype), randn(6, 5).float().numpy()
    (got,), (want,) = (on_onnxruntime(m, x=x) for m in (tdp.legalize(model, WEBGPU), model))
    np.testing.assert_array_equal(got, want, strict=True)


def test_a_form_that_fails_on_the_shaders_is_refused():
    model = nn.ConvTranspose3d(1, 1, 2).eval()
    with pytest.raises(tdp.DtypeError, match="ConvTranspose in three dimensions"):
        tdp.export(model, (torch.randn(1, 1, 2, 2, 2),), target=WEBGPU)


def test_lowering_keeps_the_weights_of_float32_layers_in_half(tmp_path):
    model = nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 64)).eval()
    samples = [torch.randn(32, 64)]
    lowered = tdp.lower_precision(model, torch.float16, samples, 3e-3, target=WEBGPU)
    report, program = tdp.explain(lowered), tdp.export(lowered)  # For WebGPU, by default.
    assert "2" in report.kept_float32 and report.lowering.weight_share > 0.95
    assert {
        w.dtype.name for w in program.model.graph.initializers.values() if w.shape.rank() > 1
    } == {"FLOAT16"}
    assert tdp.verify(model, program, samples=samples, target=WEBGPU).ok

    report.plan.save(tmp_path / "plan.json")
    again = tdp.lower_precision(
        model, torch.float16, samples, plan=tmp_path / "plan.json", target=WEBGPU
    )
    of_the_search = {"trials": (), "tried": (), "size_after": None}  # The file holds the first two.
    first, second = report.lowering, tdp.explain(again).lowering
    assert dataclasses.replace(first, **of_the_search) == dataclasses.replace(
        second, **of_the_search
    )


def test_the_share_in_half_is_the_targets():
    """onnxruntime's CPU provider has no bfloat16 MatMul."""
    model, options = nn.Linear(16, 16).eval(), {"target": "onnxruntime-cpu"}
    lowered = tdp.lower_precision(model, torch.bfloat16, [torch.randn(8, 16)], 5e-2, **options)
    shares = (tdp.explain(tdp.export(lowered, **o)).lowering.matmul_share for o in (options, {}))
    assert (tdp.explain(lowered).lowering.matmul_share, *shares) == (0, 0, 1)


def test_each_draw_is_another_error_of_the_same_size():
    text = "g (float16[32,512] x, float16[512,32] w) => (float16[32,32] y) { y = MatMul(x, w) }"
    runner = StrictRunner(ir.from_proto(parse_graph(text)), backend_for(tdp.Target(WEBGPU), 20))
    x, w = randn(32, 512), randn(512, 32)
    (first,), (again,), (second,) = (runner(x, w, draw=draw) for draw in (0, 0, 1))
    errors = [relative_error(y, x.double() @ w.double()) for y in (first, second)]
    assert torch.equal(first, again) and relative_error(first, second) > errors[0]
    assert errors[0] == pytest.approx(errors[1], rel=0.2)


@pytest.mark.parametrize(("outputs", "seed"), [(2, 0), (3, 1), (4, 2)])
def test_a_tolerance_holds_on_draws_that_the_search_never_saw(outputs, seed):
    """With so few outputs the draws differ much, and a search could end on a lucky one."""
    torch.manual_seed(seed)
    layers = (nn.Linear(512, width) for width in (512, 512, 512, outputs))
    model, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(1, 512)
    program = tdp.export(tdp.lower_precision(model, torch.float16, [x], 5e-3, target=WEBGPU))
    runner = StrictRunner(program.model, backend_for(tdp.Target(WEBGPU), 20))
    errors = [relative_error(runner(x, draw=draw)[0], model(x)) for draw in range(8, 48)]
    assert sum(error > 5e-3 for error in errors) <= 4


def test_attention_loses_its_small_terms_where_the_values_agree():
    text = """g (float16[8,4096] s, float16[4096,32] v) => (float16[8,32] y) {
        p = Softmax(s) y = MatMul(p, v) }"""
    model = tdp.legalize(parse_graph(text), WEBGPU).model
    scores, values = randn(8, 4096) * 2, randn(4096, 32) + 3
    shares, total = scores.softmax(-1), torch.zeros(8, 32).half()
    for share, value in zip(shares.T, values, strict=True):
        total += share[:, None] * value
    (foreseen,) = StrictRunner(model, backend_for(tdp.Target(WEBGPU), 20))(scores, values)
    exact = shares.double() @ values.double()
    assert 1 / 1.5 < relative_error(foreseen, exact) / relative_error(total, exact) < 1.5


def test_no_shader_gets_a_bfloat16_operand():
    text = """g (float[2,2,4] x, bfloat16[2] v) => (float[2,2,4] y) {
        y = BatchNormalization(x, v, v, v, v) }"""
    *_, norm = tdp.legalize(parse_graph(text), WEBGPU).model.graph
    assert {value.dtype for value in norm.inputs} == {ir.DataType.FLOAT}
