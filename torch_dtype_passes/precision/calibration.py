"""The samples with their float32 answers, and the error against those."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ..compat.trees import tree_leaves
from ..fx.execution import tensors_in
from ..verification.measure import Metric, by_metric, count_not_finite, worst_error
from ..verification.samples import Call


class Calibration:
    """The samples and their answers, kept in files so that only one is in memory at a time."""

    def __init__(
        self, program: ExportedProgram, half: torch.dtype, metric: Metric | None, folder: str
    ) -> None:
        self._program, self._half, self.metric, self._folder = program, half, metric, Path(folder)
        self.order: list[int] = []  # The samples' numbers, the hardest first.

    def add(self, call: Call, outputs: Sequence[Any]) -> None:
        torch.save([tree_leaves(tuple(call)), list(outputs)], self._folder / str(len(self.order)))
        self.order.append(len(self.order))

    def __iter__(self) -> Iterator[tuple[int, Call, list[Any]]]:
        for number in list(self.order):
            leaves, outputs = torch.load(self._folder / str(number), weights_only=True)
            yield number, Call(*self._program.call_spec.in_spec.unflatten(leaves)), outputs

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
        if self.metric is None:
            return worst_error([ours for ours, _ in pairs], tensors_in(want), self._half)
        if any(count_not_finite(*pair) for pair in pairs):  # A metric may overlook them.
            return math.inf
        structure = self._program.call_spec.out_spec.unflatten
        return by_metric(self.metric, structure, got, want, like=want)


@contextlib.contextmanager
def calibration_for(
    program: ExportedProgram, half: torch.dtype, metric: Metric | None
) -> Iterator[Calibration]:
    with tempfile.TemporaryDirectory() as folder:
        yield Calibration(program, half, metric, folder)
