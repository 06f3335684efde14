import math

import torch
from helpers import first_axis_dynamic
from listings import draft_of, fx_listing, lines

from torch_dtype_passes.fx.passes.mend_sizes import mend_sizes
from torch_dtype_passes.fx.passes.skip_empty_results import skip_empty_results


def mended(size_of, through_tensors=True):
    """The arithmetic between reading the size and using it. A second run changes nothing."""
    args = (torch.ones(8),)
    draft = draft_of(
        lambda x: x + size_of(x.shape[0]), *args, dynamic_shapes=first_axis_dynamic(args)
    )
    mend_sizes(draft, through_tensors=through_tensors)
    listing = fx_listing(draft.root.graph)
    mend_sizes(draft, through_tensors=through_tensors)
    assert fx_listing(draft.root.graph) == listing
    return listing[1:-2]


def test_a_division_that_cannot_be_negative_stays():
    assert mended(lambda n: n // 4) == ["%1 = floordiv(%0, 4)"]


def test_one_that_can_divides_a_multiple():
    assert mended(lambda n: (3 - n) // 4) == lines("""
        %1 = sub(3, %0)
        %2 = mod(%1, 4)
        %3 = sub(%1, %2)
        %4 = floordiv(%3, 4)""")


def test_a_rounded_quotient_needs_no_float():
    assert mended(lambda n: math.ceil(n / 3)) == ["%1 = add(%0, 2)", "%2 = floordiv(%1, 3)"]


def test_other_roundings_go_through_float64_if_they_may():
    assert mended(lambda n: math.floor(n * 0.7))[-4:-1] == [
        "%3 float64 = mul(%1, %2)",
        "%4 float64 = floor(%3)",
        "%5 int64 = cast(%4)  # lowering",
    ]
    assert "float64" not in str(mended(lambda n: math.floor(n * 0.7), through_tensors=False))


def test_an_empty_result_is_made_directly():
    draft = draft_of(lambda e: (e.sin().cos(), e.sum()), torch.ones(0, 2))
    skip_empty_results(draft, {torch.ops.aten.sin.default, torch.ops.aten.cos.default})
    assert fx_listing(draft.root.graph) == [
        "%0 float32 = zeros([0, 2])",
        "%1 float32 = sum(a)",
        "return %0, %1",
    ]
