import dataclasses
import json

import pytest
import torch
from helpers import DYNAMIC, Function, ints, randn
from torch import nn

import torch_dtype_passes as tdp

HOSTILE = "<script>[bold red]\x1b[2J"


class Scale(nn.Module):
    def forward(self, x, n):
        return (x + n) / 1e5


class Model(nn.Module):
    def __init__(self, name="scale"):
        super().__init__()
        self.add_module(name, Scale())
        self.eval()

    def forward(self, x, n):
        return next(self.children())(x, n).float()


ARGS = (randn(4, 3), ints(1, 2, 3))


@pytest.mark.parametrize("form", ["fx", "onnx", "file"])
def test_each_cast_is_described(form, tmp_path):
    exported = torch.export.export(Model(), ARGS, dynamic_shapes=({0: DYNAMIC}, None))
    path = tmp_path / "model.onnx"
    program = tdp.promote_types(exported) if form == "fx" else tdp.export(exported, f=path)
    report = tdp.explain(path if form == "file" else program)
    assert [(c.reason, c.from_dtype, c.to_dtype, c.module, c.bytes) for c in report] == [
        ("promotion", "int64", "float16", "scale", 30),
        ("safety", "float16", "float32", "scale", 72),
        ("safety", "float32", "float16", "scale", 72),
        ("model", "float16", "float32", "", 72),
    ]
    assert [cast.op for cast in report][:3] == [
        "aten.add.Tensor",
        "aten.div.Tensor",
        "aten.div.Tensor",
    ]
    assert report.casts[0].source.startswith(__file__)
    assert report.casts[0].source.endswith("return (x + n) / 1e5")
    data = json.loads(report.to_json())
    assert (data["by_reason"]["safety"], data["by_module"], data["bytes"]) == (
        2,
        {"scale": 3, "": 1},
        246,
    )
    assert str(report).startswith("4 casts, moving 246 bytes (2 safety")


def test_a_stock_file_has_unlabelled_casts(tmp_path):
    program = torch.onnx.export(
        Function(lambda x: x.float() + (x > 1)), ARGS[:1], tmp_path / "m.onnx", verbose=False
    )
    assert set(tdp.explain(tmp_path / "m.onnx").by_reason) == {"unlabelled"}
    assert {"model", "promotion"} <= set(tdp.explain(program).by_reason)


def test_users_text_stays_text():
    report = tdp.explain(tdp.export(Model(), ARGS))
    cast = dataclasses.replace(report.casts[0], module=HOSTILE, source=HOSTILE)
    report = type(report)((cast,), {HOSTILE: [HOSTILE]})
    assert "<script>[bold red]\\x1b[2J" in str(report)
    assert "\x1b" not in str(report)
    assert "<script>" not in report.to_html() + report._repr_html_()
    assert json.loads(report.to_json())["casts"][0]["module"] == HOSTILE


def test_a_module_is_refused():
    with pytest.raises(TypeError, match="ONNXProgram"):
        tdp.explain(Model())
