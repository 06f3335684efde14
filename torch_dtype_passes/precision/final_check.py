"""Exports a lowered program and runs that graph with true half rounding."""

from typing import Any

from torch.export import ExportedProgram

from ..backends.target import backend_for
from ..errors import DtypeError
from ..onnx.graphs import is_op, opset_of
from ..origin import Origin
from ..verification.cases import Case, positions_in_onnx
from ..verification.checking import Checker
from ..verification.findings import Findings
from ..verification.samples import Call
from .calibration import Calibration
from .options import Options

# Only `verify` can follow the graph's choice among ties and its random numbers, at more cost.
_CHOOSES = """TopK ArgMax ArgMin Bernoulli Dropout Multinomial RandomNormal RandomNormalLike
RandomUniform RandomUniformLike""".split()


class FinalCheck:
    """The exported graph of a lowered program, beside the ``float32`` one that it must match."""

    def __init__(
        self,
        lowered: ExportedProgram,
        float32: ExportedProgram,
        calibration: Calibration,
        options: Options,
    ) -> None:
        self._float32, self._calibration = float32, calibration
        model = options.exporter(lowered, keeps_names=False).model
        backend = backend_for(options.exporter.target, opset_of(model))
        self._checker = Checker(
            model, None, backend, options.tolerance, calibration.metric, is_lowered=True
        )
        self._chooses = any(is_op(node, *_CHOOSES) for node in model.graph.all_nodes())

    def error(self) -> float:
        """The worst on the samples. Raises if the graph cannot be run, or not compared."""
        return self._calibration.worst(lambda call, want: self._error_on(self._case(call), want))

    def culprit(self) -> Origin | None:
        """Where the graph first exceeds the tolerance on the hardest sample."""
        _, call, _ = next(iter(self._calibration))
        found = Findings(self._checker, self._checker.check(self._case(call))).first
        return Origin(found.op, found.module, found.source) if found else None

    def _case(self, call: Call) -> Case:
        return Case(0, "a sample", self._float32, self._float32, call)

    def _error_on(self, case: Case, want: list[Any]) -> float:
        if self._chooses:
            result = self._checker.check(case)
            if any(output.is_random for output in result.outputs):
                raise DtypeError(f"it draws other random numbers in {result.baseline.random[0]}")
            judged = result.outputs[-1:] if self._checker.metric else result.outputs
            return max(output.error for output in judged)
        runner, got = self._checker.runner, list(want)
        results = runner(*case.feeds(runner.inputs, None))
        for position, value in zip(positions_in_onnx(want, len(results)), results, strict=True):
            got[position] = value
        return self._calibration.error(got, want)
