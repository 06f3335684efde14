"""At any size, a graph gives eager's answer or stops with the source line and the condition."""

import math
import re

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    OLDEST_TORCH,
    Function,
    assert_same,
    check_calls,
    exported,
    module_of,
    op_types,
)
from torch import nn
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv, uninteresting_files

import torch_dtype_passes as tdp

AUTO = (({0: Dim.AUTO},),)
onnxruntime.set_default_logger_severity(4)


def rows(count):
    return torch.randn(count, 2)


def guards(program):
    names = (str(node.name) for node in program.model.graph)
    return [name.partition(" only for ")[2] for name in names if " only for " in name]


def is_fixed_by_the_capture(error):
    """torch 2.9 makes an input's size static where later releases assert it."""
    return OLDEST_TORCH and "Got invalid dimensions for input" in str(error)


def right_or_stopped(program, function, sizes, match="was traced only for"):
    """The sizes at which it stops."""
    stopped = []
    for size in sizes:
        x = rows(size)
        try:
            got = program(x)
        except Exception as error:
            assert re.search(match, str(error)) or is_fixed_by_the_capture(error), error
            stopped.append(size)
        else:
            assert_same(got, function(x))
    return stopped


def by_length(x):
    return x.sum(0) / len(x)


def branching(x):
    return x * 2 if x.shape[0] > 4 else x * 3


def by_parity(x):
    return x * 2 if x.shape[0] % 2 == 0 else x * 3


def looping(x):
    return sum(row * row for row in x)


def unless_single(x):
    return x.tril() if x.shape[0] > 1 else x


def unless_empty(x):
    return x.sum(0) if x.shape[0] else x.new_ones(2)


def at_one_size(x):
    return x * 2 if x.numel() != 16 else x


def by_a_share(x):
    return x * 2 if math.ceil(x.shape[0] * 0.7) > 3 else x


def only_measured(x):
    return torch.ones(2) if x.shape[0] > 4 else torch.zeros(2)


def last_chunk(x):
    return x.chunk(4)[-1] + 1


def squeezed(x):
    return x.squeeze(0).softmax(0)


@pytest.mark.parametrize(
    ("function", "stops"),
    [
        (by_length, [0, 1, 2, 3, 4, 5, 7, 8]),
        (looping, [0, 1, 2, 3, 4, 5, 7, 8]),
        (branching, [0, 1, 2, 3, 4]),
        (by_parity, [1, 3, 5, 7]),
        (unless_single, [1]),
        (unless_empty, [0]),
        (at_one_size, [8]),
        (by_a_share, [0, 1, 2, 3, 4]),
        (only_measured, [0, 1, 2, 3, 4]),
        (last_chunk, [0, 1, 2, 4, 7, 8]),
        (squeezed, [1]),
    ],
)
def test_a_module_stops_where_its_trace_is_wrong(function, stops):
    # Zeros hide the difference between most branches.
    program = tdp.export(Function(function), (torch.zeros(6, 2),), dynamic_shapes=AUTO)
    line = (
        rf"test_size_guards.py:{function.__code__.co_firstlineno + 1}: return .* only for .*shape"
    )
    # No line asks about the size that `squeeze` drops, so the op's own origin is named.
    line = r"helpers.py:\d+: return self.function.* != 1" if function is squeezed else line
    if OLDEST_TORCH and function is last_chunk:  # It asks about an empty input inside the op.
        line += r"|only for args_0.shape\[0\] != 0"
    assert right_or_stopped(program, function, range(9), line) == stops


def through_a_file(program, path):
    torch.export.save(program, path / "m.pt2")
    return torch.export.load(path / "m.pt2")


def drop_in(program):
    return torch.onnx.export(tdp.promote_types(program), verbose=False)


@pytest.mark.parametrize("route", [tdp.export, drop_in])
@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    ("function", "strict", "stops"),
    [(branching, False, [1, 3]), (by_parity, True, [1, 3, 5]), (only_measured, False, [1, 3])],
)
def test_a_program_that_the_user_captured(route, is_saved, function, strict, stops, tmp_path):
    program = exported(function, rows(6), dynamic_shapes=AUTO, strict=strict)
    program = route(through_a_file(program, tmp_path) if is_saved else program)
    match = "Reshape" if route is drop_in else "only for" if is_saved else "guards.py:.*only for"
    assert right_or_stopped(program, function, (1, 3, 5, 6, 8), match) == stops


