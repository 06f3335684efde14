"""The range of each value on the samples."""

from dataclasses import dataclass, field

import torch

from ..metrics.sketches import extremes
from .view.kinds import Kind
from .view.ops import Op

_MAY_BE_WHOLE = Kind.INPUT | Kind.CONSTANT | Kind.CAST | Kind.ROUND


@dataclass
class Ranges:
    """What the samples showed. An op in a branch that no sample took is in none of these.

    Attributes:
        largest: The largest finite magnitude of each float32 result.
        scores: The same for the scores of each attention, which are no op's result.
        whole: The inputs, constants, casts and roundings that held only whole numbers.
        fully_masked: The softmaxes that had a row with every score masked.
        averages: For a matmul over a dynamic axis, whether a factor always summed to 1.
        growing: The ops whose result doubled when a sample was given twice over.
    """

    largest: dict[Op, float] = field(default_factory=dict)
    scores: dict[Op, float] = field(default_factory=dict)
    whole: set[Op] = field(default_factory=set)
    fully_masked: set[Op] = field(default_factory=set)
    averages: dict[Op, bool] = field(default_factory=dict)
    growing: set[Op] = field(default_factory=set)

    def note_product(self, op: Op, factors: list[tuple[torch.Tensor, list[int]]]) -> None:
        """Notes whether a factor sums to 1 over its given axes, as an alignment does."""
        if len(factors) > 1 and all(x.numel() for x, _ in factors):
            summed = ((x, axes) for x, axes in factors if any(x.shape[a] > 1 for a in axes))
            is_average = any(abs(x.abs().sum(axes).max().item() - 1) < 1e-4 for x, axes in summed)
            self.averages[op] = self.averages.get(op, True) and is_average

    def note(self, op: Op, results: list[torch.Tensor]) -> None:
        floats = [result for result in results if result.dtype == torch.float32]
        if floats and op.kind in _MAY_BE_WHOLE and (op in self.whole or op not in self.largest):
            is_whole = not any(result.frac().any() for result in floats)
            (self.whole.add if is_whole else self.whole.discard)(op)
        self.largest[op] = max([self.largest.get(op, 0.0), *map(largest_of, floats)])


def largest_of(values: torch.Tensor) -> float:
    return max(map(abs, extremes(values)))
