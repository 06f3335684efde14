"""Exports a lowered program and runs that graph with true half rounding."""

import math
from collections.abc import Mapping
from typing import Any

from torch.export import ExportedProgram

from ..backends.target import Target, backend_for
from ..errors import DtypeError
from ..exporter.exporting import export
from ..onnx.graphs import is_op, opset_of
from ..origin import Origin
from ..verification.cases import Case, positions_in_onnx
from ..verification.findings import Findings
from ..verification.judging import Judge
from ..verification.samples import Call
from .calibration import Calibration

# Only `verify` can follow the graph's choice among ties and its random numbers, at more cost.
_CHOOSES = """TopK ArgMax ArgMin Bernoulli Dropout Multinomial RandomNormal RandomNormalLike
RandomUniform RandomUniformLike""".split()


class FinalCheck:
    """``float32`` is the program that the lowered one must match."""

    def __init__(
        self,
        lowered: ExportedProgram,
        float32: ExportedProgram,
        calibration: Calibration,
        tolerance: float,
        target: Target,
        options: Mapping[str, Any],
    ) -> None:
        self._float32, self._calibration = float32, calibration
        model = export(lowered, target=target, **options).model
        backend = backend_for(target, opset_of(model))
        self._judge = Judge(model, None, backend, tolerance, calibration.metric, is_lowered=True)
        self._chooses = any(is_op(node, *_CHOOSES) for node in model.graph.all_nodes())

    def error(self) -> float:
        """The worst on the samples. Raises if the graph cannot be run, or not compared."""
        worst = -math.inf
        for number, call, want in self._calibration:
            if (error := self._error_on(self._case(call), want)) > worst:
                worst = error
                self._calibration.put_first(number)
        return worst

    def culprit(self) -> Origin | None:
        """Where the graph first exceeds the tolerance on the hardest sample."""
        _, call, _ = next(iter(self._calibration))
        found = Findings(self._judge, self._judge.trial(self._case(call))).first
        return Origin(found.op, found.module, found.source) if found else None

    def _case(self, call: Call) -> Case:
        return Case(0, "a sample", self._float32, self._float32, call)

    def _error_on(self, case: Case, want: list[Any]) -> float:
        if self._chooses:
            trial = self._judge.trial(case)
            if any(output.is_random for output in trial.outputs):
                raise DtypeError(f"it draws other random numbers in {trial.baseline.random[0]}")
            judged = trial.outputs[-1:] if self._judge.metric else trial.outputs
            return max(output.error for output in judged)
        runner, got = self._judge.runner, list(want)
        results = runner(*case.feeds(runner.inputs, None))
        for position, result in zip(positions_in_onnx(want, len(results)), results, strict=True):
            got[position] = result
        return self._calibration.error(got, want)
