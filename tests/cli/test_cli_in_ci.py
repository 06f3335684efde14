"""The flags that a user's CI needs."""

import json
import subprocess
import sys

import onnx
import pytest
import torch
from helpers import shell
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.cli import main

OWN_CODE = """
import dataclasses, torch

@dataclasses.dataclass
class Scores:
    logits: torch.Tensor

torch.export.register_dataclass(Scores, serialized_type_name="own_code.Scores")

class Model(torch.nn.Linear):
    def forward(self, x):
        return Scores(super().forward(x))

def always_bad(got, want):
    return 1.0
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_code.py").write_text(OWN_CODE, encoding="utf-8")


def test_a_program_that_needs_an_import_says_which():
    save = """import own_code, torch
torch.export.save(torch.export.export(own_code.Model(4, 4), (torch.ones(2, 4),)), "m.pt2")"""
    subprocess.run([sys.executable, "-c", save], check=True)
    refused = shell("export", "m.pt2", "-o", "m.onnx")
    assert refused.returncode == 2 and "--import own_code" in refused.stderr
    flags = "--import", "own_code", "--output-names", "scores"
    assert shell("export", "m.pt2", "-o", "m.onnx", *flags).returncode == 0
    assert onnx.load("m.onnx").graph.output[0].name == "scores"


def largest_gap(got, want):
    return (got - want).abs().max()


def test_a_recorded_metric_is_named_and_another_can_be_given(tmp_path):
    model, x = nn.Linear(16, 1).eval(), torch.randn(8, 16)
    tdp.export(tdp.lower_precision(model, torch.float16, [x], 0.05, metric=largest_gap), f="m.onnx")
    torch.export.save(torch.export.export(model, (x,)), "m.pt2")
    assert "--metric MODULE:largest_gap" in shell("verify", "m.pt2", "m.onnx").stdout
    (tmp_path / "own_metric.py").write_text(
        OWN_CODE[OWN_CODE.index("def always") :], encoding="utf-8"
    )
    flags = "--tolerance", "0.5", "--summary", "--metric"
    failed = shell("verify", "m.pt2", "m.onnx", *flags, "own_metric:always_bad")
    summary = json.loads(failed.stdout)
    assert (failed.returncode, summary["ok"], summary["worst_output"]["name"]) == (
        1,
        False,
        "metric",
    )
    assert (
        "nothing"
        in json.loads(shell("verify", "m.pt2", "m.onnx", *flags, "own_metric:nothing").stdout)[
            "error"
        ]
    )


def test_bad_input_is_json_too(capsys):
    missing = shell("explain", "missing.onnx", "--json")
    assert missing.returncode == 2 and "missing.onnx" in json.loads(missing.stdout)["error"]
    with pytest.raises(SystemExit, match="2"):
        main(["lower", "m.onnx", "--json"])
    assert "--output" in json.loads(capsys.readouterr().out)["error"]
