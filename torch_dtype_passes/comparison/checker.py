"""Runs one graph on one sample, and judges its outputs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from ..compat.tracing_lock import graph_work
from ..errors import InputError
from ..metrics.error import Metric, as_real, by_metric
from ..metrics.flaws import beyond_rounding_flips, not_finite, unlike_its_distribution
from ..metrics.limits import ROUNDING, Comparison, Expected, compare, compare_by
from ..metrics.sketches import Sketch, sketch
from ..onnx.graph.nodes import MOVES_VALUES, ONNX_HALVES, TO_TORCH, DataType, is_op, values_read
from ..onnx.graph.probabilities import is_a_probability
from ..onnx.legalization.backend import Backend
from ..onnx.passes.inline_functions import InlineFunctions
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..reports.verdict import Output
from ..rules.lattice import FLOATS, HALVES, dtype_name, narrowest
from ..runtime.feeds import Runner, checked_feeds, fed_inputs
from ..runtime.strict_runner import Probe, StrictRunner
from .baseline import Baseline, Checkpoint, Reference
from .choices import Choices
from .output_order import pair_outputs


@dataclass(frozen=True)
class SampleResult:
    """What one sample showed. ``outputs`` are the graph's, and then the metric if there is one."""

    case: Reference
    baseline: Baseline
    positions: list[int]  # Of the graph's outputs, among the baseline's.
    outputs: list[Output]
    sketches: dict[Probe, Sketch]
    runner_failure: str | None = None

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    @property
    def badness(self) -> tuple[bool, float]:
        errors = ((max(o.error, o.runner_error or 0), o.limit) for o in self.outputs)
        return not self.ok, max((e / max(limit, 1e-30) for e, limit in errors if e), default=0.0)