def test_the_drop_in_guard_is_added_once_and_says_what_it_is():
    once = tdp.promote_types(exported(branching, rows(6), dynamic_shapes=AUTO))
    assert str(tdp.promote_types(once).graph) == str(once.graph)
    notes = [node.metadata_props for node in torch.onnx.export(once, verbose=False).model.graph]
    assert re.search(r"guards.py:\d+: return .* only for args_0.shape\[0\] > 4", str(notes))


def test_a_condition_that_stock_cannot_check_names_export():
    program = exported(by_a_share, rows(6), dynamic_shapes=AUTO)
    with pytest.raises(tdp.DtypeError, match=r"in float32.*torch_dtype_passes\.export"):
        tdp.promote_types(program)


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_declared_range_that_decides_a_branch(is_captured):
    options = {"dynamic_shapes": (({0: Dim("rows", min=5)},),)}
    model = exported(branching, rows(6), **options) if is_captured else Function(branching)
    program = tdp.export(model, (rows(6),), **({} if is_captured else options))
    assert right_or_stopped(program, branching, (3, 4, 5, 9)) == [3, 4]


def test_a_bound_that_only_a_scan_relies_on():
    shapes = (({0: Dim("rows", max=8)},),)
    for function, stops in ((lambda x: x.cumprod(0), [9, 40]), (lambda x: x.cumsum(0), [])):
        program = tdp.export(Function(function), (rows(6),), dynamic_shapes=shapes)
        assert right_or_stopped(program, function, (1, 8, 9, 40)) == stops


def test_a_branch_on_two_inputs():
    def function(a, b):
        return a.sum(0) + (b.sum(0) if a.shape[0] == b.shape[0] else b.amax(0))

    shapes = (({0: Dim.AUTO}, {0: Dim.AUTO}),)
    program = tdp.export(Function(function), (rows(3), rows(3)), dynamic_shapes=shapes)
    assert_same(program(a := rows(5), b := rows(5)), function(a, b))
    with pytest.raises(Exception, match=r"only for args_.\.shape\[0\] == args_.\.shape\[0\]"):
        program(rows(3), rows(4))


def test_a_check_of_the_users_stops_the_graph_too():
    def function(x):
        assert x.shape[0] % 3 == 0
        return x + 1

    program = tdp.export(Function(function), (rows(6),), dynamic_shapes=AUTO)
    assert right_or_stopped(program, function, (3, 4, 9), "assert x.shape") == [4]


def shortcuts(x):
    return (x - x * 2).view(-1) if x.shape[0] > 4 else -x.view(-1)


@pytest.mark.parametrize("example", [1, 6])
@pytest.mark.parametrize(
    "model",
    [
        shortcuts,
        lambda x: x.sum_to_size(1, 2) + 1,
        lambda x: F.layer_norm(x, (2,)) @ x.T,
        lambda x: x.T.reshape(-1, 2),
        module_of(
            lambda self, x: self.a(*[x.expand(3, -1, -1)] * 3)[0], a=nn.MultiheadAttention(2, 2)
        ),
    ],
)
def test_a_shortcut_gets_no_guard(model, example):
    assert guards(check_calls(model, *map(rows, (example, 1, 3, 7)))) == []


def test_a_model_that_is_only_right_for_its_example_of_one():
    program = tdp.export(Function(unless_single), (rows(1),), dynamic_shapes=AUTO)
    assert right_or_stopped(program, unless_single, (1, 2, 3)) == [2, 3]


def test_a_squeeze_that_the_graph_does_too_gets_no_guard():
    assert guards(check_calls(lambda x: x.squeeze().softmax(0).reshape(-1), rows(3), rows(1))) == []


def test_without_weights_a_branch_cannot_be_cleared():
    with torch.device("meta"):
        model = module_of(lambda self, x: self.a(x) if x.shape[0] > 1 else -x, a=nn.Linear(2, 2))
        program = tdp.export(model, (rows(3),), dynamic_shapes=({0: Dim.AUTO},))
    assert guards(program) == ["x.shape[0] > 1"]


