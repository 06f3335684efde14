import inspect
import io

import onnx
import pytest
import torch
from helpers import (
    CPU,
    Function,
    assert_right,
    assert_same,
    check_export,
    exported,
    ints,
    op_types,
    randn,
)
from onnxscript import opset18
from torch import nn

import torch_dtype_passes as tdp


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32).half()
        self.eval()

    def forward(self, x, *, counts):
        return self.linear(x) * counts


X, COUNTS = randn(2, 32), torch.ones(32, dtype=torch.int64)


def test_it_takes_every_argument_of_the_stock_exporter():
    stock = inspect.signature(torch.onnx.export).parameters
    defaults = {name: p.default for name, p in stock.items() if p.kind == p.KEYWORD_ONLY}
    assert isinstance(tdp.export(Function(torch.neg), X, **defaults), torch.onnx.ONNXProgram)


def test_names_shapes_and_files(tmp_path):
    model, path = Scaled(), tmp_path / "модель 1.onnx"
    shapes = {"x": {0: "batch"}, "counts": None}
    options = {
        "input_names": ["features", "linear"],
        "output_names": ["y"],
        "dynamic_shapes": shapes,
    }
    program = tdp.export(model, (X,), path, kwargs={"counts": COUNTS}, **options)
    assert sorted(file.name for file in tmp_path.iterdir()) == [path.name, f"{path.name}.data"]
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert [value.name for value in (*graph.input, *graph.output)] == ["features", "linear", "y"]
    assert graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    larger = randn(5, 32)
    assert_same(program(larger, counts=COUNTS), model(larger, counts=COUNTS))


@pytest.mark.filterwarnings("ignore")
def test_legacy_shorthands():
    buffer = io.BytesIO()
    tdp.export(
        nn.Linear(32, 2).half().eval(), X, buffer, input_names=["x"], dynamic_axes={"x": {0: "n"}}
    )
    assert (
        onnx.load_from_string(buffer.getvalue())
        .graph.input[0]
        .type.tensor_type.shape.dim[0]
        .dim_param
        == "n"
    )
    assert len(tdp.export(Scaled(), (X, {"counts": COUNTS})).model.graph.inputs) == 2


@pytest.mark.filterwarnings("ignore")
def test_dynamic_axes_go_by_name():
    options = {"input_names": ["x", "counts"], "dynamic_axes": {"counts": [], "x": {0: "rows"}}}
    model = nn.Module()
    model.forward = lambda x, counts: x * counts
    graph = tdp.export(model.eval(), (X, COUNTS), **options).model.graph
    assert [str(value.shape) for value in graph.inputs] == ["[rows,32]", "[32]"]


def test_diagnostics(tmp_path, capsys):
    options = dict.fromkeys(
        ["verbose", "report", "profile", "verify", "dump_exported_program"], True
    )
    tdp.export(Function(torch.tanh), (X,), artifacts_dir=tmp_path / "out", **options)
    assert "Passed" in capsys.readouterr().out
    assert "cumulative" in next(tmp_path.glob("out/*.md")).read_text()
    assert_same(torch.export.load(next(tmp_path.glob("out/*.pt2"))).module()(X), X.tanh())


@pytest.mark.parametrize(
    ("function", "retraces"),
    [(lambda x: x.var(), 0), (lambda x: (y := x * 2, y[:1].add_(1))[0].var(), 1)],
)
def test_it_retraces_at_most_once(function, retraces, monkeypatch):
    calls = []
    original = torch.export.ExportedProgram.run_decompositions
    monkeypatch.setattr(
        torch.export.ExportedProgram,
        "run_decompositions",
        lambda *args: calls.append(1) or original(*args),
    )
    tdp.export(Function(function), (X,))
    assert len(calls) == retraces


@pytest.mark.parametrize("opset", [18, 19, 20, 21, 22, 23, 24, 25])
def test_each_opset(opset):
    def function(x, keep):
        heads = nn.functional.gelu(nn.functional.group_norm(x, 1), approximate="tanh")
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, x, attn_mask=keep)
        return (
            nn.functional.rms_norm(mixed + 3, (4,)),
            keep.any(0),
            x.isinf(),
            torch.ones_like(x).cos(),
        )

    keep = torch.ones(4, 4, dtype=torch.bool).tril()
    for dtype, target in ((torch.bfloat16, CPU), (torch.bfloat16, "onnx"), (torch.float16, CPU)):
        program = check_export(
            function, randn(1, 2, 4, 4, dtype=dtype), keep, opset_version=opset, target=target
        )
        assert program.model.opset_imports[""] == opset
        assert program.model.ir_version == {23: 11, 24: 12, 25: 13}.get(opset, 10)


