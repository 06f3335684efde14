"""Checks one sample after another, in the simulation and on a runner, and keeps the worst."""

import dataclasses
import functools
import math
from typing import Any

import torch

from ..comparison.baseline import Reference
from ..comparison.checker import Checker, SampleResult
from ..comparison.choices import Choices
from ..errors import DtypeError
from ..runtime.errors import RunError
from ..runtime.feeds import Runner
from ..runtime.rejection import Rejection

_KEPT_FAILURES = 8  # The remedy is tried on this many of the failing samples.


class Tally:
    """Collects the results of all samples.

    Where the simulation cannot run the graph, a runner judges it alone.

    Attributes:
        not_simulated: Why that was so, if it was.
        compared: The positions of the outputs for which some sample had a finite reference.
    """

    def __init__(self, checker: Checker, runner: Runner | None) -> None:
        self.checker, self._runner = checker, runner
        self.worst: list[SampleResult] = []
        self.count = self.failed = 0
        self.not_simulated: str | None = None
        self.compared: set[int] = set()

    def add(self, case: Reference) -> Rejection | None:
        """Returns what went wrong, if the graph gives no outputs."""
        try:
            result = self._check(case)
        except RunError as error:
            return Rejection("crash", error.node, f"On {case.name}: {error.reason}")
        if self._runner:
            result = _with_runner(result, self.checker, self._runner)
        references = enumerate(result.baseline.reference[i] for i in result.positions)
        self.compared.update(i for i, want in references if torch.as_tensor(want).isfinite().any())
        self.count, self.failed = self.count + 1, self.failed + (not result.ok)
        self.worst = sorted([*self.worst, result], key=lambda kept: kept.badness, reverse=True)
        del self.worst[max(1, min(self.failed, _KEPT_FAILURES)) :]
        return None

    def _check(self, case: Reference) -> SampleResult:
        crash = None
        if self.not_simulated is None:
            try:
                return self.checker.check(case)
            except (DtypeError, ImportError) as error:
                if self._runner is None:
                    raise
                crash = error if isinstance(error, RunError) else None
                self.not_simulated = str(error).partition(". ")[0].rstrip(".")
        alone = functools.partial(self._run_alone, crash)
        self.checker = dataclasses.replace(self.checker, only_runner=alone)
        return self.checker.check(case)

    def _run_alone(self, crash: RunError | None, *inputs: Any) -> list[torch.Tensor]:
        assert self._runner is not None
        try:
            return self._runner(*inputs)
        except Exception as error:  # Whatever the backend raises is a finding about the graph.
            raise crash or RunError(None, f"the runner fails: {error}") from error


def _with_runner(result: SampleResult, checker: Checker, runner: Runner) -> SampleResult:
    """Returns the result, with the runner's error beside each output's."""
    case = result.case
    if checker.only_runner is not None:
        outputs = [dataclasses.replace(o, runner_error=o.error) for o in result.outputs]
        return dataclasses.replace(result, outputs=outputs)
    feeds = case.feeds(checker.inputs, checker.source)
    try:
        results = runner(*feeds)
    except Exception as error:  # Whatever the backend raises is a finding about the graph.
        failed = [dataclasses.replace(o, ok=False, runner_error=math.inf) for o in result.outputs]
        failure = f"{type(error).__name__}: {' '.join(str(error).split()):.500}"
        return dataclasses.replace(result, outputs=failed, runner_failure=failure)

    baseline = result.baseline
    if baseline.has_choices:
        baseline = case.baseline(Choices.shown_by(results))
    theirs = checker.outputs(case, results, baseline, result.positions)
    outputs = [
        dataclasses.replace(
            ours,
            ok=ours.ok and real.ok,
            runner_error=real.error,
            limit=max(ours.limit, real.limit) if ours.ok else ours.limit,
        )
        for ours, real in zip(result.outputs, theirs, strict=False)
    ]
    faults = [f"its output {o.name} {o.mismatch or o.flaw}" for o in theirs if o.mismatch or o.flaw]
    return dataclasses.replace(result, outputs=outputs, runner_failure="; ".join(faults) or None)
