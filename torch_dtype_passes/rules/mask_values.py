"""What counts as a mask: a number that stands for minus infinity, and not for a size."""

import numpy as np
import torch

# Added to this, a half score has no digits left after its point. So a constant of this size may be
# a mask, and so may a value that fills many elements alike.
MASK_SIZE = 1e3
# A row of scores that all lie below minus this is masked throughout, and not merely low.
FILL_SIZE = 9e3
# Beyond this nothing that a model computes is a size any more.
LARGEST_REAL = 1e9

_LOWEST_HALF = torch.finfo(torch.float16).min


def is_mask_value(values: np.ndarray | float) -> np.ndarray:
    """Marks the values that are surely masks.

    Those are a dtype's lowest number, a fill such as -1e9, and the sum of two.

    A score may have been added to it.
    """
    with np.errstate(all="ignore"):
        single = np.stack([values, np.divide(values, 2)])
        halves, exponent = single / _LOWEST_HALF, np.log10(-single)
        is_round = (exponent > 5.5) & (np.abs(exponent - exponent.round()) < 1e-5)
        return np.any((np.abs(halves - 1) < 0.005) | is_round | (exponent > 38.5), axis=0)
