"""`legalize` on graphs that come without a PyTorch program."""

import json

import onnx
import onnx_ir as ir
import pytest
import torch
from helpers import CPU, Function, assert_right, casts, ints, op_types, randn
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes import cli
from torch_dtype_passes.onnx.files import weights

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def saved(tmp_path):
    """A stock export that onnxruntime cannot load, with its weights beside it."""
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2)).bfloat16().eval()
    args = (randn(2, 64, dtype=torch.bfloat16),)
    torch.onnx.export(model, args, tmp_path / "in.onnx", external_data=True, verbose=False)
    return tmp_path / "in.onnx", model(*args), args


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command line in this process, and returns its exit code, stdout and stderr."""
    monkeypatch.setattr(cli, "_silence_torch", lambda: None)  # It would outlast the test.

    def run(*words):
        capsys.readouterr()
        return cli.main([*map(str, words)]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("given_as", [str, lambda path: path, onnx.load, ir.load])
def test_a_path_a_proto_and_a_model(saved, given_as):
    path, want, args = saved
    assert_right(tdp.legalize(given_as(path), CPU), want, args)


def test_the_given_model_stays_as_it_was(saved):
    model = ir.load(saved[0])
    before = ir.to_proto(model)
    assert "target" in casts(tdp.legalize(model, CPU))
    assert ir.to_proto(model) == before


@pytest.mark.parametrize("opset", [11, 17, 20])
def test_a_graph_of_the_torchscript_exporter(tmp_path, opset):
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.ReLU(), Function(lambda x: x.mean(-1))).eval()
    model, args = model.half(), (randn(1, 2, 9),)
    torch.onnx.export(model, args, tmp_path / "m.onnx", dynamo=False, opset_version=opset)
    assert_right(tdp.legalize(tmp_path / "m.onnx", CPU), model(*args), args)
    for_cuda = tdp.legalize(tmp_path / "m.onnx", "onnxruntime-cuda")
    assert op_types(for_cuda)[-3:] == ["Cast", "ReduceMean", "Cast"]


def test_weights_too_large_for_memory_stay_in_their_file(saved, monkeypatch, tmp_path):
    path, want, args = saved
    monkeypatch.setattr(weights, "LARGEST_IN_MEMORY", 0)
    program = tdp.legalize(path, CPU)
    assert weights.external_tensors(program.model)
    (tmp_path / "elsewhere").mkdir()
    program.save(tmp_path / "elsewhere/out.onnx", external_data=True)
    assert_right(tdp.legalize(onnx.load(tmp_path / "elsewhere/out.onnx"), CPU), want, args)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("y = Add(a, b)", "invalid"),
        ("y = Add(b, missing)", "invalid"),
        ("y = Relu(b, b)", "invalid"),
        ("y = Frobnicate(b)", "no such op"),
    ],
)
def test_an_invalid_graph(body, complaint):
    header = '<ir_version: 10, opset_import: ["": 20]> g (float16[3] a, float[3] b) => (float[3] y)'
    with pytest.raises(tdp.DtypeError, match=complaint) as caught:
        tdp.legalize(onnx.parser.parse_model(f"{header} {{ {body} }}"), CPU)
    assert "\n" not in str(caught.value)


def test_the_command(saved, command):
    path, want, args = saved
    out = path.with_name("out.onnx")
    code, text, _ = command("legalize", path, "-o", out, "--target", CPU, "--json")
    assert (code, list(json.loads(text)["by_reason"])) == (0, ["target"])
    path.with_name("in.onnx.data").unlink()
    assert_right(torch.onnx.ONNXProgram(ir.from_proto(onnx.load(out)), None), want, args)


@pytest.mark.parametrize(
    ("damaged", "output", "message"),
    [
        ("in.onnx", "out.onnx", "truncated"),
        ("in.onnx.data", "out.onnx", "in.onnx.data, which is missing or truncated"),
        (None, "in.onnx", "overwrite"),
        (None, "in.onnx.data", "overwrite"),
    ],
)
def test_bad_files_get_one_line(saved, command, damaged, output, message):
    path = saved[0]
    if damaged:
        path.with_name(damaged).write_bytes(path.with_name(damaged).read_bytes()[:500])
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    code, text, error = command("legalize", path, "-o", path.with_name(output))
    assert (code, text, len(error.splitlines())) == (2, "", 1)
    assert message in error
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_explain_fails_on_a_forbidden_reason(tmp_path, command):
    path = tmp_path / "m.onnx"
    tdp.export(Function(torch.add), (randn(2), ints(1, 2)), path)
    assert command("explain", path, "--fail-on", "opmath")[0] == 0
    code, _, error = command("explain", path, "--fail-on", "opmath", "--fail-on", "promotion")
    assert (code, error) == (1, "torch-dtype-passes: forbidden casts: 1 promotion\n")
