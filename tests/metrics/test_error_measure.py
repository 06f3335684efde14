import math

import pytest
import torch
from helpers import randn
from hypothesis import given
from hypothesis import strategies as st

from torch_dtype_passes.metrics.error import error_of

HALF = torch.float16
LOWEST = torch.finfo(HALF).min


def l2(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


@given(st.integers(0, 1000), st.integers(200, 5000), st.floats(-3, 3))
def test_for_values_of_one_kind_it_is_the_relative_l2_error(seed, count, exponent):
    want, noise = (
        torch.randn(2, count, generator=torch.Generator().manual_seed(seed)) * 10**exponent
    )
    got = want + noise / 100
    assert l2(got, want) * 0.999 <= error_of(got, want, HALF) <= l2(got, want) * 1.3


@pytest.mark.parametrize("small", [10, 100, 500, 999])
@pytest.mark.parametrize("large", [1e3, -1e4])
def test_large_elements_do_not_hide_wrong_small_ones(small, large):
    want = torch.randn(1000)
    want[small:] = large * (1 + torch.rand(1000 - small))
    assert error_of(want.half(), want, HALF) < 1e-3
    got = torch.cat([-want[:small], want[small:]]).half()
    assert error_of(got, want, HALF) > 0.4 * small / 1000 > l2(got, want)


def test_a_value_where_zero_belongs_counts_beside_large_ones():
    want = torch.cat([torch.zeros(40), torch.ones(50), torch.full((10,), 1e4)])
    assert error_of(want.clamp(min=1), want, HALF) > 0.1


@pytest.mark.parametrize(
    ("got", "want"),
    [
        (-math.inf, -math.inf),
        (-math.inf, LOWEST - 30),
        (LOWEST, -1e9),
        (LOWEST, -3.4e38),
        (-1e4, -1e4),
    ],
)
def test_a_mask_is_no_error_and_dilutes_none(got, want):
    scores = torch.randn(50)

    def masked(values, fill):
        return torch.cat([values, torch.full((500,), fill)])

    assert error_of(masked(scores, got), masked(scores, want), HALF) == 0
    assert error_of(masked(-scores, got), masked(scores, want), HALF) == pytest.approx(2)


@pytest.mark.parametrize("want", [-9e4, -2.5e13, 7e4])
def test_an_overflow_is_no_mask(want):
    values = torch.tensor([want, want, 1.0])
    assert error_of(values.half(), values, HALF) == math.inf


def test_the_tail_of_an_activation_is_not_held_to_its_own_size():
    x = randn(4000, scale=4)
    written_out = 0.5 * x * (1 + torch.erf(x * 0.5**0.5))
    assert error_of(written_out, torch.nn.functional.gelu(x.float()), HALF) < 1e-3


def test_the_empty_bins_of_a_spectrum_are_not_held_to_their_own_size():
    wave = torch.sin(torch.arange(4096, dtype=torch.float64) * math.pi / 8)
    assert error_of(torch.fft.rfft(wave.float()), torch.fft.rfft(wave), torch.float32) < 1e-5


def test_edges():
    huge = torch.tensor([1e300, 2e300], dtype=torch.float64)
    assert error_of(huge * 1.5, huge, torch.float64) == pytest.approx(0.5)
    assert error_of(torch.ones(0), torch.ones(0), HALF) == 0
    assert error_of(torch.full((4,), 0.5), torch.zeros(4), HALF) == 1
    assert error_of(torch.tensor([math.nan]), torch.ones(1), HALF) == math.inf
    assert error_of(torch.tensor([1, 2]), torch.tensor([1, 3]), HALF) == 0.5
