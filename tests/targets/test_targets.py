import logging
import sys

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    KEY,
    Function,
    assert_right,
    assert_same,
    casts,
    check_export,
    ints,
    op_types,
    operand_dtypes,
    randn,
)
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.cli import arguments
from torch_dtype_passes.targets.onnxruntime_cpu import backend
from torch_dtype_passes.targets.target import _BACKENDS

BF16 = torch.bfloat16


@pytest.mark.parametrize(
    ("function", "x", "target", "op", "dtype"),
    [
        (F.celu, randn(4), "onnx", "Celu", "FLOAT"),
        (torch.cos, randn(4, dtype=BF16), "onnx", "Cos", "FLOAT"),
        (
            lambda x: torch.where(x, x.flip(0), x.roll(1)),
            torch.rand(4) > 0.5,
            CPU,
            "Where",
            "UINT8",
        ),
        (torch.argmax, ints(1, 300, 2, dtype=torch.int16), CPU, "ArgMax", "INT32"),
        (torch.relu, ints(1, 200, dtype=torch.uint8), "onnx", "Relu", "INT16"),
    ],
)
def test_an_op_runs_in_the_narrowest_dtype_that_holds_it(function, x, target, op, dtype):
    program = check_export(function, x, target=target)
    assert next(n for n in program.model.graph if n.op_type == op).inputs[-1].dtype.name == dtype
    assert set(casts(program)) == {"target"}


def test_nothing_is_added_for_ops_that_run():
    # onnxruntime has no kernel for Mish or HardSwish in float16, but runs them all the same.
    assert casts(check_export(lambda x: F.mish(F.hardswish(x @ x)), randn(4, 4))) == []
    assert casts(check_export(lambda x: x @ x + 1, randn(4, 4, dtype=BF16), target="onnx")) == []


def test_an_exact_rewrite_where_no_dtype_is_wide_enough():
    assert op_types(check_export(torch.relu, ints(-1, 2**60 + 1))) == ["Constant", "Max"]


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (torch.sigmoid, torch.float32),
        (torch.sigmoid, torch.bfloat16),
        (lambda x: x.sigmoid().log(), torch.float32),
        (F.silu, torch.float64),
        (lambda x: F.glu(torch.cat([x, x])), torch.float64),
    ],
)
def test_a_sigmoid_keeps_its_tail(function, dtype):
    x = torch.tensor([-torch.inf, -1e3, -80, -42, -16, -8, 0, 3, torch.inf, torch.nan], dtype=dtype)
    (got,) = tdp.export(Function(function), (x,), target="onnxruntime-cpu")(x)
    torch.testing.assert_close(
        got, function(x), rtol=4 * torch.finfo(dtype).eps, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_gate_inside_a_model_keeps_its_sigmoid(dtype):
    model = nn.Sequential(nn.SiLU(), nn.Linear(8, 2)).to(dtype).eval()
    assert "Sigmoid" in op_types(check_export(model, randn(8, dtype=dtype)))


def test_a_gate_that_is_returned_keeps_its_tail():
    x = torch.tensor([-42.0, -16, -6.5, 3])
    (got,) = tdp.export(Function(F.silu), (x,), target="onnxruntime-cpu")(x)
    torch.testing.assert_close(got, F.silu(x), rtol=1e-6, atol=0)


def test_circular_padding_of_an_empty_batch():
    shapes = (({2: torch.export.Dim.DYNAMIC},),)
    pad = Function(lambda x: F.pad(x, (0, 1), "circular"))
    program = check_export(pad, randn(0, 3, 3), dynamic_shapes=shapes)
    assert program(randn(0, 3, 5))[0].shape == (0, 3, 6)


def test_without_an_exact_way_the_error_names_the_opt_in():
    model = nn.Sequential(Function(torch.neg), nn.Conv2d(3, 4, 3).double()).eval()
    args = (randn(1, 3, 5, 5, dtype=torch.float64),)
    with pytest.raises(
        tdp.DtypeError, match=r"conv2d.*module '1' at .*Conv in float64.*allow_narrowing=True"
    ):
        tdp.export(model, args, target=CPU)
    (narrowed,) = tdp.export(model, args, target=tdp.Target(CPU, allow_narrowing=True))(*args)
    assert narrowed.dtype == torch.float64
    assert_same(narrowed.float(), model(*args).float())


def test_neighbours_share_a_region_and_weights_keep_their_dtype():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 1)).to(BF16)
    program = check_export(model, randn(2, 3, 5, 5, dtype=BF16))
    weights = {
        name: value.dtype.name
        for name, value in program.model.graph.initializers.items()
        if name[0] in "03"
    }
    assert list(weights.values()) == ["BFLOAT16"] * 4
    assert len(casts(program)) == len(weights) + 2


def test_a_region_keeps_the_roundings_that_change_the_answer():
    def function(x, y):
        return (
            (x * y).floor(),
            x * y == (x * y).float().bfloat16(),
            (x * y).float(),
            (x.float() * 1.01).bfloat16() * 1,
        )

    args = randn(500, dtype=BF16, scale=9), randn(500, dtype=BF16, scale=9)
    for got, want in zip(check_export(function, *args)(*args), function(*args), strict=True):
        assert torch.equal(got, want)


