import torch
from helpers import exported, randn
from listings import draft_of, fx_listing, lines

import torch_dtype_passes as tdp
from torch_dtype_passes.exporter.drop_in.workarounds import guard_against_stock_exporter


def guarded(model, *args):
    """Also checks that the answer is the same to the last bit."""
    draft = draft_of(model, *args)
    guard_against_stock_exporter(draft, opset=20)
    assert torch.equal(draft.finish().module()(*args), model(*args))
    return fx_listing(draft.root.graph)


def test_a_double_is_built_from_exact_parts():
    listing = guarded(lambda x: x * torch.scalar_tensor(0.1, dtype=x.dtype), randn(2).double())
    assert listing == lines(f"""
        %0 float64 = scalar_tensor({int(0.1 * 2**56)})
        %1 float64 = scalar_tensor({2.0**56})
        %2 float64 = div(%0, %1)
        %3 float64 = mul(a, %2)
        return %3""")


def test_a_nearly_neutral_operand_gets_a_dimension():
    assert guarded(lambda x: (x + 1e-9) * 1.0, torch.zeros(2)) == lines("""
        %0 float32 = scalar_tensor(1e-09)
        %1 float32 = unsqueeze(%0, 0)
        %2 float32 = add(a, %1)
        %3 float32 = mul(%2, 1.0)
        return %3""")


def test_so_does_a_parameter_that_could_be_loaded_with_one():
    model = torch.nn.Module()
    model.shift = torch.nn.Parameter(torch.tensor(3.0))
    model.forward = lambda x: x + model.shift
    assert guarded(model, torch.zeros(2))[0] == "%0 float32 = unsqueeze(a, 0)"


def test_a_half_reduction_is_not_left_as_an_output():
    listing = guarded(torch.sum, randn(2))
    assert listing == ["%0 float16 = sum(a)", "%1 float16 = clone(%0)", "return %1"]
    assert guarded(torch.sum, torch.randn(2)) == ["%0 float32 = sum(a)", "return %0"]


def test_an_accumulating_scatter_counts_its_rows_from_the_end():
    listing = guarded(lambda x, i: x.index_add(0, i, x), torch.randn(2), torch.arange(2))
    assert listing[:2] == [
        "%0 int64 = remainder(b, -2)",
        "%1 float32 = index_put(a, [%0], a, True)",
    ]


def test_only_reshapes_that_change_a_matmul_are_hidden():
    x = torch.randn(4, 4)
    pairwise = guarded(lambda a: (a.view(4, 2, 2) @ a.view(4, 2, 2)).view(4, 4), x)
    assert pairwise[3:5] == ["%3 float32 = unsqueeze(%2, 0)", "%4 float32 = reshape(%3, [4, 4])"]
    assert "unsqueeze" not in str(guarded(lambda a: (a.view(2, 2, 4) @ a).view(4, 4), x))


def test_the_source_of_a_copy_is_expanded():
    listing = guarded(lambda x, row: x.clone().copy_(row), torch.ones(2, 2), torch.randn(2))
    assert listing == lines("""
        %0 float32 = clone(a)
        %1 float32 = expand_as(b, %0)
        %2 float32 = copy_(%0, %1)
        return %2""")


def test_an_idle_cast_before_a_guarded_output_goes():
    assert "cast" not in str(guarded(lambda x: x.amax().half(), randn(2)))
    once = tdp.promote_types(exported(lambda x: (y := x.amax(), y.half()), randn(2)))
    assert str(tdp.promote_types(once).graph) == str(once.graph)
