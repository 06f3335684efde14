import io
import threading

import pytest
import torch
from helpers import (
    DYNAMIC,
    Function,
    assert_same,
    check_drop_in,
    check_export,
    copies,
    exported,
    first_axis_dynamic,
    fx_casts,
    half,
    ints,
    randn,
)
from torch import nn

import torch_dtype_passes as tdp


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(3, 3).half()
        self.register_buffer("total", torch.zeros(3, dtype=torch.float16))

    def forward(self, input, *, counts, unused=None):
        y = self.inner(input)
        self.total.add_(counts.sum(0) * 0.5)
        return {"y": y / 1e5, "nested": [y + counts, None, 3], "total": self.total * 1}


def stateful_call(rows):
    return (randn(rows, 3, scale=1e3),), {"counts": torch.randint(9, (rows, 3)), "unused": None}


def stateful_program(**options):
    batch = torch.export.Dim("batch", min=2, max=64)
    shapes = {"input": {0: batch}, "counts": {0: batch}, "unused": None}
    model = Stateful()
    return model, torch.export.export(model, *stateful_call(4), dynamic_shapes=shapes, **options)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("opmath", [False, True])
@pytest.mark.parametrize("form", ["plain", "strict", "decomposed", "loaded"])
def test_the_interface_survives_promotion_and_saving(form, opmath):
    model, program = stateful_program(strict=form == "strict")
    program = {
        "decomposed": torch.export.ExportedProgram.run_decompositions,
        "loaded": reloaded,
    }.get(form, lambda p: p)(program)
    promoted = tdp.promote_types(program, opmath)
    loaded = reloaded(promoted)
    assert fx_casts(loaded) == fx_casts(promoted) != []
    assert promoted.range_constraints == program.range_constraints
    runnable = loaded.module()
    for rows in (7, 2):  # The second call sees the buffer that the first one changed.
        args, kwargs = stateful_call(rows)
        got = runnable(*args, **kwargs)
        assert_same(got, model(*args, **kwargs))
        assert got["nested"][1:] == [None, 3]


@pytest.mark.parametrize("opmath", [False, True])
def test_the_input_is_untouched_and_a_second_run_changes_nothing(opmath):
    _, program = stateful_program()
    shape_env = next(iter(program.graph.nodes)).meta["val"].fake_mode.shape_env

    def snapshot():
        metas = [
            (str(n.meta.get("val")), dict(n.meta.get("custom", {}))) for n in program.graph.nodes
        ]
        return str(program), metas, len(shape_env.guards)

    before = snapshot()
    promoted = tdp.promote_types(program, opmath)
    assert snapshot() == before
    assert promoted.state_dict["inner.weight"] is program.state_dict["inner.weight"]
    assert str(tdp.promote_types(promoted, opmath)) == str(promoted)


def test_preserved_module_signatures_follow_replaced_nodes():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Softshrink()

        def forward(self, x):
            return self.inner(x) + 1

    x = randn(4)
    program = torch.export.export(Outer(), (x,), preserve_module_call_signature=("inner",))
    assert_same(torch.export.unflatten(tdp.promote_types(program, True))(x), Outer()(x))


def test_a_value_is_cast_once():
    program = exported(lambda x, n: (x + n, x * n, x > n), randn(3), ints(1, 2, 3))
    assert fx_casts(tdp.promote_types(program)) == [("promotion", "int64", "float16")]


def test_the_models_own_cast_serves_promotion_too():
    program = exported(lambda x, y: (x.float() * y, x + y), randn(3), torch.ones(3))
    assert fx_casts(tdp.promote_types(program)) == [("model", "float16", "float32")]


def test_a_float32_program_is_left_as_it_is():
    program = exported(
        nn.Sequential(nn.Linear(3, 3), nn.GELU(), Function(lambda x: x * 2 + 0.5)), torch.ones(2, 3)
    )
    assert str(tdp.promote_types(program).graph) == str(program.graph)


def test_a_cast_is_not_reused_after_its_source_is_written():
    def function(x, n):
        n = n.clone()
        before = x + n
        n.view(-1)[1:].add_(5)
        return before, x + n

    check_drop_in(function, randn(3), ints(1, 2, 3))


@pytest.mark.parametrize("opmath", [False, True])
def test_in_place_and_out_ops_still_write_through_views(opmath):
    def function(x, y):
        x = x.clone()
        x[1].mul_(y[1])
        x[0].div_(1e5)
        torch.add(y[0], x[0], out=x[2])
        return x

    check_drop_in(function, randn(3, 2, scale=500), randn(3, 2, dtype=torch.float32), opmath=opmath)


def test_a_view_after_a_decomposition_with_another_layout():
    def function(q):
        heads = q.transpose(1, 2)
        return (
            torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
            .transpose(1, 2)
            .view(1, 3, 8)
        )

    q = randn(1, 3, 2, 4)
    assert_same(check_export(function, q).exported_program.module()(q), function(q))


def branching(x, n):
    return torch.cond(
        n.sum() > 0, lambda x, n: x * n / 1e5, lambda x, n: (1.0 - n).half() + x, (x, n)
    )


@pytest.mark.parametrize("check", [check_export, check_drop_in])
@pytest.mark.parametrize("sign", [1, -1])
def test_promotion_reaches_into_cond(check, sign):
    check(branching, half(1e3, 2e3), sign * ints(20, 30))


