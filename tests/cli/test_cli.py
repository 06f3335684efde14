import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from helpers import Overflowing, randn
from helpers import shell as run


def in_a_new_process(*arguments):
    command = [sys.executable, "-m", "torch_dtype_passes", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli") / "модели и 模型"
    folder.mkdir()
    torch.manual_seed(0)
    for name, dtype in (("half.pt2", torch.float16), ("float.pt2", torch.float32)):
        program = torch.export.export(Overflowing().to(dtype), (randn(2, 5, 8, dtype=dtype),))
        torch.export.save(program, folder / name)
    assert run("export", folder / "half.pt2", "-o", folder / "half.onnx").returncode == 0
    for name in ("half.pt2", "half.onnx"):
        (folder / f"cut-{name}").write_bytes((folder / name).read_bytes()[:700])
    np.savez(folder / "calm.npz", x=np.zeros((2, 5, 8), np.float16))
    np.savez(folder / "short.npz", np.zeros((2, 5), np.float16))
    np.savez(folder / "misnamed.npz", y=np.zeros((2, 5, 8), np.float16))
    return folder


def test_help_does_not_import_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "torch_dtype_passes", "export", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--opmath" in result.stdout
    assert not any(
        line.endswith("| torch") or line.endswith(" numpy") for line in result.stderr.splitlines()
    )


def test_finding_and_fixing_an_overflow(folder):
    failed = in_a_new_process(
        "verify",
        folder / "half.pt2",
        folder / "half.onnx",
        "--json",
        "--html",
        folder / "report.html",
    )
    assert failed.returncode == 1
    assert "true half rounding" in failed.stderr
    module = json.loads(failed.stdout)["first_divergence"]["module"]
    assert module in (folder / "report.html").read_text(encoding="utf-8")

    flags = [
        "--opmath-module",
        module,
        "--opset",
        "21",
        "--target",
        "onnxruntime-cpu",
        "--external-data",
    ]
    assert (
        "opmath" in run("export", folder / "half.pt2", "-o", folder / "fixed.onnx", *flags).stdout
    )
    assert onnx.load(folder / "fixed.onnx").opset_import[0].version == 21
    assert run("verify", folder / "half.pt2", folder / "fixed.onnx").returncode == 0
    assert module in run("explain", folder / "fixed.onnx").stdout


def test_inputs_from_a_file(folder):
    result = run(
        "verify",
        folder / "half.pt2",
        folder / "half.onnx",
        "--inputs",
        folder / "calm.npz",
        "--json",
    )
    assert json.loads(result.stdout)["layers"][0]["largest"] == 0


def test_lowering(folder):
    flags = ["--lower-precision", "float16", "--keep-module", "head", "--json", "--rescale"]
    flags += ["--lower-io-name", "x"]
    report = json.loads(
        run("export", folder / "float.pt2", "-o", folder / "low.onnx", *flags).stdout
    )
    assert {"blocks.loud", "head"} <= report["kept_float32"].keys()
    assert report["lowering"]["was_run"] and report["by_reason"]
    result = run("verify", folder / "float.pt2", folder / "low.onnx", "--target", "tensorrt")
    assert (result.returncode, "a float32 model" in result.stdout) == (0, True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explain missing.onnx", "No such file"),
        ("explain cut-half.onnx", "truncated"),
        ("explain calm.npz", "holds no program"),
        ("export cut-half.pt2 -o half.onnx", "truncated"),
        ("export half.pt2 -o half.pt2", "overwrite"),
        ("verify cut-half.pt2 half.onnx", "not a .pt2 file"),
        ("verify half.pt2 half.pt2", "not an ONNX model"),
        ("verify half.pt2 half.onnx --inputs short.npz", "do not fit"),
        ("verify half.pt2 half.onnx --inputs misnamed.npz", "inputs are ['x']"),
        ("verify half.pt2 half.onnx --inputs half.onnx", "no known kind of sample"),
    ],
)
def test_bad_input_gets_one_line_and_damages_nothing(folder, command, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    logs_a_traceback = command.startswith(("export cut", "explain calm.npz"))
    start = in_a_new_process if logs_a_traceback else run
    result = start(*(folder / word if "." in word else word for word in command.split()))
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
