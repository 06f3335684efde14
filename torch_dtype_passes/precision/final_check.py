"""Runs a lowered graph with true half rounding, and on the runner."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from ..backends.default_session import default_session_failure
from ..backends.real.process import BackendError
from ..backends.target import backend_for
from ..errors import DtypeError
from ..exporter.call_record import CallRecord
from ..onnx.graphs import is_op, opset_of
from ..origin import Origin
from ..verification.cases import positions_in_onnx
from ..verification.checking import Checker
from ..verification.findings import Findings
from ..verification.protocols import Reference
from ..verification.real_backend import RealRunner, file_of, name_of_runner
from ..verification.samples import Call
from .calibration import Calibration
from .options import Options

# Only `verify` can follow the graph's choice among ties, its random numbers and its state.
_CHOOSES = """TopK ArgMax ArgMin Bernoulli Dropout Multinomial RandomNormal RandomNormalLike
RandomUniform RandomUniformLike""".split()
_DRAWS = 3


class FinalCheck:
    """A lowered ONNX graph, beside the reference that ``case_of`` gives for a sample."""

    def __init__(
        self,
        model: ir.Model,
        case_of: Callable[[Call], Reference],
        calibration: Calibration,
        options: Options,
        *,
        follows_choices: bool,
    ) -> None:
        self.model, self._case, self._calibration, self._options = (
            model,
            case_of,
            calibration,
            options,
        )
        backend = backend_for(options.target, opset_of(model))
        self._checker = Checker(
            model, None, backend, options.tolerance, options.metric, is_lowered=True
        )
        chooses = any(is_op(node, *_CHOOSES) for node in model.graph.all_nodes())
        has_state = bool((record := CallRecord.of_model(model)) and record.state)
        self._needs_verify = follows_choices and (chooses or has_state)
        self._is_simulated = True
        self.runner_error: float | None = None

    def error(self) -> float:
        """The worst on the samples. Raises if the graph cannot be run, or not compared."""
        run_file, tolerance = self._options.runner, self._options.tolerance
        try:
            error = self._simulated()
        except (DtypeError, ImportError):
            if run_file is None:
                raise
            error, self._is_simulated = 0.0, False
        if run_file is None or error > tolerance:  # A real backend may take long to load it.
            return error
        self._options.progress.step(f"Running it on {name_of_runner(run_file)}")
        with file_of(self.model, self.model) as path:
            runner = RealRunner(run_file, path, self.model)
            try:
                self.runner_error = self._worst(replace(self._checker, only_runner=runner))
            except BackendError as failure:
                raise DtypeError(
                    f"The runner {name_of_runner(run_file)!r} cannot run the lowered graph: "
                    f"{failure}. Pass the target that it has, or keep that op in float32."
                ) from failure
        return max(error, self.runner_error)

    def _simulated(self) -> float:
        error, tolerance = self._worst(self._checker), self._options.tolerance
        # Where a few channels decide the error, a search ends on a lucky draw of the noise.
        for draw in range(1, _DRAWS if self._checker.runner.has_noise else 0):
            if tolerance / 3 < error <= tolerance:
                again = functools.partial(self._checker.runner, draw=draw)
                error = max(error, self._worst(replace(self._checker, only_runner=again)))
        return error

    def _worst(self, checker: Checker) -> float:
        return self._calibration.worst(lambda *sample: self._error_on(checker, *sample))

    def require_loadable(self) -> None:
        """The simulation fuses nothing, so only a real session can tell."""
        if failure := default_session_failure(self.model, self._options.target.base):
            raise DtypeError(
                f"A default onnxruntime session would not load the lowered graph ({failure}). "
                "Keep the ops that it names in float32, with keep_float32=."
            )

    def culprit(self) -> Origin | None:
        """Where the graph first exceeds the tolerance on the hardest sample."""
        if not self._is_simulated:
            return None
        _, call, _ = next(iter(self._calibration))
        found = Findings(self._checker, self._checker.check(self._case(call))).first
        return Origin(found.op, found.module, found.source) if found else None

    def _error_on(self, checker: Checker, call: Call, want: list[Any]) -> float:
        case = self._case(call)
        if self._needs_verify:
            result = checker.check(case)
            if any(output.is_random for output in result.outputs):
                raise DtypeError(f"it draws other random numbers in {result.baseline.random[0]}")
            judged = result.outputs[-1:] if checker.metric else result.outputs
            return max(output.error for output in judged)
        runner, got = checker.only_runner or checker.runner, list(want)
        results = runner(*case.feeds(checker.inputs, None))
        for position, value in zip(positions_in_onnx(want, len(results)), results, strict=True):
            got[position] = value
        return self._calibration.error(got, want)
