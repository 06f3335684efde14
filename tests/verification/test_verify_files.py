"""`verify` reads the file that it was given, and pairs its outputs with the model's."""

import collections

import onnx
import pytest
import torch
from helpers import CPU, Function, first_axis_dynamic, parse_graph
from torch import nn
from torch.utils import _pytree as pytree

import torch_dtype_passes as tdp
from torch_dtype_passes.onnx.files.load import as_model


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
            then_branch = t () => (float[2] a) <float[2] w = {0, 0}> {
                s = Add(x, k) a = Mul(s, w) },
            else_branch = e () => (float[2] b) { b = Neg(x) }>(c) }"""
    proto = parse_graph(text)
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


@pytest.mark.parametrize(
    ("function", "left_out"),
    [
        (lambda x: (x.shape[0], 3, x * 2), ("output 1",)),
        (lambda x: (3, x * 2, None, x.shape[0] + 1, 0.5), ("output 0", "output 4")),
        (lambda x: {"rows": x.shape[0], "columns": x.shape[1], "y": -x}, ("columns",)),
    ],
)
def test_sizes_and_constants_among_the_outputs(function, left_out):
    model, samples = Function(function), [(torch.randn(n, 2),) for n in (4, 3, 2)]
    program = tdp.export(model, samples[0], dynamic_shapes=first_axis_dynamic(samples[0]))
    for source in (model, program.exported_program):
        verdict = tdp.verify(source, program.model_proto, samples=samples)
        assert (verdict.ok, verdict.left_out) == (True, left_out)


def test_a_wrong_size_among_the_outputs_fails():
    args = (torch.randn(4, 2),)
    wrong = Function(lambda x: (x.shape[0] + 1, 3, x * 2))
    program = tdp.export(wrong, args, dynamic_shapes=first_axis_dynamic(args))
    assert not tdp.verify(Function(lambda x: (x.shape[0], 3, x * 2)), program, args).ok


Pair = collections.namedtuple("Pair", "pooled hidden")
KEEPS_HIDDEN = "g (float[4] x) => (float[4] hidden) { hidden = Tanh(x) }"


@pytest.mark.parametrize(
    ("function", "left_out"),
    [
        (lambda x: {"hidden": x.tanh(), "pooled": x.sin()}, "pooled"),
        (lambda x: Pair(x.sin(), x.tanh()), "pooled"),
        (lambda x: {"extra": [x.sin()], "encoder": {"hidden": x.tanh()}}, "extra.0"),
    ],
)
def test_a_file_that_keeps_some_of_the_named_outputs(function, left_out):
    verdict = tdp.verify(Function(function), parse_graph(KEEPS_HIDDEN), (torch.randn(4),))
    assert (verdict.ok, verdict.left_out) == (True, (left_out,))
    assert f"not judged: {left_out}." in str(verdict)


def test_a_named_output_is_held_to_the_models_output_of_that_name():
    model = Function(lambda x: {"pooled": x.tanh(), "hidden": x.sin()})
    assert not tdp.verify(model, parse_graph(KEEPS_HIDDEN), (torch.randn(4),)).ok


def test_named_outputs_in_another_order():
    graph = parse_graph("g (float[4] x) => (float[4] b, float[4] a) { a = Tanh(x) b = Sin(x) }")
    assert tdp.verify(Function(lambda x: {"a": x.tanh(), "b": x.sin()}), graph, torch.randn(4)).ok


def test_an_exporters_own_name_is_not_taken_for_a_key():
    model, x = Function(lambda x: {"mean": x.tanh(), "spread": x.abs().mean()}), torch.randn(4)
    program = tdp.export(model, (x,))
    assert [value.name for value in program.model.graph.outputs] == ["tanh", "mean"]
    assert tdp.verify(model, program, x).ok


def test_outputs_without_names_cannot_be_left_out():
    model = Function(lambda x: (x.tanh(), x.sin()))
    with pytest.raises(ValueError, match=r"2 tensors .* graph 1 \['hidden'\].* return a dict"):
        tdp.verify(model, parse_graph(KEEPS_HIDDEN), (torch.randn(4),))


class Box:
    def __init__(self, *parts):
        self.parts = parts


pytree.register_pytree_node(Box, lambda box: (box.parts, None), lambda parts, _: Box(*parts))


def test_a_result_whose_class_has_no_keys():
    model, x = Function(lambda x: Box(x.tanh(), x.sin())), torch.randn(4)
    assert tdp.verify(model, tdp.export(model, (x,)), x).ok
