import torch
from listings import draft_of, fx_listing, lines
from torch import nn

from torch_dtype_passes.fx.passes.simplify_casts import simplify_casts
from torch_dtype_passes.precision.apply import program_weights
from torch_dtype_passes.precision.apply.program import half_plan, run_in_half
from torch_dtype_passes.precision.apply.program_interface import Interface
from torch_dtype_passes.precision.sources import float32_program
from torch_dtype_passes.precision.sources.float32_program import promotion_only

HALF, X = torch.float16, torch.randn(2, 2)


def with_ops_in_half(model, *names):
    draft = draft_of(model, X)
    chosen = (node for node in draft.root.graph.nodes if node.name in names)
    run_in_half(draft, {node: half_plan(node, HALF, promotion_only(None)) for node in chosen}, {})
    return draft


def test_no_grad_regions_are_dissolved():
    draft = draft_of(torch.no_grad()(lambda x: x.sin()), X)
    float32_program.remove_regions_and_notes(draft)
    assert fx_listing(draft.root.graph) == ["%0 float32 = sin(a)", "return %0"]


def test_only_the_chosen_ops_run_in_half():
    assert fx_listing(with_ops_in_half(lambda x: x.sin().cos(), "sin").root.graph) == lines("""
        %0 float16 = cast(a)  # precision
        %1 float16 = sin(%0)
        %2 float32 = cast(%1)  # precision
        %3 float32 = cos(%2)
        return %3""")


def test_a_half_interface_needs_no_casts_around_half_ops():
    draft = with_ops_in_half(torch.sin, "sin")
    Interface([HALF], [HALF], {}, ["sin"]).apply(draft)
    simplify_casts(draft)
    assert fx_listing(draft.root.graph) == ["%0 float16 = sin(a)", "return %0"]


def test_a_weight_is_stored_in_half_only_if_every_reader_is_half():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
    model[2].weight = model[1].weight
    draft = with_ops_in_half(model, "linear", "linear_1")
    program_weights.store_weights_in_half(draft, HALF)
    assert [w.dtype for w in draft.state_dict.values()] == [HALF, torch.float32, torch.float32]
    assert model[0].weight.dtype == torch.float32
