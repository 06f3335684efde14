"""`verify` reads the file that it was given, and pairs its outputs with the model's."""

import onnx
import pytest
import torch
from helpers import CPU
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.onnx.loading import as_model


def save_all_weights_outside(model, args, path):
    path.parent.mkdir(exist_ok=True)
    onnx.save(
        tdp.export(model, args).model_proto,
        path,
        save_as_external_data=True,
        location="model.data",
        size_threshold=0,
    )


@pytest.mark.parametrize("size", [4, 24, 64])
def test_a_file_is_judged_by_its_own_weights(size, tmp_path, monkeypatch):
    old, new = (nn.Linear(size, size).eval() for _ in range(2))
    args = (torch.randn(3, size),)
    save_all_weights_outside(old, args, tmp_path / "model.onnx")
    save_all_weights_outside(new, args, tmp_path / "new" / "model.onnx")
    monkeypatch.chdir(tmp_path)
    assert not tdp.verify(old, "new/model.onnx", args).ok
    (tmp_path / "model.data").unlink()
    assert tdp.verify(new, "new/model.onnx", args, target=CPU).ok


def test_external_constants_and_weights_of_branches(tmp_path, monkeypatch):
    text = """g (float[2] x, bool c) => (float[2] y) {
        k = Constant<value = float[2] {0, 0}>()
        y = If<
            then_branch = t () => (float[2] a) <float[2] w = {0, 0}> { s = Add(x, k) a = Mul(s, w) },
            else_branch = e () => (float[2] b) { b = Neg(x) }>(c) }"""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    constant, branch = (node.attribute[0] for node in proto.graph.node)
    constant.t.CopyFrom(onnx.numpy_helper.from_array(torch.tensor([1.0, 2.0]).numpy(), "k"))
    branch.g.initializer[0].CopyFrom(onnx.numpy_helper.from_array(torch.ones(2).numpy() * 3, "w"))
    path = tmp_path / "far" / "model.onnx"
    path.parent.mkdir()
    onnx.save(proto, path, save_as_external_data=True, size_threshold=0, convert_attribute=True)

    class Branching(nn.Module):
        def forward(self, x, c):
            return torch.where(c, (x + torch.tensor([1.0, 2.0])) * 3, -x)

    monkeypatch.chdir(tmp_path)
    opened = as_model("far/model.onnx", "verify")
    monkeypatch.chdir(tmp_path.parent)
    assert tdp.verify(Branching(), opened, (torch.randn(2), torch.tensor(True))).ok