@pytest.mark.parametrize("opset", [9, 17])
def test_an_opset_that_cannot_be_reached_is_a_warning(opset):
    with pytest.warns(UserWarning, match=f"converted to opset {opset}, and has opset 18") as caught:
        tdp.export(Function(lambda x: x.mean(1)), (X,), opset_version=opset)
    assert caught[-1].filename == __file__


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_batch_norm_is_folded_in_every_dtype(dtype):
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 3)
    model = nn.Sequential(*layers, nn.BatchNorm1d(3))
    model(torch.randn(8, 3, 3, 3) + 1)  # Gives the norms statistics.
    program = check_export(model.to(dtype), randn(2, 3, 3, 3, dtype=dtype), target="onnx")
    assert [op for op in op_types(program) if op != "Cast"] == ["Conv", "Reshape", "Gemm"]


def test_an_invalid_translation_is_refused_and_no_file_is_written(tmp_path):
    table = {torch.ops.aten.neg.default: lambda x: opset18.Transpose(x)}
    with pytest.raises(tdp.DtypeError, match=r"aten\.neg.*helpers\.py.*invalid.*differ"):
        tdp.export(Function(torch.neg), (X,), tmp_path / "m.onnx", custom_translation_table=table)
    assert not list(tmp_path.iterdir())


def test_unusual_outputs():
    def function(x, n):
        y = (x + n).sum()
        return y, None, 3, y, x, x.half(), n.float().long()

    args = (randn(2), ints(1, 2))
    check_export(function, *args)
    promoted = tdp.promote_types(exported(function, *args))
    assert_same(promoted.module()(*args), function(*args))
    assert tdp.verify(Function(function), tdp.export(promoted), args).ok


def test_tied_weights_are_stored_once():
    model = nn.Sequential(nn.Embedding(200, 64), nn.Linear(64, 200, bias=False)).half()
    model[1].weight = model[0].weight
    program = check_export(model, ints([1, 2]), opmath=True)
    assert [
        v.dtype.name for v in program.model.graph.initializers.values() if v.const_value.size > 1000
    ] == ["FLOAT16"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_training_mode_graph(dtype):
    model = nn.Sequential(
        nn.BatchNorm1d(3), nn.Dropout(0.0), nn.BatchNorm1d(3, track_running_stats=False)
    ).to(dtype)
    args = (randn(16, 3, dtype=dtype, scale=300) + 50,)
    with pytest.warns(UserWarning, match="training mode"):
        program = tdp.export(model, args, target=CPU)
    assert model[0].num_batches_tracked == 0
    assert_right(program, model(*args), args)


def test_after_a_failed_export_stock_behaves_as_before(tmp_path):
    def stock():
        return str(
            torch.onnx.export(Function(lambda x: x.abs() > 1), (X,), verbose=False).model.graph
        )

    def broken(x):
        raise KeyError("broken")

    before = stock()
    path = tmp_path / "model.onnx"
    path.write_text("precious")
    with pytest.raises(torch.onnx.OnnxExporterError):
        tdp.export(
            Function(torch.abs),
            (X,),
            path,
            custom_translation_table={torch.ops.aten.abs.default: broken},
        )
    with pytest.raises(torch.onnx.OnnxExporterError, match="broken"):
        tdp.export(Function(broken), (X,), path)
    assert stock() == before
    assert not torch.onnx.is_in_onnx_export()
    assert path.read_text() == "precious"


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_text("precious")
    with torch.device("meta"):
        program = exported(nn.Linear(32, 32), torch.ones(1, 32))
    with pytest.raises(Exception, match="meta"):
        tdp.export(program, f=path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tdp.export(torch.neg, (X,)), TypeError, "nn.Module"),
        (lambda: tdp.export(Scaled(), (X,), dynamo=False), ValueError, "dynamo"),
        (lambda: tdp.export(Scaled(), (X,), opset=20), TypeError, "opset"),
        (lambda: tdp.export(Scaled(), (X,), opset_version=99), ValueError, "opset_version"),
        (lambda: tdp.export(Scaled(), (X,), "no/such/folder.onnx"), FileNotFoundError, "folder"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
