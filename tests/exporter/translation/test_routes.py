"""`export` without the retrace gives the graph that it gives with it."""

import logging

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_right, copies, exported, first_axis_dynamic, randn
from torch import nn

import torch_dtype_passes as tdp
from benchmarks import models
from benchmarks.conformance import routes


def check_routes(program, *calls, **options):
    direct = routes.direct(program, **options)
    assert direct is not None, "It was retraced."
    assert routes.difference(direct, routes.retraced(program, **options), calls) is None
    return direct


@pytest.mark.parametrize(
    ("name", "mode", "dynamic"),
    [
        ("tiny-llama", "fp16", True),
        ("tiny-llama", "autocast-bf16", False),
        ("tiny-mamba", "fp16", False),
        ("tiny-convnext", "bf16", False),
    ],
)
def test_a_model(name, mode, dynamic):
    model, args, options = models.build(name, mode, dynamic, layers=1)
    others = [tuple(x[:1, :5] for x in args)] * dynamic
    check_routes(torch.export.export(model, args, **options), args, *others)


def read_before_and_after(x):
    y = x.sin()
    before = y * 2
    y += x
    y.relu_()
    return before, y, y.cos()


def after_a_dropout_that_is_off(x):
    y = x.sin()
    same = F.dropout(y, training=False)
    y.neg_()
    return same


def in_another_dtype(x):
    y = x.sin()
    y *= x.float() / 3
    return y


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(
            nn.Conv1d(2, 2, 1),
            nn.BatchNorm1d(2),
            nn.ReLU(True),
            nn.Dropout(),
            nn.Flatten(),
            nn.Tanh(),
        ).half(),
        read_before_and_after,
        after_a_dropout_that_is_off,
        in_another_dtype,
        lambda x: (
            x.mT.reshape(-1).to(torch.float32),
            x.half(),
            x.detach(),
            x.diff() * torch.tensor(2),
        ),
    ],
)
def test_simple_writes_and_composite_ops(model):
    x = randn(3, 2, 4)
    program = exported(model, x)
    assert_right(check_routes(program, (x,)), program.module()(x), (x,), plain=False)


def through_a_view(x):
    y = x.sin()
    row = y[0]
    y.relu_()
    return row


def after_an_op_that_may_return_its_operand(x):
    y = x.sin()
    same = y.reshape_as(x)
    y.neg_()
    return same


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (through_a_view, "has a view"),
        (after_an_op_that_may_return_its_operand, "has a view"),
        (lambda x: x.relu_() + 1, "writes to an input"),
        (lambda x: x[x > 0], "depends on data"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "subgraph"),
        (lambda x: x.as_strided((2,), (2,)), "layout"),
    ],
)
def test_what_cannot_be_proven_is_retraced_and_the_log_says_why(function, reason, caplog):
    args = (randn(3, 4),)
    with caplog.at_level(logging.DEBUG, "torch_dtype_passes"):
        program = tdp.export(exported(function, *copies(args)))
    assert reason in caplog.text
    want = function(*(written := copies(args)))
    assert_right(program, (want, written) if "input" in reason else want, args, plain=False)


@pytest.mark.filterwarnings("ignore:Exporting a model in training mode")
def test_a_write_that_the_schema_does_not_show():
    assert routes.direct(torch.export.export(nn.BatchNorm1d(4), (torch.randn(3, 4),))) is None


def test_an_output_keeps_the_name_that_the_retrace_gives_it():
    args = (randn(3, 4),)
    program = exported(lambda x: x.flatten() + 1, *args, dynamic_shapes=first_axis_dynamic(args))
    assert routes.direct(program) is None
    check_routes(program, args, (randn(5, 4),), output_names=["y"])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.abs().multinomial(2),
        lambda x: (x.topk(2).indices, x.max(0).indices, *x.split(1)[::-1]),
    ],
)
def test_unused_results_count_in_an_output_name(function):
    check_routes(exported(function, randn(3, 4)))


def test_a_copy_is_not_taken_for_its_operand():
    check_routes(exported(lambda x: x.to(x.dtype, copy=True), randn(3, 4)))


def test_a_write_that_a_trace_knows_by_another_name():
    program = exported(lambda x: x.sin().true_divide_(3), torch.randn(3))
    assert tdp.export(program).model.graph.outputs[0].name == "div"
