"""Runs a model that feeds its state back in a loop over the samples, and finds what drifts."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch

from ...formats.lowering_record import Trial
from ...metrics.error import is_an_answer
from ...metrics.sketches import subsample
from ...runtime.errors import RunError
from ...runtime.interpreter import run_unchanged
from ..analysis import Analysis
from ..calibration import Calibration
from ..simulation import Simulation
from ..view.kinds import Kind
from ..view.ops import Op, downstream, upstream
from .state import fed_back
from .trials import is_a_cure, trial_of

_BUDGET = 4e11  # The multiplications of one run of the stream.
_FEWEST_STEPS, _MOST_STEPS = 16, 512
_PARTS = 4  # Each part of the stream is judged by itself, so that a good start hides no drift.
_WHY = "the state that it carries would drift over a stream"

_Step = Callable[[list[torch.Tensor]], list[torch.Tensor] | None]


class Stream:
    """The samples in their order, again and again, each with the state that the last one left.

    Attributes:
        state: For the position of each input that is fed back, that of its next value.
    """

    def __init__(
        self, analysis: Analysis, calibration: Calibration, simulation: Simulation, limit: float
    ) -> None:
        self._simulation = simulation
        self._analysis, self._calibration, self._limit = analysis, calibration, limit
        self._graph = analysis.source.reference.model.graph
        self.state = fed_back(
            self._graph, [calibration[i] for i in range(min(len(calibration), 2))]
        )
        self.results: list[Trial] = []

    def faults(self, lowered: set[Op]) -> dict[Op, str]:
        """Returns the groups to widen, and why. If there are none, ``results`` are final."""
        regions = list(self._regions())
        if not regions or len(self._answers) < _PARTS:
            return {}

        def error_with(halves: set[Op]) -> float:
            steps = self._run(functools.partial(self._simulation.outputs, halves))
            return self._error(list(itertools.islice(steps, len(self._answers))))

        error = error_with(lowered)
        self.results = [trial_of(f"a stream of {len(self._answers)} steps", error, self._limit)]
        best, least = frozenset[Op](), error
        for region in dict.fromkeys(frozenset(region & lowered) for region in regions):
            if least <= self._limit:
                break
            if region and is_a_cure(least, cured := error_with(lowered - region), self._limit):
                best, least = region, cured
        return dict.fromkeys(best, _WHY)

    def _regions(self) -> Iterator[set[Op]]:
        """Yields ever larger sets of groups, of which the first only carries the state.

        A cache that is only written to rounds each value once, and has none.
        """
        if not self.state:
            return
        op_at, group_of = self._analysis.source.view.op_at, self._analysis.groups.group_of
        starts = [op_at[self._graph.inputs[i]] for i in self.state]
        ends = (op_at[self._graph.outputs[j]] for j in self.state.values())
        sources = upstream(ends, until=Kind.SIZE)
        paths = {start: downstream([start]) & sources for start in starts}
        starts = [start for start in starts if any(map(_rounds, paths[start]))]
        if not starts:
            return
        carrying = downstream(starts, until=Kind.PRODUCT) & sources
        gates = upstream(carrying, until=Kind.CONTRACTION | Kind.SIZE)
        for region in (gates, gates.union(*(paths[start] for start in starts)), sources):
            yield {group_of[op] for op in region}

    @functools.cached_property
    def _answers(self) -> list[list[torch.Tensor]]:
        """The float32 stream, as far as the model takes it and stays finite."""

        def step(feeds: list[torch.Tensor]) -> list[torch.Tensor] | None:
            try:
                outputs = self._analysis.source.reference.run(feeds, run_unchanged)
            except RunError:  # A counter has outgrown its table.
                return None
            return outputs if is_an_answer(outputs) else None

        affordable = int(_BUDGET / self._analysis.cost_of_a_run)
        steps = min(max(affordable, _FEWEST_STEPS), _MOST_STEPS)
        return list(itertools.islice(self._run(step), steps))

    def _run(self, step: _Step) -> Iterator[list[torch.Tensor]]:
        """Yields some elements of each step's outputs. It skips samples of another batch size."""
        state = {i: self._calibration[0].feeds[i] for i in self.state}
        each = (self._calibration[number].feeds for number in range(len(self._calibration)))
        fitting = (feeds for feeds in each if all(feeds[i].shape == state[i].shape for i in state))
        for feeds in itertools.cycle(fitting):
            if not (outputs := step([state.get(i, x) for i, x in enumerate(feeds)])):
                return
            state = {i: outputs[j] for i, j in self.state.items()}
            yield list(map(subsample, outputs))

    def _error(self, steps: list[list[torch.Tensor]]) -> float:
        if len(steps) < len(self._answers):
            return math.inf
        length = math.ceil(len(steps) / _PARTS)

        def joined(run: list[list[torch.Tensor]], start: int) -> list[torch.Tensor]:
            return [torch.cat(output) for output in zip(*run[start : start + length], strict=True)]

        return max(
            self._calibration.error_between(joined(steps, start), joined(self._answers, start))
            for start in range(0, len(steps), length)
        )


def _rounds(op: Op) -> bool:
    return op.is_float and op.kind not in Kind.EXACT | Kind.SOURCE | Kind.CONTROL
