"""The calibration samples with their float32 answers, and the error against those."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..comparison.program.cases import positions_in_onnx
from ..fx.interpreter import tensors_in
from ..metrics.error import by_metric, count_not_finite, error_of, worst_error
from ..onnx.graph.probabilities import is_a_probability
from .options import Options
from .sources.source import Source


class Sample(NamedTuple):
    """One calibration sample. For an ONNX file, the last two fields repeat the first two.

    Attributes:
        feeds: The inputs of the float32 graph.
        outputs: What that graph gives for them.
        arguments: The model's own arguments, flattened.
        answer: The model's own result, flattened. It may hold constants that the graph lacks.
    """

    feeds: list[torch.Tensor]
    outputs: list[torch.Tensor]
    arguments: list[Any]
    answer: list[Any]


class Calibration:
    """Keeps the samples in files, so that only one is in memory at a time."""

    def __init__(self, source: Source, options: Options, folder: str) -> None:
        self._as_result, self._states, self._folder = source.as_result, source.states, Path(folder)
        self._probabilities = list(map(is_a_probability, source.reference.model.graph.outputs))
        self._half, self._metric = options.half, options.metric
        self._order: list[int] = []  # The samples' numbers, the hardest first.
        self.has_elements = False  # Whether any answer has something to compare.

    def add(self, sample: Sample) -> None:
        # torch's own writer would report a full disk as a failed assertion.
        torch.save(list(sample), buffer := io.BytesIO())
        (self._folder / str(len(self._order))).write_bytes(buffer.getbuffer())
        self.has_elements |= any(value.numel() for value in tensors_in(sample.answer))
        self._order.append(len(self._order))

    def __iter__(self) -> Iterator[tuple[int, Sample]]:
        return ((number, self[number]) for number in list(self._order))

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, number: int) -> Sample:
        return Sample(*torch.load(self._folder / str(number), weights_only=True))

    @property
    def hardest(self) -> Sample:
        return next(iter(self))[1]

    def worst(self, error_on: Callable[[Sample], float], goal: float = math.inf) -> float:
        """Returns the largest error. It stops at the first sample that is beyond ``goal``."""
        worst = -math.inf
        for number, sample in self:
            if (error := error_on(sample)) > worst:
                worst = error
                self._order.insert(0, self._order.pop(self._order.index(number)))
            if error > goal:
                break
        return worst

    def error_against_graph(self, outputs: Sequence[torch.Tensor], sample: Sample) -> float:
        """Compares with the float32 graph, for a search.

        Only rounding sets the two apart, and no random number or tie does.
        """
        return self._error(outputs, self._placed(sample.outputs, sample), sample)

    def error_against_answer(self, outputs: Sequence[torch.Tensor], sample: Sample) -> float:
        return self._error(outputs, sample.answer, sample)

    def error_between(self, got: Sequence[torch.Tensor], want: Sequence[torch.Tensor]) -> float:
        """Compares two runs of the graph by the default error, whatever the user's metric."""
        return worst_error(got, want, self._half, self._probabilities)

    def _placed(self, outputs: Sequence[Any], sample: Sample) -> list[Any]:
        """Puts a graph's outputs in their places in the answer, and its state after them."""
        placed, own = list(sample.answer), len(outputs) - self._states
        for position, value in zip(positions_in_onnx(placed, own), outputs[:own], strict=True):
            placed[position] = value
        return [*placed, *outputs[own:]]

    def _error(self, outputs: Sequence[torch.Tensor], want: list[Any], sample: Sample) -> float:
        got = self._placed(outputs, sample)
        each = zip(got, want, self._placed(self._probabilities, sample), strict=True)
        tensors = [(a, b, flag is True) for a, b, flag in each if torch.is_tensor(b)]
        if self._metric is None:
            return max((error_of(a, b, self._half, flag) for a, b, flag in tensors), default=0.0)
        if any(count_not_finite(a, b) for a, b, _ in tensors):  # A metric may overlook them.
            return math.inf
        return by_metric(self._metric, self._as_result, got, want, like=sample.answer)
