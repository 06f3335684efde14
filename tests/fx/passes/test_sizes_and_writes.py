import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, aten
from listings import draft_of, fx_listing, lines

from torch_dtype_passes.fx.passes.check_sizes import assert_sizes, fail_in_an_op
from torch_dtype_passes.fx.passes.declare_writes import declare_writes
from torch_dtype_passes.fx.passes.expand_composites import expand_composites
from torch_dtype_passes.fx.passes.state_fixed_sizes import state_fixed_sizes
from torch_dtype_passes.fx.sizes.conditions import Condition

AUTO = {"dynamic_shapes": (({0: torch.export.Dim.AUTO},),)}


def test_a_guard_fails_in_the_view_of_a_one():
    draft = draft_of(torch.neg, torch.ones(6), **AUTO)
    fail_in_an_op(draft, [Condition("args_0.shape[0] >= 5")])
    assert fx_listing(draft.root.graph) == lines("""
        %0 = sym_size(a, 0)
        %1 = sub(5, %0)
        %2 = sym_max(%1, 0)
        %3 = add(1, %2)
        %4 float32 = ones([%3])
        %5 float32 = view(%4, [])
        %6 float32 = mul(a, %5)
        %7 float32 = neg(%6)
        return %7""")


@pytest.mark.parametrize("insert", [assert_sizes, fail_in_an_op])
@pytest.mark.parametrize(
    "text", ["n != 3", "n % 3 == 0", "not n < 4", "n > 2 and n <= 7", "n < 2 or 12 // n == 2"]
)
def test_a_program_stops_exactly_where_its_condition_is_false(insert, text):
    draft = draft_of(torch.neg, torch.ones(6), **AUTO)
    condition = Condition(text.replace("n ", "args_0.shape[0] "))
    insert(draft, [condition])
    run = draft.finish().graph_module
    for size in range(10):
        if condition.holds({"args_0.shape[0]": size}) or (size == 0 and "//" in text):
            assert run(torch.ones(size))[0].tolist() == [-1] * size
        else:
            with pytest.raises(RuntimeError):
                run(torch.ones(size))


def test_a_fixed_size_becomes_a_number():
    draft = draft_of(lambda x: x / len(x), torch.ones(6), **AUTO)
    state_fixed_sizes(draft)
    assert [type(size) for size in next(iter(draft.inputs)).meta["val"].shape] == [int]


def test_the_update_of_running_statistics_becomes_a_copy():
    args = torch.randn(2, 3, 5), torch.zeros(3), torch.ones(3)
    draft, own = draft_of(F.instance_norm, *args), [x.clone() for x in args]
    declare_writes(draft)
    assert sum("copy_(" in line for line in fx_listing(draft.root.graph)) == 2
    assert_same((draft.finish().module()(*own), own), (F.instance_norm(*args), args))


def test_only_a_composite_of_decomposed_ops_is_opened():
    draft = draft_of(torch.linalg.norm, torch.ones(3))
    assert not expand_composites(draft, known=(), decomposed=())
    assert expand_composites(draft, known=(), decomposed={aten.linalg_vector_norm.default})
    assert "linalg_vector_norm" in fx_listing(draft.root.graph)[0]