def test_widened_integers_wrap_after_each_op():
    target = tdp.Target(CPU, unsupported_dtypes=[torch.int8, torch.int16])
    program = check_export(
        lambda n: torch.maximum(n * n, n + n), ints(100, -90, 7, dtype=torch.int8), target=target
    )
    assert operand_dtypes(program, "Mul") == {"INT32"}


def test_a_custom_target():
    target = tdp.Target(op_dtypes={"Tanh": [torch.float32]})
    program = check_export(lambda x: x.tanh() + x, randn(3), target=target)
    assert (operand_dtypes(program, "Tanh"), operand_dtypes(program, "Add")) == (
        {"FLOAT"},
        {"FLOAT16"},
    )


def test_subgraphs_are_legalized():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.cos() * x, lambda x: x.sin(), (x,))

    check_export(function, randn(3, dtype=BF16).abs())


def test_a_newer_opset_is_mentioned_once(caplog):
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Conv1d(1, 1, 1)).to(BF16).eval()
    args = (randn(1, 1, 4, dtype=BF16),)
    with caplog.at_level(logging.INFO, "torch_dtype_passes"):
        tdp.export(model, args)
        assert casts(tdp.export(model, args, opset_version=22)) == []
    (message,) = [r.getMessage() for r in caplog.records if r.name.startswith("torch_dtype_passes")]
    assert "Conv" in message
    assert "opset_version=22" in message


def test_legalize_returns_a_new_program_and_is_idempotent():
    model, args = nn.Linear(3, 3).to(BF16).eval(), (randn(2, 3, dtype=BF16),)
    stock = torch.onnx.export(model, args, verbose=False)
    before = stock.model_proto.SerializeToString()
    legal = tdp.legalize(stock, CPU)
    assert stock.model_proto.SerializeToString() == before
    assert_right(legal, model(*args), args)
    assert op_types(tdp.legalize(legal, CPU)) == op_types(legal)


@pytest.mark.parametrize("opset", [17, 18, 21, 25])
def test_reasons_survive_conversion_saving_and_loading(opset, tmp_path):
    model = Function(lambda x, n: ((x + n) / 1e5).float())
    tdp.export(model, (randn(3), ints(1, 2, 3)), tmp_path / "m.onnx", opset_version=opset)
    nodes = [node for node in onnx.load(tmp_path / "m.onnx").graph.node if node.op_type == "Cast"]
    reasons = [{p.key: p.value for p in node.metadata_props}[KEY] for node in nodes]
    assert reasons == ["promotion", "safety", "safety", "model"]


def test_clean_up():
    def function(x, y):
        return x.float().half().sin(), x.float() + x.float().cos(), y.half().float()

    assert casts(check_export(function, randn(3), torch.randn(3))) == ["model"] * 3


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: tdp.Target("coreml"), ValueError),
        (lambda: tdp.Target(op_dtypes={"conv": [BF16]}), ValueError),
        (lambda: tdp.Target(unsupported_dtypes=["bfloat16"]), TypeError),
        (lambda: tdp.export(Function(torch.neg), (randn(1),), target=3), TypeError),
        (lambda: tdp.legalize(Function(torch.neg)), TypeError),
    ],
)
def test_bad_arguments(make, error):
    with pytest.raises(error, match=r"(?i)target|ONNXProgram"):
        make()


def test_the_command_line_offers_every_target():
    assert tuple(_BACKENDS) == arguments.TARGETS


def test_no_target_reads_the_registry_which_crashes_without_cuda_libraries(monkeypatch):
    state = onnxruntime.capi.onnxruntime_pybind11_state
    monkeypatch.setattr(state, "get_all_opkernel_def", pytest.fail)
    model, args = Function(torch.cos), (randn(3, dtype=BF16),)
    for target in _BACKENDS:
        assert tdp.verify(model, tdp.export(model, args, target=target), args).ok


def test_a_runtime_too_old_for_the_opset(monkeypatch):
    model, args = Function(torch.neg), (randn(1),)
    monkeypatch.setattr(backend, "has_opset", lambda opset: opset <= 21)
    complaint = r"onnxruntime \S+ cannot load opset 23.*opset_version=21"
    with pytest.raises(tdp.DtypeError, match=complaint):
        tdp.export(model, args, target=CPU, opset_version=23)
    with pytest.raises(tdp.DtypeError, match=complaint):
        tdp.verify(model, tdp.export(model, args, opset_version=23), args)


@pytest.mark.parametrize("target", ["onnx", "onnxruntime-cuda", "tensorrt"])
def test_a_workaround_for_the_cpu_reaches_no_other_target(target):
    args = (ints(2**40, 1),)
    assert "Div" in op_types(check_export(torch.sum, *args))
    assert op_types(tdp.export(Function(torch.sum), args, target=target)) == ["ReduceSum"]


def test_without_onnxruntime_only_what_needs_it_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert casts(tdp.export(Function(torch.cos), (randn(1, dtype=BF16),))) == ["target"] * 2
    for target in ("onnxruntime-cuda", "tensorrt"):
        assert "Neg" in op_types(tdp.export(Function(torch.neg), (randn(1),), target=target))
    with pytest.raises(ImportError, match=r"\[cpu\] extra"):
        tdp.export(Function(torch.neg), (randn(1),), target=CPU)
