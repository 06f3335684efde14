"""What the shipped table says of onnxruntime's CUDA provider. No graph here has run on a GPU."""

import json
import logging
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    HALVES,
    Function,
    assert_right,
    casts,
    check_export,
    first_axis_dynamic,
    ints,
    op_types,
    operand_dtypes,
    randn,
)

import torch_dtype_passes as tdp
from benchmarks import models
from scripts.onnxruntime_tables import OPEN_ENDED, as_kernel

CUDA = "onnxruntime-cuda"


def on_cpu(program):
    return [op.onnx_op for op in tdp.explain(program).on_cpu]


@pytest.mark.parametrize("mode", ["fp16", "autocast-bf16"])
@pytest.mark.parametrize("name", models.TINY)
@pytest.mark.sweep
def test_a_model_stays_on_the_gpu(name, mode):
    model, args, options = models.build(name, mode, name in models.DYNAMIC, layers=1)
    assert on_cpu(tdp.export(model, args, target=CUDA, **options)) == []


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (torch.any, torch.rand(5) > 0.5),
        (lambda x: x.all(0), torch.rand(2, 5) > 0.2),
        (lambda mask: mask.long().argmax(), torch.rand(5) > 0.5),
        (torch.argmax, ints(1, 300, 2, dtype=torch.int16)),
        (lambda x: F.max_pool1d(x, 2), randn(1, 2, 6, dtype=torch.bfloat16)),
    ],
)
def test_an_exact_cast_keeps_an_op_on_the_gpu(function, x):
    assert on_cpu(check_export(function, x, target=CUDA)) == []


def test_an_op_that_no_cast_can_keep_is_listed(tmp_path):
    model, x = torch.nn.Sequential(Function(torch.argmax)), ints(2**60, 2**60 + 1)
    check_export(model, x, f=tmp_path / "m.onnx", target=CUDA)
    report = tdp.explain(tmp_path / "m.onnx")
    (op,) = json.loads(report.to_json())["on_cpu"]
    assert (op["onnx_op"], op["dtype"], op["module"]) == ("ArgMax", "int64", "0")
    assert "1 op on the CPU" in str(report)
    assert "Left to the CPU" in report.to_html()
    assert on_cpu(tdp.legalize(tmp_path / "m.onnx", "onnx")) == []


def test_the_log_names_an_opset_that_keeps_an_op_on_the_gpu(caplog):
    model, args = torch.nn.MaxPool2d(2).eval(), (randn(1, 1, 4, 4),)
    with caplog.at_level(logging.WARNING, "torch_dtype_passes"):
        assert on_cpu(tdp.export(model, args, target=CUDA, opset_version=22)) == ["MaxPool"]
    assert "opset_version=21 would keep MaxPool on the GPU" in caplog.text
    assert on_cpu(tdp.export(model, args, target=CUDA, opset_version=21)) == []


def test_shape_arithmetic_is_not_listed_or_cast():
    def function(x):
        return x[: x.shape[0] % 3 + 1] * 2

    args = (randn(5),)
    program = check_export(function, *args, target=CUDA, dynamic_shapes=first_axis_dynamic(args))
    assert (on_cpu(program), casts(program)) == ([], [])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("function", "op"), [(lambda x: x.mean(-1), "ReduceMean"), (lambda x: x.cumsum(-1), "CumSum")]
)
def test_a_kernel_that_adds_in_half_is_widened(function, op, dtype):
    x = torch.full((2, 4096), 10 if op == "CumSum" else 20, dtype=dtype)
    program = check_export(function, x, target=CUDA)
    assert (operand_dtypes(program, op), casts(program)) == ({"FLOAT"}, ["target"] * 2)


@pytest.mark.parametrize(
    ("function", "is_proven"),
    [
        (lambda x: x.sigmoid().mean(0), True),
        (lambda x: x.sigmoid().mean(1), False),  # Half does not hold the count.
        (lambda x: x.mean(0), False),
        (lambda x: (x > 0).half().cumsum(0), True),
        (lambda x: x.sigmoid().cumsum(0), False),
    ],
)
def test_it_stays_in_half_where_the_graph_proves_that_safe(function, is_proven):
    program = check_export(function, randn(8, 2049), target=CUDA)
    assert ("target" not in casts(program)) == is_proven


def test_a_dynamic_axis_proves_nothing():
    args = (randn(8),)
    options = {"target": CUDA, "dynamic_shapes": first_axis_dynamic(args)}
    program = check_export(lambda x: x.sigmoid().mean(), *args, **options)
    assert operand_dtypes(program, "ReduceMean") == {"FLOAT"}


def test_kernels_that_add_in_float32_get_no_cast():
    def function(x):
        return F.layer_norm(x @ x, (8,)).softmax(-1).sum(-1)

    assert casts(check_export(function, randn(8, 8), target=CUDA)) == []


def test_a_sum_over_leading_axes_adds_in_half():
    model, args = Function(lambda x: x.sum(0)), (torch.ones(8192, 4).half(),)
    assert not tdp.verify(model, tdp.export(model, args), args, target=CUDA).ok
    assert operand_dtypes(check_export(model, *args, target=CUDA), "ReduceSum") == {"FLOAT"}


def test_bfloat16_attention_at_an_opset_without_its_kernel():
    model = Function(F.scaled_dot_product_attention)
    args = tuple(randn(1, 2, 4, 8, dtype=torch.bfloat16) for _ in range(3))
    program = tdp.export(model, args, target=CUDA, opset_version=25)
    assert "Attention" not in op_types(program)
    assert on_cpu(program) == []
    assert_right(program, model(*args), args, plain=False)


def test_an_open_ended_kernel_covers_its_first_schema_alone():
    types = {"T": ["tensor(float)", "seq(tensor(float))"]}
    kernel = SimpleNamespace(domain="", op_name="Elu", type_constraints=types)
    kernel.version_range = 6, OPEN_ENDED
    assert as_kernel(kernel) == ("Elu", 6, 6, {"T": {"float"}})