def test_promotion_reaches_into_no_grad_regions():
    def function(x, n):
        with torch.no_grad():
            return (x + n).sum()

    check_drop_in(function, randn(3), ints(1, 2, 3))


def test_lossless_round_trips_go_and_roundings_stay():
    trip = exported(lambda x: x.float().half().half() + 1, randn(3))
    assert fx_casts(tdp.promote_types(trip)) == []
    rounding = exported(lambda x: x.half().float() + 1, torch.randn(3))
    assert [reason for reason, *_ in fx_casts(tdp.promote_types(rounding))] == ["model", "model"]


def test_a_bounded_size_needs_no_widening_and_an_unbounded_one_does():
    def reasons(dim):
        program = exported(lambda x: x / x.shape[0], randn(4), dynamic_shapes=(({0: dim},),))
        return {reason for reason, *_ in fx_casts(tdp.promote_types(program))}

    assert reasons(torch.export.Dim("n", max=512)) == set()
    assert reasons(DYNAMIC) == {"safety"}


def test_a_one_element_tensor_widens_unless_its_value_is_known_to_fit():
    assert "safety" in {
        c[0]
        for c in fx_casts(tdp.promote_types(exported(torch.mul, half(1e-3), torch.tensor(1e5))))
    }
    for value, reasons in ((2.0, {"promotion"}), (1e5, {"safety"})):
        program = exported(lambda x: x * torch.tensor(value), half(1e-3, 2e-3))  # noqa: B023
        assert {reason for reason, *_ in fx_casts(tdp.promote_types(program))} == reasons


@pytest.mark.parametrize("route", ["program", "pass"])
@pytest.mark.parametrize("kind", ["parameter", "buffer"])
def test_a_weight_that_can_be_loaded_is_not_judged_by_its_value(kind, route):
    model, x = nn.Module(), half(1e-3, 0.5)
    model.scale = (nn.Parameter if kind == "parameter" else nn.Buffer)(torch.tensor(2.0))
    model.forward = lambda x: x * model.scale
    program = exported(model, x)
    if route == "program":
        module = tdp.promote_types(program).module()
    else:
        module = tdp.PromoteTypes()(program.module()).graph_module
    module.load_state_dict({"scale": torch.tensor(1e5)})
    assert_same(module(x), half(100.04, 5e4))


def test_a_buffer_outside_the_state_dict_is_judged_by_its_value():
    model = nn.Module()
    model.scale = nn.Buffer(torch.tensor(2.0), persistent=False)
    model.forward = lambda x: x * model.scale
    assert tdp.explain(tdp.promote_types(exported(model, randn(2)))).by_reason == {"promotion": 1}


def test_a_program_on_the_meta_device():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(3, 3).half(), Function(lambda x: (x // 2).var()))
        program = exported(model, torch.ones(2, 3).half())
    promoted = tdp.promote_types(program)
    assert promoted.graph.output_node().args[0][0].meta["val"].dtype == torch.float16
    assert {cast.reason for cast in tdp.explain(tdp.export(program))} == {"safety"}


def test_two_threads_promote_at_once():
    args = (randn(4, 3), torch.ones(4, 3))
    program = exported(
        lambda x, y: (x.var(0) // y, 1 - x), *args, dynamic_shapes=first_axis_dynamic(args)
    )
    alone = {opmath: str(tdp.promote_types(program, opmath)) for opmath in (False, True)}
    results = {False: [], True: []}

    def work(opmath):
        results[opmath] += [tdp.promote_types(program, opmath) for _ in range(5)]

    threads = [threading.Thread(target=work, args=(opmath,)) for opmath in results]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for opmath, programs in results.items():
        assert [str(promoted) for promoted in programs] == [alone[opmath]] * 5


def test_a_long_chain_needs_no_recursion():
    def chain(x, n):
        x = x.clone().add_(1)
        for _ in range(1200):
            x = x.view(-1)
        return x + n

    args = (torch.ones(2, dtype=torch.int32), half(1, 2))
    assert_same(tdp.promote_types(exported(chain, *args)).module()(*copies(args)), half(3, 4))


def test_the_default_dtype_of_export_time_holds():
    torch.set_default_dtype(torch.float64)
    try:
        program = exported(lambda n: n / 3, ints(1, 2))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(tdp.promote_types(program).module()(ints(1, 2)), ints(1, 2).double() / 3)


@pytest.mark.parametrize("function", [tdp.promote_types, tdp.infer_dtypes])
def test_a_module_is_refused_with_a_remedy(function):
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        function(nn.Linear(2, 2))


def test_a_missing_value_is_made_again():
    x = randn(2)
    program = exported(lambda x: x.tanh() + torch.arange(2), x)
    for node in program.graph.nodes:
        if node.op == "call_function":
            del node.meta["val"]
    assert_same(tdp.promote_types(program).module()(x), x.tanh() + torch.arange(2))


def test_a_missing_value_of_an_input_is_named():
    program = exported(lambda x: x.tanh() + 1, randn(2))
    del program.graph.find_nodes(op="placeholder")[0].meta["val"]
    with pytest.raises(tdp.DtypeError, match=r"'args_0' has no meta\[\"val\"\]"):
        tdp.promote_types(program)