def test_the_trials_leave_the_model_and_torch_as_they_were():
    def forward(self, x):
        self.calls += 1
        return x + torch.rand_like(x) if x.shape[0] > 4 else x

    model, x = module_of(forward, calls=torch.zeros(())), rows(6)
    before = torch.get_rng_state().tolist(), ShapeEnv.evaluate_sym_node, set(uninteresting_files())
    assert guards(tdp.export(model, (x,), dynamic_shapes=({0: Dim.AUTO},))) == ["x.shape[0] > 4"]
    after = torch.get_rng_state().tolist(), ShapeEnv.evaluate_sym_node, uninteresting_files()
    assert after == before and model.calls == 0


@pytest.mark.parametrize(
    ("function", "stops"), [(by_length, [3]), (lambda x: x.sum(0) / x.shape[0], [])]
)
def test_a_users_decomposition(function, stops):
    program = exported(lambda x: x.mean(0), rows(6), dynamic_shapes=AUTO)
    table = {torch.ops.aten.mean.dim: lambda x, *_, **__: function(x)}
    for _ in range(2):  # torch remembers its answers from the first time.
        assert (
            right_or_stopped(tdp.export(program, decompositions=table), function, (3, 6)) == stops
        )


def test_a_guard_survives_lowering_and_saving(tmp_path):
    model = module_of(lambda self, x: unless_single(self.a(x)), a=nn.Linear(2, 2))
    lowered = tdp.lower_precision(model, torch.float16, [rows(3), rows(5)])
    plain = tdp.export(model, (rows(3),), dynamic_shapes=({0: Dim.AUTO},))
    of_the_file = tdp.lower_precision(plain, torch.float16, [{"x": rows(3)}])
    for program in (tdp.export(through_a_file(lowered, tmp_path), target=CPU), of_the_file):
        torch.testing.assert_close(program(x := rows(4))[0], model(x), rtol=1e-2, atol=1e-2)
        with pytest.raises(Exception, match=r"guards.py:\d+.*only for x.shape\[0\] != 1"):
            program(rows(1))
    with pytest.raises(ValueError, match=r"only for x.shape\[0\] != 1"):
        tdp.lower_precision(model, torch.float16, [rows(3), rows(1)])


def test_a_guard_copies_no_data_and_builds_in_tensorrt():
    pytest.importorskip("tensorrt_rtx_libs", reason="NVIDIA builds it for Linux on x86-64")
    from scripts.tensorrt_builder import build_error

    model = module_of(lambda self, x: self.a(x) if x.shape[2] % 4 != 1 else x, a=nn.Conv1d(2, 2, 3))
    x = torch.randn(1, 2, 8)
    program = tdp.export(model, (x,), dynamic_shapes=({2: Dim.AUTO},), target="tensorrt-rtx")
    on_data = [n.op_type for n in program.model.graph if n.outputs[0].dtype.is_floating_point()]
    assert on_data == ["Reshape", "Conv"]
    assert not build_error(program.model_proto, [((1, 2, 8), (1, 2, 16))])


def test_an_error_of_torch_still_names_the_users_line():
    with pytest.raises(Exception, match=r"Caused by: .*test_size_guards\.py"):
        tdp.export(
            Function(lambda x: x if x[x > 0].shape[0] > 3 else -x), (rows(6),), dynamic_shapes=AUTO
        )


NO_LEFT_PADDING = pytest.mark.xfail(OLDEST_TORCH, reason="torch 2.9 cannot capture that side.")


@pytest.mark.parametrize("side", [pytest.param("left", marks=NO_LEFT_PADDING), "right"])
def test_pad_sequence_holds_at_every_size(side):
    calls = [(rows(a), rows(b)) for a, b in ((5, 3), (2, 6), (4, 4), (1, 2))]
    program = check_calls(lambda *xs: nn.utils.rnn.pad_sequence(list(xs), True, 7, side), *calls)
    assert guards(program) == []


def test_tensor_split_holds_at_every_size():
    program = check_calls(
        lambda x: [p / p.shape[0] for p in x.tensor_split(3)], *map(rows, (9, 10, 11, 4, 2))
    )
    assert guards(program) == []