@dataclass(frozen=True)
class Checker:
    """Compares one graph with a reference, at a tolerance or under a metric."""

    model: ir.Model
    source: ExportedProgram | None  # What it was exported from, if that is known.
    backend: Backend | None
    tolerance: float | None
    metric: Metric | None
    is_lowered: bool
    rounds: Callable[[ir.Node], bool] = lambda node: True
    only_runner: Runner | None = None  # Takes the place of a simulation that cannot run the graph.

    @property
    def inputs(self) -> list[ir.Value]:
        return fed_inputs(self.model)

    @functools.cached_property
    def runner(self) -> StrictRunner:
        return StrictRunner(self.model, self.backend, self.rounds)

    def run(
        self, case: Reference, choices: Choices
    ) -> tuple[list[torch.Tensor], dict[Probe, Sketch]]:
        seen: dict[Probe, Sketch] = {}

        def observe(probe: Probe, value: torch.Tensor) -> None:
            seen[probe] = sketch(value, probe.dtype)
            choices.note(probe, value)

        feeds = self._feeds(case)
        results = self.runner.watch(feeds, observe)
        return results, {probe: seen[probe] for probe in self.runner.probes if probe in seen}

    def _feeds(self, case: Reference) -> list[torch.Tensor]:
        feeds = case.feeds(self.inputs, self.source)
        try:
            return checked_feeds(self.inputs, feeds)
        except InputError as error:  # A module takes more than its graph does.
            raise case.misfit(str(error)) from error

    def check(self, case: Reference) -> SampleResult:
        if self.only_runner is None:
            results, sketches = self.run(case, choices := Choices())
        else:
            results, sketches = self.only_runner(*self._feeds(case)), {}
            choices = Choices.shown_by(results)
        baseline = case.baseline(choices)
        positions = self.positions(results, baseline)
        outputs = self.outputs(case, results, baseline, positions)
        return SampleResult(case, baseline, positions, outputs, sketches)

    def positions(self, results: Sequence[torch.Tensor], baseline: Baseline) -> list[int]:
        names = [str(value.name) for value in self.model.graph.outputs]
        ours, theirs = (len(values) - len(baseline.state) for values in (names, baseline.eager))
        own = pair_outputs(names[:ours], results[:ours], baseline.eager[:theirs], baseline.paths)
        return [*own, *range(theirs, len(baseline.eager))]

    @functools.cached_property
    def _dtypes_inside(self) -> set[torch.dtype | None]:
        if self.only_runner is None:
            return {probe.dtype for probe in self.runner.probes}
        nodes = self.model.graph.all_nodes()
        return {TO_TORCH.get(value.dtype) for node in nodes for value in values_read(node)}

    def half_in_place_of_float32(self, case: Reference) -> torch.dtype | None:
        """Returns the dtype that the graph has on purpose where the model is float32."""
        taken = {TO_TORCH.get(value.dtype) for value in self.inputs}
        inside = narrowest(*taken, *self._dtypes_inside)
        if inside not in HALVES or case.has_half:
            return None
        given = {TO_TORCH.get(value.dtype) for value in self.model.graph.outputs}
        has_half_interface = not HALVES.isdisjoint(taken & FLOATS or given)
        is_meant = has_half_interface or self.is_lowered or self.tolerance
        return inside if is_meant or self._is_mostly_half else None

    @functools.cached_property
    def _is_mostly_half(self) -> bool:
        return _is_mostly_half(self.model)

    def outputs(
        self,
        case: Reference,
        results: Sequence[torch.Tensor],
        baseline: Baseline,
        positions: Sequence[int],
    ) -> list[Output]:
        half, names = self.half_in_place_of_float32(case), self.model.graph.outputs
        outputs = [
            self._output(value, got, position, baseline, half)
            for value, got, position in zip(names, results, positions, strict=True)
        ]
        if self.metric is None or any(output.mismatch for output in outputs):
            return outputs
        got = list(baseline.eager)
        for position, result in zip(positions, results, strict=True):
            got[position] = result
        measure = functools.partial(
            by_metric, self.metric, baseline.structure, want=baseline.reference, like=baseline.eager
        )
        noise = functools.partial(baseline.with_noise, half)
        found = compare_by(measure, got, baseline.eager, noise, self.tolerance)
        return [*outputs, Output("metric", found.ok, found.error, found.eager_error, found.limit)]

    def _output(
        self, value: ir.Value, got: torch.Tensor, position: int, baseline: Baseline, half: Any
    ) -> Output:
        name = str(value.name)

        def picked(runs: Iterable[list[Any]]) -> Iterator[torch.Tensor]:
            return (_as_tensor(outputs[position], got) for outputs in runs)

        eager, reference = picked([baseline.eager, baseline.reference])
        is_narrowed = half is not None and got.dtype in HALVES and eager.dtype == torch.float32
        if got.shape != eager.shape or not (got.dtype == eager.dtype or is_narrowed):
            mismatch = f"is {_describe(got)}, but eager returns {_describe(eager)}"
            return Output(name, False, math.inf, 0.0, self.tolerance or 0.0, mismatch)
        history = baseline.histories[position]
        if history.random:
            if eager.isfinite().all() and not got.isfinite().all():
                return Output(name, False, math.inf, 0.0, 0.0, is_random=True)
            flaw = unlike_its_distribution(got, picked(baseline.redrawn()), baseline.fewest_drawn)
            return Output(name, not flaw, 0.0, 0.0, 0.0, is_random=True, flaw=flaw)
        reference = reference if reference.shape == eager.shape else eager
        computed_in = narrowest(history.computed_in, eager.dtype, half)
        runs = lambda: picked(baseline.with_noise(half)), lambda: picked(baseline.nearby())
        # Under a metric an output's own error is only shown.
        tolerance = math.inf if self.metric else self.tolerance
        expected = Expected(eager, reference, computed_in, *runs, is_a_probability(value))
        found = compare(got, expected, tolerance)
        if not found.ok:
            flaw = None
        elif got.is_floating_point():
            flaw = not_finite(got, reference)
        else:
            perturbed_runs = baseline.perturbed_runs(
                max(min(tolerance or 0, 1), ROUNDING[computed_in]), half
            )
            flaw = beyond_rounding_flips(got, eager, reference, picked(perturbed_runs))
        # A graph that meets a given tolerance has mended what is broken in eager.
        ok = found.ok and not flaw and not (found.eager_is_broken and self.tolerance is None)
        numbers = found.error, found.eager_error, found.limit
        return Output(name, ok, *numbers, eager_is_broken=found.eager_is_broken, flaw=flaw)

    def compare_inside(self, half: Any, values: torch.Tensor, to: Checkpoint) -> Comparison:
        expected = Expected(to.eager, to.reference, narrowest(to.computed_in, half))
        found = compare(values, expected, None)
        if half is not None and self.tolerance is not None and self.metric is None:
            return dataclasses.replace(found, limit=self.tolerance)
        return found


def _as_tensor(value: Any, like: torch.Tensor) -> torch.Tensor:
    return as_real(value) if torch.is_tensor(value) else torch.tensor(value, dtype=like.dtype)


def _describe(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


@graph_work()
def _is_mostly_half(model: ir.Model) -> bool:
    """Whether most of its weights or most of its arithmetic are, which no stray cast does."""
    model = model.clone()
    InlineFunctions()(model)
    SettleDtypes()(model)
    stored = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    weights = [
        (tensor.dtype, tensor.size) for tensor in stored if tensor is not None and tensor.size > 1
    ]
    idle = MOVES_VALUES | {"Cast", "Constant"}
    ops = [(n.outputs[0].dtype, 1) for n in model.graph.all_nodes() if not is_op(n, *idle)]
    return any(
        sum(count * ((dtype in ONNX_HALVES) - (dtype == DataType.FLOAT)) for dtype, count in group)
        > 0
        for group in (weights, ops)
    )
