"""The inputs of an exported graph are the model's, under the names that the user meant."""

import onnxruntime
import pytest
import torch
from helpers import CPU, Function, assert_right, exported
from torch import nn

import torch_dtype_passes as tdp


class Mix(nn.Module):
    def __init__(self):
        super().__init__()
        self.eval()

    def forward(self, a, b, c=0):
        return a.sum() - 2 * b.sum() + 4 * c


A, B, C = torch.ones(2), torch.ones(3) * 3, torch.tensor(5.0)


def run_by_name(program, **feeds):
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return session.run(None, {name: value.numpy() for name, value in feeds.items()})[0].item()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("args", "kwargs", "names", "feeds"),
    [
        ((), {"b": B, "a": A}, ["a", "b"], {"a": A, "b": B}),
        ((), {"b": B, "a": A}, ["x", "y"], {"x": B, "y": A}),
        ((), {"b": B, "a": A}, ["a"], {"a": A, "b": B}),
        ((A,), {"c": C, "b": B}, ["x", "b", "c"], {"x": A, "b": B, "c": C}),
    ],
)
def test_an_input_given_by_keyword_gets_its_own_name(args, kwargs, names, feeds):
    model = Mix()
    for source in (model, torch.export.export(model, args, kwargs)):
        program = tdp.export(source, args, kwargs=kwargs, input_names=names)
        assert run_by_name(program, **feeds) == model(*args, **kwargs)


@pytest.mark.parametrize("names", [["a", "b"], ["b", "a"]])
@pytest.mark.parametrize("option", ["dynamic_axes", "dynamic_shapes"])
def test_dynamic_axes_go_with_their_names(names, option):
    axes = {option: {"a": {0: "rows"}, "b": {0: "columns"}}}
    program = tdp.export(Mix(), kwargs={"b": B, "a": A}, input_names=names, **axes)
    assert run_by_name(program, a=B, b=A) == Mix()(B, A)
    shapes = {value.name: str(value.shape) for value in program.model.graph.inputs}
    assert shapes == {"a": "[rows]", "b": "[columns]"}


def test_names_that_swap_positional_arguments_get_a_warning():
    with pytest.warns(UserWarning, match=r"by position among \['a', 'b'\]"):
        program = tdp.export(Mix(), (A, B), input_names=["b", "a"])
    assert run_by_name(program, b=A, a=B) == Mix()(A, B)


def test_one_tensor_as_several_example_inputs():
    model, others = Function(lambda a, pair: a - 2 * pair[0] + pair[1]), torch.randn(3, 2)
    program = tdp.export(model, (A, [A, A]), target=CPU)
    assert_right(program, model(others[0], others[1:]), tuple(others))


@pytest.mark.parametrize("route", [tdp.export, tdp.promote_types])
def test_a_program_that_was_captured_with_one_tensor_twice_is_refused(route):
    with pytest.raises(tdp.DtypeError, match=r"\['args_0', 'args_1'\] were one tensor"):
        route(exported(torch.sub, A, A))


class Counter(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.register_buffer("steps", torch.zeros(1))
        self.register_buffer("scale", torch.ones(1))
        self.update = update

    def forward(self, x):
        self.update(self)
        return x.neg_() * self.steps * self.scale


@pytest.mark.parametrize(
    "update",
    [
        lambda model: model.steps.add_(1),
        lambda model: model.steps[:1].add_(1),
        lambda model: setattr(model, "steps", model.steps + 1),
    ],
)
def test_a_buffer_that_the_model_updates_is_named(update):
    model = nn.Sequential(Counter(update)).eval()
    program = tdp.export(model, (torch.ones(2),))
    assert [value.name for value in program.model.graph.outputs][1:] == [
        "input.next",
        "0.steps.next",
    ]
    assert model[0].steps.item() == 0
    assert program(torch.ones(2), model[0].steps + 4)[2].item() == 5


def test_a_buffer_that_is_only_read_is_no_input():
    program = tdp.export(Counter(lambda model: None).eval(), (torch.ones(2),))
    assert [value.name for value in program.model.graph.inputs] == ["x"]
