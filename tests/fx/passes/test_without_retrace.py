import pytest
import torch
import torch.nn.functional as F
from listings import draft_of, fx_listing, lines

from torch_dtype_passes.compat.onnx_exporter import onnx_decompositions
from torch_dtype_passes.compat.single_calls import NeedsWholeProgram
from torch_dtype_passes.fx.grad_regions import dissolve_grad_regions
from torch_dtype_passes.fx.passes.decompose_calls import decompose_calls
from torch_dtype_passes.fx.passes.remove_simple_writes import remove_simple_writes
from torch_dtype_passes.fx.passes.spell_out_views import spell_out_views

aten = torch.ops.aten


def after(fx_pass, function):
    draft = draft_of(function, torch.ones(2, 3))
    fx_pass(draft)
    return fx_listing(draft.root.graph)


def test_a_write_that_nothing_else_sees_becomes_functional():
    def function(x):
        y = x.sin()
        before = y.cos()
        y.relu_()
        return before, y

    assert after(remove_simple_writes, function) == lines("""
        %0 float32 = sin(a)
        %1 float32 = cos(%0)
        %2 float32 = relu(%0)
        return %1, %2""")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.relu_(),
        lambda x: x.sin()[0].relu_(),
        lambda x: ((y := x.sin()).t(), y.relu_()),
        lambda x: x.half().sin().mul_(x),
        lambda x: x.sin().lt_(0),
    ],
    ids=["an input", "a view", "what has a view", "a wider operand", "a comparison"],
)
def test_any_other_write_stays(function):
    assert after(remove_simple_writes, function) == after(lambda draft: None, function)


def test_an_idle_dropout_is_skipped_only_before_a_write():
    def function(x):
        y = x.sin()
        before = F.dropout(y, training=False).cos()
        return before, F.dropout(y.neg_(), training=False)

    assert after(spell_out_views, function) == lines("""
        %0 float32 = sin(a)
        %1 float32 = cos(%0)
        %2 float32 = neg_(%0)
        %3 float32 = dropout(%2, 0.5, False)
        return %1, %3""")


def test_a_no_grad_region_is_dissolved():
    def function(x):
        with torch.no_grad():
            y = x.sin()
        return y.cos()

    listing = after(dissolve_grad_regions, function)
    assert listing == ["%0 float32 = sin(a)", "%1 float32 = cos(%0)", "return %1"]


def decomposing_all_but(*whole):
    return lambda draft: decompose_calls(draft, onnx_decompositions(set(whole)), set(whole))


def test_only_calls_without_a_translation_are_decomposed():
    fx_pass = decomposing_all_but(aten.view.default, aten.silu.default)
    assert after(fx_pass, lambda x: F.silu(x.flatten())) == lines("""
        %0 float32 = view(a, [6])
        %1 float32 = silu(%0)
        return %1""")


def test_a_call_that_reads_the_layout_in_memory_needs_the_retrace():
    with pytest.raises(NeedsWholeProgram, match="layout"):
        after(decomposing_all_but(aten.as_strided.default), lambda x: x.as_strided([2], [2]))
