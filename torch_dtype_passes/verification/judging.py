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

from ..backends.strict_runner import Probe, StrictRunner
from ..errors import InputError
from ..fx.nodes import all_nodes, dtype_of
from ..onnx.backend import Backend
from ..onnx.graphs import TO_TORCH
from ..reports.verdict import Output
from ..rules.lattice import FLOATS, HALVES, name_of
from .baseline import Baseline, Checkpoint, narrowest, run_module
from .cases import Case, positions_in_onnx
from .choices import Choices
from .limits import Comparison, Expected, compare, compare_by
from .measure import Metric, as_real, by_metric
from .samples import misfit
from .sketches import Sketch, sketch


@dataclass(frozen=True)
class Trial:
    """What one sample showed. ``outputs`` are the graph's, and then the metric if there is one."""

    case: Case
    baseline: Baseline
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
class Judge:
    """A graph, and the terms on which it is judged."""

    model: ir.Model
    source: ExportedProgram | None  # What it was exported from, if that is known.
    backend: Backend | None
    tolerance: float | None
    metric: Metric | None
    is_lowered: bool
    rounds: Callable[[ir.Node], bool] = lambda node: True

    @functools.cached_property
    def runner(self) -> StrictRunner:
        return StrictRunner(self.model, self.backend, self.rounds)

    def run(self, case: Case, choices: Choices) -> tuple[list[torch.Tensor], dict[Probe, Sketch]]:
        seen: dict[Probe, Sketch] = {}

        def observe(probe: Probe, value: torch.Tensor) -> None:
            seen[probe] = sketch(value, probe.dtype)
            choices.note(probe, value)

        feeds = case.feeds(self.runner.inputs, self.source)
        try:
            self.runner.check_inputs(feeds)
        except InputError as error:  # A module takes more than its graph does.
            raise misfit(case.model, case.name, str(error)) from error
        results = self.runner.watch(feeds, observe)
        return results, {probe: seen[probe] for probe in self.runner.probes if probe in seen}

    def trial(self, case: Case) -> Trial:
        choices = Choices()
        results, sketches = self.run(case, choices)
        baseline = self.baseline(case, choices)
        return Trial(case, baseline, self.outputs(case, results, baseline), sketches)

    def baseline(self, case: Case, choices: Choices) -> Baseline:
        try:
            baseline = Baseline(case.program, case.call, choices)
        except (AssertionError, IndexError, RuntimeError) as error:
            raise InputError(
                f"The model itself fails on {case.name} ({error}). Give inputs that it accepts."
            ) from error
        if isinstance(case.model, torch.nn.Module) and not baseline.left_something_to_chance:
            own = run_module(case.model, case.call)  # The capture is not above suspicion either.
            baseline.eager = own if len(own) == len(baseline.eager) else baseline.eager
        return baseline

    def half_in_place_of_float32(self, case: Case) -> torch.dtype | None:
        """The dtype that the graph has on purpose where the model is float32."""
        taken = {TO_TORCH.get(value.dtype) for value in self.runner.inputs}
        inside = narrowest(*taken, *(probe.dtype for probe in self.runner.probes))
        if inside not in HALVES or _has_half(case.program):
            return None
        given = {TO_TORCH.get(value.dtype) for value in self.model.graph.outputs}
        has_half_interface = not HALVES.isdisjoint(taken & FLOATS or given)
        return inside if has_half_interface or self.is_lowered or self.tolerance else None

    def outputs(
        self, case: Case, results: Sequence[torch.Tensor], baseline: Baseline
    ) -> list[Output]:
        positions = positions_in_onnx(baseline.eager, len(results))
        if len(positions) != len(results):
            raise InputError(
                f"The model returns {len(positions)} tensors and the ONNX graph {len(results)}. "
                "Give the graph that was exported from this model."
            )
        half, names = self.half_in_place_of_float32(case), self.model.graph.outputs
        outputs = [
            self._output(str(value.name), got, position, baseline, half)
            for value, got, position in zip(names, results, positions, strict=True)
        ]
        if self.metric is None or any(output.mismatch for output in outputs):
            return outputs
        got = list(baseline.eager)
        for position, result in zip(positions, results, strict=True):
            got[position] = result
        measure = functools.partial(
            by_metric, self.metric, case.program, want=baseline.reference, like=baseline.eager
        )
        noise = functools.partial(baseline.with_noise, half)
        found = compare_by(measure, got, baseline.eager, noise, self.tolerance)
        return [*outputs, Output("metric", found.ok, found.error, found.eager_error, found.limit)]

    def _output(
        self, name: str, got: torch.Tensor, position: int, baseline: Baseline, half: Any
    ) -> Output:
        def picked(runs: Iterable[list[Any]]) -> Iterator[torch.Tensor]:
            return (_as_tensor(outputs[position], got) for outputs in runs)

        eager, reference = picked([baseline.eager, baseline.reference])
        is_narrowed = half is not None and got.dtype in HALVES and eager.dtype == torch.float32
        if got.shape != eager.shape or not (got.dtype == eager.dtype or is_narrowed):
            mismatch = f"is {_describe(got)}, but eager returns {_describe(eager)}"
            return Output(name, False, math.inf, 0.0, self.tolerance or 0.0, mismatch)
        history = baseline.histories[position]
        if history.random:
            ok = bool(got.isfinite().all() or not eager.isfinite().all())
            return Output(name, ok, 0.0 if ok else math.inf, 0.0, 0.0, is_random=True)
        expected = Expected(
            eager,
            reference if reference.shape == eager.shape else eager,
            narrowest(history.computed_in, eager.dtype, half),
            lambda: picked(baseline.with_noise(half)),
            lambda: picked(baseline.nearby),
        )
        # Under a metric an output's own error is only shown.
        found = compare(got, expected, math.inf if self.metric else self.tolerance)
        # A graph that meets a given tolerance has mended what is broken in eager.
        is_broken = found.eager_is_broken and self.tolerance is None
        numbers = found.error, found.eager_error, found.limit
        return Output(
            name, found.ok and not is_broken, *numbers, eager_is_broken=found.eager_is_broken
        )

    def compare_inside(self, half: Any, values: torch.Tensor, to: Checkpoint) -> Comparison:
        expected = Expected(to.eager, to.reference, narrowest(to.computed_in, half))
        found = compare(values, expected, None)
        if half is not None and self.tolerance is not None and self.metric is None:
            return dataclasses.replace(found, limit=self.tolerance)
        return found


def _has_half(program: ExportedProgram) -> bool:
    return any(dtype_of(node) in HALVES for node in all_nodes(program.graph_module))


def _as_tensor(value: Any, like: torch.Tensor) -> torch.Tensor:
    return as_real(value) if torch.is_tensor(value) else torch.tensor(value, dtype=like.dtype)


def _describe(tensor: torch.Tensor) -> str:
    return f"{name_of(tensor.dtype)}{list(tensor.shape)}"
