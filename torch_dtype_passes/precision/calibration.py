"""The samples with their float32 answers, and the error against those."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ..compat.trees import tree_leaves
from ..fx.execution import tensors_in
from ..verification.measure import by_metric, count_not_finite, worst_error
from ..verification.samples import Call
from .options import Options


class Calibration:
    """The samples and their answers, kept in files so that only one is in memory at a time."""

    def __init__(
        self,
        as_call: Callable[[list[Any]], Any],
        as_result: Callable[[list[Any]], Any],
        options: Options,
        folder: str,
    ) -> None:
        """The two functions give flattened inputs and outputs their structure."""
        self._as_call, self._as_result, self._folder = as_call, as_result, Path(folder)
        self._half, self._metric = options.half, options.metric
        self.order: list[int] = []  # The samples' numbers, the hardest first.
        self.has_elements = False  # Whether any answer has something to compare.

    def add(self, call: Call, outputs: Sequence[Any]) -> None:
        # torch's own writer would report a full disk as a failed assertion.
        torch.save([tree_leaves(tuple(call)), list(outputs)], buffer := io.BytesIO())
        (self._folder / str(len(self.order))).write_bytes(buffer.getbuffer())
        self.has_elements |= any(value.numel() for value in tensors_in(outputs))
        self.order.append(len(self.order))

    def __iter__(self) -> Iterator[tuple[int, Call, list[Any]]]:
        for number in list(self.order):
            leaves, outputs = torch.load(self._folder / str(number), weights_only=True)
            yield number, Call(*self._as_call(leaves)), outputs

    def worst(self, error_on: Callable[[Call, list[Any]], float], goal: float = math.inf) -> float:
        """The largest error. It stops at the first sample beyond ``goal``."""
        worst = -math.inf
        for number, call, want in self:
            if (error := error_on(call, want)) > worst:
                worst = error
                self.order.insert(0, self.order.pop(self.order.index(number)))
            if error > goal:
                break
        return worst

    def error(self, got: Sequence[Any], want: Sequence[Any]) -> float:
        pairs = [pair for pair in zip(got, want, strict=True) if torch.is_tensor(pair[1])]
        if self._metric is None:
            return worst_error([ours for ours, _ in pairs], tensors_in(want), self._half)
        if any(count_not_finite(*pair) for pair in pairs):  # A metric may overlook them.
            return math.inf
        return by_metric(self._metric, self._as_result, got, want, like=want)
