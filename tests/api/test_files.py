"""What an export leaves on disk."""

import io
import os
import runpy
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor

import onnx
import onnxruntime
import pytest
import torch
from helpers import Function, assert_same
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes import cli
from torch_dtype_passes.origin import source_line

MODEL, X = nn.Linear(32, 32).eval(), torch.ones(1, 32)


def assert_runs(model):
    (result,) = onnxruntime.InferenceSession(model).run(None, {"input": X.numpy()})
    assert_same(torch.from_numpy(result), MODEL(X))


@pytest.mark.parametrize("exists", [True, False])
def test_a_symlink_is_written_through_and_loads(tmp_path, exists):
    link, real = tmp_path / "latest.onnx", tmp_path / "store" / "v2.onnx"
    real.parent.mkdir()
    link.symlink_to(real)
    if exists:
        real.write_text("old")
    tdp.export(MODEL, (X,), link)
    assert link.is_symlink()
    assert_runs(link)
    assert_runs(onnx.load(link).SerializeToString())


def test_an_overwritten_file_keeps_its_mode_and_is_a_new_file(tmp_path):
    files = path, _ = tmp_path / "m.onnx", tmp_path / "m.onnx.data"
    for file in files:
        file.write_text("old")
        file.chmod(0o640)
    os.link(path, tmp_path / "other.onnx")
    tdp.export(MODEL, (X,), path)
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o640, 0o640]
    assert_runs(path)
    assert (tmp_path / "other.onnx").read_text() == "old"


@pytest.mark.parametrize("is_descriptor", [True, False])
def test_an_open_file_is_written(is_descriptor):
    with tempfile.NamedTemporaryFile() as file:
        tdp.export(MODEL, (X,), f"/dev/fd/{file.fileno()}" if is_descriptor else file)
        file.seek(0)
        assert_runs(file.read())


def test_a_pipe_gets_the_whole_model(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        tdp.export(MODEL, (X,), pipe)
        assert_runs(received.result())
        received = pool.submit(pipe.read_text)
        page = tdp.explain(tdp.export(MODEL, (X,))).to_html(pipe)
        assert received.result() == page
    assert [file.is_fifo() for file in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize("export_params", [True, False])
@pytest.mark.parametrize("as_inputs", [True, False])
def test_a_stream_gets_what_a_file_gets(tmp_path, export_params, as_inputs):
    options = {"export_params": export_params, "keep_initializers_as_inputs": as_inputs}
    program = tdp.export(MODEL, (X,), stream := io.BytesIO(), **options)
    graph = onnx.load_from_string(stream.getvalue()).graph
    assert (len(graph.initializer), len(graph.input)) == (2 * export_params, 1 + 2 * as_inputs)
    program.save(
        tmp_path / "m.onnx",
        include_initializers=export_params,
        keep_initializers_as_inputs=as_inputs,
    )
    assert onnx.load(tmp_path / "m.onnx").graph == graph
    assert_same(program(X), MODEL(X))


def test_a_verification_that_cannot_run_does_not_cost_the_file(tmp_path, monkeypatch, caplog):
    def fail(*_, **__):
        assert_runs(tmp_path / "m.onnx")
        raise ImportError("no runtime")

    monkeypatch.setattr("torch_dtype_passes.api.diagnostics.verify", fail)
    tdp.export(MODEL, (X,), tmp_path / "m.onnx", verify=True)
    assert "could not be verified: no runtime" in caplog.text


def test_a_failed_capture_is_reported(tmp_path):
    with pytest.raises(torch.onnx.OnnxExporterError):
        tdp.export(Function(lambda x: x.missing), (X,), report=True, artifacts_dir=tmp_path)
    (report,) = tmp_path.glob("*.md")
    assert "missing" in report.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "command",
    [
        "explain m.onnx --html m.onnx.data",
        "explain m.onnx --html link",
        "verify m.pt2 m.onnx --html m.onnx.data",
        "export m.pt2 -o m.onnx --external-data --html m.onnx.data",
    ],
)
def test_a_report_cannot_overwrite_the_weights(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "_silence_torch", lambda: None)
    torch.export.save(tdp.export(MODEL, (X,), "m.onnx").exported_program, "m.pt2")
    os.symlink("m.onnx.data", "link")
    assert cli.main(command.split()) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert_runs("m.onnx")


@pytest.mark.parametrize("bug", [KeyError, ValueError, TypeError, RuntimeError])
def test_the_command_line_owns_its_bugs(tmp_path, monkeypatch, capsys, bug):
    def fail(_):
        raise bug("oops")

    tdp.export(MODEL, (X,), tmp_path / "m.onnx")
    monkeypatch.setattr(cli, "_silence_torch", lambda: None)
    monkeypatch.setattr("torch_dtype_passes.cli.commands.explain", fail)
    assert cli.main(["explain", str(tmp_path / "m.onnx")]) == 3
    assert "bug in the library" in capsys.readouterr().err


def test_a_project_in_a_folder_named_torch_keeps_its_source_lines(tmp_path):
    (path := tmp_path / "torch" / "nn" / "net.py").parent.mkdir(parents=True)
    path.write_text("""
import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x)
""")
    model = runpy.run_path(str(path))["Net"](32, 32).half().eval()
    casts = tdp.explain(tdp.export(model, (X.half(),), opmath=True))
    assert {cast.source for cast in casts} == {f"{path}:5: return super().forward(x)"}


def test_the_torch_of_another_machine_is_recognized():
    trace = (
        'File "m.py", line 1, in f\n  a\nFile "C:\\site-packages\\torch\\nn.py", line 2, in f\n  b'
    )
    assert source_line(trace) == "m.py:1: a"
