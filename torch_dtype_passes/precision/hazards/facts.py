"""What an analysis may look at: the view, the measured ranges, and the limits of the dtype."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

import torch

from ...rules.lattice import dtype_name
from ..ranges import Ranges
from ..view.formulas import mark_formulas
from ..view.kinds import Kind
from ..view.masks import find_masks
from ..view.ops import Op, View

# Inputs that were not among the samples may give values this many times larger, or smaller.
HEADROOM = 4


@dataclass(eq=False)
class Facts:
    """All that is known about a float32 graph before any of it is lowered to ``half``."""

    view: View
    ranges: Ranges
    half: torch.dtype
    rescaled: Collection[Op] = ()  # These are small because others beside them were large.
    terms_per_rounding: int | None = None  # Of a matmul, if the target keeps its sum in half.

    def __post_init__(self) -> None:
        self.formulas = mark_formulas(self.view)
        self.masks = find_masks(self.view, self.ranges.largest)
        # What these ops hold in float32 says nothing about what they will hold in half.
        self.unmeasured = self.masks.applying.union(*(unit.hidden for unit in self.view.units))

    @property
    def name(self) -> str:
        return dtype_name(self.half)

    @functools.cached_property
    def highest(self) -> float:
        return torch.finfo(self.half).max / HEADROOM

    @functools.cached_property
    def lowest(self) -> float:
        return torch.finfo(self.half).tiny

    @functools.cached_property
    def mask_floor(self) -> float:
        return torch.tensor(self.masks.floor * torch.finfo(self.half).min).to(self.half).item()

    def largest(self, op: Op) -> float:
        return self.ranges.largest.get(op, 0.0)

    def exposure(self, op: Op) -> float:
        """Returns the op's size as it compares with `highest`.

        A weight cannot grow, so it needs no headroom.
        """
        return self.largest(op) / (HEADROOM if op.source.kind in Kind.STORED else 1)
