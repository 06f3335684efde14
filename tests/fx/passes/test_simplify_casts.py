import torch
from helpers import randn
from listings import draft_of, fx_listing, lines

from torch_dtype_passes.fx.passes.promote import Policy, promote
from torch_dtype_passes.fx.passes.simplify_casts import simplify_casts


def simplified(function, *args):
    draft = draft_of(function, *args)
    promote(draft, Policy.of(False, None, None))  # Labels the model's casts.
    simplify_casts(draft)
    return fx_listing(draft.root.graph)


def test_a_lossless_round_trip_and_an_identity_go():
    listing = simplified(lambda x: x.float().half().half().sin(), randn(2))
    assert listing == ["%0 float16 = sin(a)", "return %0"]


def test_a_rounding_stays():
    assert simplified(lambda x: x.half().float().sin(), torch.randn(2)) == lines("""
        %0 float16 = cast(a)  # model
        %1 float32 = cast(%0)  # model
        %2 float32 = sin(%1)
        return %2""")


def test_duplicates_merge():
    assert simplified(lambda x: x.float().double() * x.double(), randn(2)) == lines("""
        %0 float64 = cast(a)  # model
        %1 float64 = mul(%0, %0)
        return %1""")


def test_an_output_does_not_become_an_input():
    assert simplified(lambda x: x.float().half(), randn(2))[-1] != "return a"


def test_a_copy_that_is_written_to_stays():
    assert simplified(lambda x: x.float().half().neg_(), randn(2)) == lines("""
        %0 float32 = cast(a)  # model
        %1 float16 = cast(%0)  # model
        %2 float16 = neg_(%1)
        return %2""")
