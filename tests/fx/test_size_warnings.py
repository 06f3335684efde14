"""A graph that is right only at some of its dynamic sizes says so."""

import re
import warnings

import pytest
import torch
from helpers import Function, check_calls, exported, randn
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import torch_dtype_passes as tdp

X = randn(6, 2, dtype=torch.float32)
AUTO = (({0: Dim.AUTO},),)


def by_length(x):
    return x.sum(0) / len(x)


def branching(x):
    return x * 2 if x.shape[0] > 4 else x * 3


def by_parity(x):
    return x * 2 if x.shape[0] % 2 == 1 else x * 3


def looping(x):
    return sum(x[row] for row in range(x.shape[0]))


def last_chunk(x):
    return x.chunk(4)[-1] + 1


def checking(x):
    assert x.shape[0] <= 32
    if x.shape[0] % 3:
        raise ValueError
    return x + 1


def shortcuts(x):
    doubled = torch.cat([x, x])
    first, second = doubled.chunk(2)
    return (first - second[:1]).view(-1) if x.shape[0] > 1 and x[1:].shape[0] > 1 else x.view(-1)


def messages(call, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call(*args, **options)
    return result, [str(w.message) for w in caught if " traced " in str(w.message)]


@pytest.mark.parametrize("function", [by_length, branching, by_parity, looping, last_chunk])
def test_the_warning_names_the_line_and_a_size_that_is_wrong(function):
    program, (message,) = messages(tdp.export, Function(function), (X,), dynamic_shapes=AUTO)
    assert f"test_size_warnings.py:{function.__code__.co_firstlineno + 1}: `return" in message
    x = randn(int(re.search(r"size of 6, and goes another way at (\d+)", message)[1]), 2).float()
    if program.model.graph.inputs[0].shape.is_dynamic() and function is not looping:
        assert not program(x)[0].equal(function(x))


@pytest.mark.parametrize("function", [checking, shortcuts])
def test_checks_and_shortcuts_get_no_warning(function):
    assert messages(check_calls, function, X, torch.cat([X, X]))[1] == []


def test_a_check_with_len_still_fixes_the_size():
    def function(x):
        assert len(x) > 1
        return by_length(x)

    (message,) = messages(tdp.export, Function(function), (X,), dynamic_shapes=AUTO)[1]
    assert "assert len(x) > 1" in message


def test_a_narrowed_axis_gets_no_warning():
    shapes = (({0: Dim("rows", min=5)},),)
    assert messages(tdp.export, Function(branching), (X,), dynamic_shapes=shapes)[1] == []


def test_an_attempt_that_failed_gets_no_warning():
    """torch falls back on strict capture, which keeps ``len`` dynamic."""
    shapes = (({0: Dim.DYNAMIC},),)
    program, found = messages(tdp.export, Function(by_length), (X,), dynamic_shapes=shapes)
    assert found == []
    torch.testing.assert_close(program(X[:4])[0], by_length(X[:4]))


@pytest.mark.parametrize(("function", "count"), [(branching, 1), (last_chunk, 1), (by_length, 0)])
def test_a_program_that_the_user_captured(function, count):
    program = exported(function, X, dynamic_shapes=AUTO)
    for route in (tdp.export, tdp.promote_types):
        assert len(messages(route, program)[1]) == count


def test_lowering_warns_too():
    _, found = messages(tdp.lower_precision, Function(branching), torch.float16, [X, X[:5]])
    assert len(found) == 1


@pytest.mark.parametrize(
    ("function", "count"), [(by_length, 1), (lambda x: x.sum(0) / x.shape[0], 0)]
)
def test_a_users_decomposition(function, count):
    program = exported(lambda x: x.mean(0), X, dynamic_shapes=AUTO)
    table = {torch.ops.aten.mean.dim: lambda x, *_, **__: function(x)}
    usual = ShapeEnv._log_guard
    assert len(messages(tdp.export, program, decompositions=table)[1]) == count
    assert ShapeEnv._log_guard is usual


@pytest.mark.parametrize(("rows", "count"), [(1, 1), (2, 0)])
def test_a_shortcut_for_a_batch_of_one_and_its_remedy(rows, count):
    def function(x):
        return x.sum_to_size(1, 2) + 1

    program, found = messages(tdp.export, Function(function), (X[:rows],), dynamic_shapes=AUTO)
    assert [message[:19] for message in found] == ["Axis 0 of the input"] * count
    assert (program(X)[0].shape == function(X).shape) == (not found)


def test_an_error_of_torch_still_names_the_users_line():
    with pytest.raises(Exception, match=r"Caused by: .*test_size_warnings\.py"):
        tdp.export(Function(lambda x: x if x[x > 0].shape[0] > 3 else -x), (X,))
