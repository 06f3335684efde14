"""Which of several equal elements eager's `kthvalue` names: the one that its quickselect leaves.

All rows take each step at once. A row is a list of keys, and ``low`` and ``high`` bound the part of
it that is still unordered.
"""

import torch
from torch import Tensor

from .registry import as_tensor

# Each two elements cost a round of some ninety ops.
LONGEST_ROW = 16


def _keys(rows: Tensor) -> Tensor:
    """Each element's rank, which equal ones share, and below that its index."""
    this, other = rows.unsqueeze(-1), rows.unsqueeze(-2)
    is_above = this > other
    if rows.is_floating_point():
        is_above = is_above | (this.isnan() & other.isnan().logical_not())
    return is_above.sum(-1) * LONGEST_ROW + torch.arange(rows.shape[-1], device=rows.device)


def _rank(keys: Tensor) -> Tensor:
    return keys - keys % LONGEST_ROW


def _swapped(keys: Tensor, places: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return keys.gather(-1, torch.where(places == a, b, torch.where(places == b, a, places)))


def _in_order(keys: Tensor, places: Tensor, a: Tensor, b: Tensor) -> Tensor:
    is_above = _rank(keys.gather(-1, a)) > keys.gather(-1, b)
    return _swapped(keys, places, a, torch.where(is_above, b, a))


def _partitioned(
    keys: Tensor, places: Tensor, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Hoare's partition around a median of three. Also gives where its two scans stop."""
    second = torch.minimum(low + 1, high)
    keys = _swapped(keys, places, (low + high) // 2, second)
    for a, b in ((second, high), (low, high), (second, low)):
        keys = _in_order(keys, places, a, b)
    pivot, ranks = _rank(keys.gather(-1, low)), _rank(keys)

    # The n-th element that stops the rising scan trades with the n-th that stops the falling one.
    between = (places > second) & (places < high)
    large, small = between & (ranks >= pivot), between & (ranks <= pivot)
    from_left = large.cumsum(-1)
    from_right = small.sum(-1, keepdim=True) - small.cumsum(-1) + 1
    left, right = places.unsqueeze(-1), places.unsqueeze(-2)
    trades = (from_left * large).unsqueeze(-1) == torch.where(small, from_right, -1).unsqueeze(-2)
    trades = trades & (left <= right)
    distances = trades * (right - left)
    keys = keys.gather(-1, places + distances.sum(-1) - distances.sum(-2))

    # From their last trade, the scans go on until they have crossed.
    ranks = _rank(keys)
    rising = torch.where(trades.any(-1), places, second).amax(-1, keepdim=True)
    falling = torch.where(trades.any(-2), places, high).amin(-1, keepdim=True)
    rising = torch.where((places > rising) & (ranks >= pivot), places, high).amin(-1, keepdim=True)
    falling = torch.where((places < falling) & (ranks <= pivot), places, low).amax(-1, keepdim=True)
    return _swapped(keys, places, low, falling), rising, falling


def selected_index(rows: Tensor, rank: int, width: int) -> Tensor:
    """The index of what ends up at ``rank``, with the rows cut or padded to ``width``."""
    places = torch.arange(width, device=rows.device)
    sources = torch.minimum(places, as_tensor(rows.shape[-1] - 1, places))
    keys = _keys(rows.index_select(-1, sources))
    low, high = (sources.narrow(0, end, 1).expand(*keys.shape[:-1], 1) for end in (0, width - 1))
    for _ in range((width - 1) // 2):
        is_open = high - low > 1
        parted, rising, falling = _partitioned(keys, places, low, high)
        keys = torch.where(is_open, parted, keys)
        high = torch.where(is_open & (falling >= rank), torch.maximum(falling - 1, low), high)
        low = torch.where(is_open & (falling <= rank), torch.minimum(rising, high), low)
    return _in_order(keys, places, low, high).narrow(-1, rank, 1) % LONGEST_ROW