@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d])
@pytest.mark.parametrize("size", [(6, 6), (None, 3), (6, None)])
@pytest.mark.sweep
def test_adaptive_pooling_that_leaves_an_axis_as_it_is(pool, size):
    images = [torch.randn(1, 2, *sides) for sides in ((6, 6), (9, 7), (3, 12), (1, 1))]
    assert guards(check_calls(lambda x: pool(x, size), *images)) == []


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    "options", [{"size": (224, 100)}, {"scale_factor": 1.7}, {"scale_factor": 1.1}]
)
@pytest.mark.sweep
def test_nearest_resizing_holds_at_every_size(mode, options):
    images = [torch.randn(1, 1, side, side + 3) for side in (10, *range(3, 120, 2))]
    assert guards(check_calls(lambda x: F.interpolate(x, mode=mode, **options), *images)) == []


def test_doubling_a_dynamic_image_stays_a_resize():
    program = check_calls(
        lambda x: F.interpolate(x, [2 * n for n in x.shape[2:]]),
        *map(torch.randn, [(1, 1, 3, 4), (1, 1, 9, 7)]),
    )
    assert "Resize" in op_types(program)


def test_a_branch_in_a_model_that_takes_only_some_sizes():
    def function(x):
        return x.view(-1, 16).sum(1) * (2 if x.shape[0] > 16 else 3)

    program = tdp.export(Function(function), (rows(16),), dynamic_shapes=AUTO)
    assert right_or_stopped(program, function, (8, 16, 24)) == [24]


def test_a_shortcut_that_branches_again_further_on():
    def function(x):
        return x if x.shape[0] <= 8 else x * (1 if x.shape[0] < 60 else 2)

    program = tdp.export(Function(function), (rows(6),), dynamic_shapes=AUTO)
    assert 100 in right_or_stopped(program, function, (3, 100))


def test_axes_that_must_be_equal_are_tried_together():
    def function(keys, values, x):
        """With no keys it ignores the values, as a KV cache does."""
        return x + (keys.T @ values if keys.numel() else 0)

    calls = [(rows(count), rows(count), rows(2)) for count in (3, 0, 5)]
    assert guards(check_calls(function, *calls)) == []


def test_the_simulation_names_the_guard_too():
    program = tdp.export(Function(branching), (rows(6),), dynamic_shapes=AUTO)
    with pytest.raises(tdp.DtypeError, match=r"guards.py:\d+: return .* only for .* > 4"):
        tdp.Session(program)(rows(3))
    assert "only for" in str(tdp.verify(Function(branching), program, (rows(3),)))


@pytest.mark.parametrize(
    "function", [lambda x: x.chunk(3), lambda x: x.split(2), torch.unbind_copy]
)
def test_a_split_into_fewer_parts_stops(function):
    program = tdp.export(Function(function), (rows(6),), dynamic_shapes=AUTO)
    assert right_or_stopped(program, function, (1, 2, 6)) == [1, 2]


@pytest.mark.parametrize(
    "function",
    [lambda x, index: x[index % len(x)], lambda x, index: x.take_along_dim(index[:, None], 0)],
)
def test_a_size_that_shows_only_on_other_data(function):
    shapes = (({0: Dim.AUTO}, None),)
    program = tdp.export(Function(function), (rows(5), torch.tensor([0, 1])), dynamic_shapes=shapes)
    args = rows(9), torch.tensor([0, 7])
    try:
        got = program(*args)
    except Exception as error:
        assert "only for args_0.shape[0] == 5" in str(error) or is_fixed_by_the_capture(error)
    else:
        assert OLDEST_TORCH  # Its take_along_dim assumes nothing of the size.
        assert_same(got, function(*args))


def test_an_empty_example():
    check_calls(lambda x: torch.bucketize(x, torch.arange(3.0)), rows(0), rows(4))


@pytest.mark.parametrize("route", [tdp.export, drop_in])
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_size_that_the_users_capture_fixed_is_static(route, is_saved, tmp_path):
    program = exported(by_length, rows(6), dynamic_shapes=AUTO)
    program = route(through_a_file(program, tmp_path) if is_saved else program)
    assert list(program.model.graph.inputs[0].shape) == [6, 2]


@pytest.mark.parametrize("route", [tdp.export, drop_in])
def test_several_guards(route):
    def function(x):
        return by_parity(branching(x))

    program = route(exported(function, rows(6), dynamic_shapes=AUTO))
    assert right_or_stopped(program, function, (2, 4, 6, 7, 8), "Reshape") == [2, 4, 7]
