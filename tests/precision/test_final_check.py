"""How many draws of a half accumulator's noise a plan needs, and the margin over them."""

import math

import pytest

from torch_dtype_passes.precision.final_check import error_over_draws


@pytest.mark.parametrize(
    "draws",
    [
        [0.787, 0.793, 0.828, 0.889, 1.04],  # These are distilgpt2's, for WebGPU.
        [0.6, 0.9, 0.6, 0.9, 0.6, 0.9, 0.6, 0.9],
        [0.1, math.inf],
    ],
    ids=["three agree by chance", "each passes, but they differ much", "one overflows"],
)
def test_a_plan_that_another_draw_may_fail_is_refused(draws):
    assert error_over_draws(draws, 1.0, is_searched=True) > 1


@pytest.mark.parametrize(
    ("draws", "is_searched", "taken"),
    [
        ([0.3, 0.2] * 5, True, 2),
        ([0.4, 0.5] * 5, True, 3),
        ([0.8, 0.85] * 5, True, 8),
        ([0.6, 0.9] * 5, False, 3),
    ],
)
def test_a_sound_plan_gets_its_worst_draw_and_no_needless_run(draws, is_searched, taken):
    left = iter(draws)
    assert error_over_draws(left, 1.0, is_searched) == max(draws)
    assert len(draws) - len(list(left)) == taken
