"""Estimates how much of the output's squared error each half op causes, for ranking the ops.

A program's backward pass weighs each op's own rounding error in one run. A file has none, and is
ranked by runs in which only a stretch of its ops is half, which is coarser.
"""

import collections
import contextlib
import functools
import heapq
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from ..formats.plan import OpId
from ..metrics.error import relative_l2
from ..metrics.sketches import subsample
from ..onnx.graph.nodes import tensor_view
from ..rules.mask_values import FILL_SIZE
from ..runtime.errors import RunError
from ..runtime.single_nodes import Run
from .analysis import Analysis
from .calibration import Calibration, Sample
from .simulation import Simulation
from .view.kinds import Kind
from .view.ops import Op

# A file's search may spend this many multiplications on ranking, and as many on trying ops again.
_BUDGET = 4e10
_MOST_RETRIES = 24


class SimulatedPredictor:
    """The search's `Predictor`. ``options`` are those of `Simulation`."""

    def __init__(self, analysis: Analysis, calibration: Calibration, **options: Any) -> None:
        self.simulation = Simulation(analysis, calibration, **options)
        self._source, self._groups, self._calibration = (
            analysis.source,
            analysis.groups,
            calibration,
        )
        self._half, self._unmeasured = analysis.facts.half, analysis.facts.unmeasured
        affordable = _BUDGET / analysis.cost_of_a_run
        self._ranking_runs = int(min(max(affordable, 8), 64))
        self.retries = int(min(max(affordable / 2, 2), _MOST_RETRIES))
        if self._source.has_eager:  # Its ranking takes only one run.
            self.retries = _MOST_RETRIES

    def error(self, lowered: Collection[Op], goal: float) -> float:
        return self.simulation.error(lowered, goal)

    def harm(self, lowered: Collection[Op]) -> dict[Op, float]:
        sample = self._calibration.hardest
        gradients = self._source.gradients(sample.arguments)
        own, weighted = self.own_errors(sample.feeds, lowered, gradients)
        if gradients is None:
            return self._by_stretches(sample, own)
        # The second term orders the ops that no gradient reaches, as those before an argmax.
        return {group: weighted[group] + 1e-3 * own[group] for group in lowered}

    def own_errors(
        self,
        feeds: Sequence[torch.Tensor],
        lowered: Collection[Op],
        gradients: Mapping[OpId, torch.Tensor] | None = None,
    ) -> tuple[dict[Op, float], dict[Op, float]]:
        """Returns each group's squared error on exact operands: plain, and times the gradient."""
        groups, view = self._groups, self._source.view
        own, weighted = dict.fromkeys(lowered, 0.0), dict.fromkeys(lowered, 0.0)
        halves = {group: groups.candidates_in([group]) for group in lowered}
        inner: dict[Op, dict[ir.Value | None, Any]] = collections.defaultdict(dict)

        def step(node: ir.Node, operands: list[Any], run: Run) -> list[Any]:
            exact, op = run(operands), view.op_at[node.outputs[0]]
            group = groups.group_of[op]
            only_moves = group.kind in Kind.MOVE | Kind.JOIN and not group.is_layer
            # A stretch shares its harm by these errors, and a move only repeats its neighbour's.
            if op not in halves.get(group, ()) or (only_moves and not gradients):
                return exact
            given = [inner[group].get(v, x) for v, x in zip(node.inputs, operands, strict=True)]
            results = self.simulation.step(halves[group], node, given, run, others=False)
            if not groups.is_result(op):
                inner[group].update(zip(node.outputs, results, strict=True))
                return exact
            del inner[group]
            got, want = tensor_view(results[0]), tensor_view(exact[0])
            is_alike, error = got.shape == want.shape, 1.0
            if is_alike and op in self._unmeasured:  # A mask or an overflow is no error there.
                got, want = (torch.where(want.abs() < FILL_SIZE, x, 0) for x in (got, want))
            if is_alike:
                error = min(relative_l2(subsample(got), subsample(want), self._half), 1.0)
            own[group] = max(own[group], error**2)
            gradient = (gradients or {}).get(groups.ids[group])
            if not (is_alike and want.is_floating_point()):  # A decision flipped.
                weighted[group] += error**2
            elif gradient is not None and gradient.shape == want.shape:
                effect = (gradient.cpu() * (got - want)).nan_to_num(0, 0, 0)
                weighted[group] += effect.double().square().sum().item()
            return exact

        self._source.reference.run(feeds, step)
        return own, weighted

    def _by_stretches(self, sample: Sample, own: Mapping[Op, float]) -> dict[Op, float]:
        """Halves the most harmful stretch again and again. Its ops share it by their own errors."""

        def measured(stretch: list[Op]) -> tuple[float, int, list[Op]]:
            halves, error = self._groups.candidates_in(stretch), 1.0
            with contextlib.suppress(RunError):
                step = functools.partial(self.simulation.step, halves, others=False)
                outputs = self._source.reference.run(sample.feeds, step)
                error = self._calibration.error_between(outputs, sample.outputs)
            return -(min(error, 1.0) ** 2), next(count), stretch

        ops, count = [op for op in self._groups.candidates if own.get(op)], itertools.count()
        size = math.ceil(len(ops) / (self._ranking_runs // 2)) or 1
        heap = sorted(measured(ops[start : start + size]) for start in range(0, len(ops), size))
        single = []
        for _ in range(self._ranking_runs // 4):
            while heap and len(heap[0][2]) == 1:
                single.append(heapq.heappop(heap))
            if heap:
                *_, stretch = heapq.heappop(heap)
                for part in (stretch[: len(stretch) // 2], stretch[len(stretch) // 2 :]):
                    heapq.heappush(heap, measured(part))
        harm = dict.fromkeys(own, 0.0)
        for negative, _, stretch in (*single, *heap):
            total = sum(own[op] for op in stretch)
            harm |= {op: -negative * own[op] / total for op in stretch}
        return harm
