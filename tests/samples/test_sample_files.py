"""Samples as people save them."""

import json
import os

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from helpers import Function, normal, parse_graph, shell

import torch_dtype_passes as tdp

X = normal(4, 8)


@pytest.fixture(autouse=True)
def _model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse_graph("g (float[N,8] x) => (float[N,8] y) { y = MatMul(x, w) }", w=normal(8, 8))
    onnx.save(model, "m.onnx")
    np.savez("s.npz", x=X)


def lower(*paths):
    return shell("lower", "m.onnx", "-o", "h.onnx", "--summary", "--samples", *paths)


def write_test_data(path):
    path.mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(X, "x"), path / "input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(X, "y"), path / "output_0.pb")


def write_folder(path):
    path.mkdir()
    np.save(path / "first.npy", X)
    for other in ("notes.txt", "._first.npy"):
        (path / other).write_text("no sample")


WRITERS = {
    "x.npy": lambda path: np.save(path, X),
    "named.pt": lambda path: torch.save({"x": torch.tensor(X)}, path),
    "tuple.PT": lambda path: torch.save((torch.tensor(X),), path),
    "one.pth": lambda path: torch.save(torch.tensor(X, requires_grad=True), path),
    "x.safetensors": lambda path: safetensors.numpy.save_file({"x": X}, path),
    "x.json": lambda path: path.write_text(json.dumps({"x": X.tolist()}), encoding="utf-8-sig"),
    "rows.json": lambda path: path.write_text(json.dumps(X.tolist())),
    "test_data_set_0": write_test_data,
    "folder": write_folder,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_reads_like_npz(name, tmp_path):
    WRITERS[name](tmp_path / name)
    result = lower(name)
    assert result.returncode == 0 and result.stdout == lower("s.npz").stdout


def test_paths_in_python_and_for_a_program(tmp_path):
    write_folder(tmp_path / "folder")
    assert tdp.verify("m.onnx", "m.onnx", samples=["folder", "s.npz"]).samples == 2
    torch.export.save(
        program := torch.export.export(Function(torch.tanh), (torch.tensor(X),)), "m.pt2"
    )
    tdp.export(program, f="t.onnx")
    assert shell("verify", "m.pt2", "t.onnx", "--samples", "folder").returncode == 0


def test_arrays_that_the_model_does_not_take_are_named():
    np.savez("more.npz", x=X, labels=np.arange(4))
    with pytest.warns(UserWarning, match=r"does not take \['labels'\]"):
        assert lower("more.npz").returncode == 0


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("stack.npy", lambda path: np.save(path, np.stack([X] * 3)), "If it stacks 3 samples"),
        ("code.pt", lambda path: torch.save(RunsCode(), path), "no other objects"),
        ("ragged.json", lambda path: path.write_text('{"x": [[1], [1, 2]]}'), "different lengths"),
        ("comma.json", lambda path: path.write_text('{"x": [1,]}'), "line 1 column"),
        ("x.csv", lambda path: path.write_text("1,2"), "ends in .npz"),
        ("empty", lambda path: path.mkdir(), "holds no samples"),
    ],
)
def test_a_bad_sample_is_explained(name, write, message, tmp_path):
    write(tmp_path / name)
    result = lower(name)
    assert result.returncode == 2 and message in result.stderr and not os.path.exists("ran")
