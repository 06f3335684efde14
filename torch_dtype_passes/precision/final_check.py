"""Runs a lowered graph with true half rounding, and on the runner."""

import functools
import itertools
import statistics
from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from ..comparison.checker import Checker
from ..errors import DtypeError
from ..onnx.graph.nodes import is_op, opset_of
from ..runtime.default_session import default_session_failure
from ..runtime.real.process import BackendError
from ..runtime.real.runner import RealRunner, file_of, name_of_runner
from ..targets.target import backend_for
from .calibration import Calibration, Sample
from .options import Options
from .sources.source import Source

# Only a full baseline can follow the graph's choice among ties, and its random numbers.
_CHOOSES = """TopK ArgMax ArgMin Bernoulli Dropout Multinomial RandomNormal RandomNormalLike
RandomUniform RandomUniformLike""".split()
_DRAWS, _DRAWS_AFTER_A_SEARCH = 3, 8
_DEVIATIONS = 2  # How far above the mean of the draws the real backend's error may lie.


class FinalCheck:
    """Compares a lowered ONNX graph with the right answers of its source."""

    def __init__(
        self,
        model: ir.Model,
        source: Source,
        calibration: Calibration,
        options: Options,
        is_searched: bool,
    ) -> None:
        self.model, self._source = model, source
        self._calibration, self._options, self._is_searched = calibration, options, is_searched
        backend = backend_for(options.target, opset_of(model))
        self._checker = Checker(
            model, None, backend, options.tolerance, options.metric, is_lowered=True
        )
        chooses = any(is_op(node, *_CHOOSES) for node in model.graph.all_nodes())
        self._needs_baseline = source.has_eager and (chooses or source.states > 0)
        self.runner_error: float | None = None

    def error(self) -> float:
        """Returns the worst on the samples. Raises if the graph cannot be run, or not compared."""
        run_file, tolerance = self._options.runner, self._options.tolerance
        try:
            error = self._simulated()
        except (DtypeError, ImportError):
            if run_file is None:
                raise
            error = 0.0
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
        checker = self._checker
        if not checker.runner.has_noise:
            return self._worst(checker)
        runners = (functools.partial(checker.runner, draw=draw) for draw in itertools.count())
        draws = (self._worst(replace(checker, only_runner=runner)) for runner in runners)
        return error_over_draws(draws, self._options.tolerance, self._is_searched)

    def _worst(self, checker: Checker) -> float:
        return self._calibration.worst(functools.partial(self._error_on, checker))

    def require_loadable(self) -> None:
        """Raises unless a default session loads the graph.

        The simulation fuses nothing, so only a real one can tell.
        """
        if failure := default_session_failure(self.model, self._options.target.base):
            raise DtypeError(
                f"A default onnxruntime session would not load the lowered graph ({failure}). "
                "Keep the ops that it names in float32, with keep_float32=."
            )

    def _error_on(self, checker: Checker, sample: Sample) -> float:
        case = self._source.case(sample.arguments, self.model)
        has_fixed_draws = self._source.has_fixed_draws and self._options.runner is None
        if has_fixed_draws or not self._needs_baseline:
            runner, errors = checker.only_runner or checker.runner, self._calibration
            error = errors.error_against_graph if has_fixed_draws else errors.error_against_answer
            return error(runner(*case.feeds(checker.inputs, None)), sample)
        result = checker.check(case)
        if any(output.is_random for output in result.outputs):
            raise DtypeError(
                f"The graph draws other random numbers than eager in {result.baseline.random[0]}, "
                "so no error can be measured. Make those numbers an input of the model."
            )
        judged = result.outputs[-1:] if checker.metric else result.outputs
        return max(output.error for output in judged)


def error_over_draws(draws: Iterable[float], tolerance: float, is_searched: bool) -> float:
    """Returns the worst draw of the noise, or what another may reach if that is too much.

    Where a few channels decide the error, a search ends on a lucky draw, and the real backend
    is one more draw. So a plan that a search made needs that margin.
    """
    errors = []
    for error in itertools.islice(draws, _DRAWS_AFTER_A_SEARCH if is_searched else _DRAWS):
        if not error <= tolerance:
            return error
        errors.append(error)
        # A few draws can agree by chance, so only their size can make more of them needless.
        if len(errors) > 1 and max(errors) <= tolerance / (3 if len(errors) == 2 else 2):
            return max(errors)
    bound = statistics.mean(errors) + _DEVIATIONS * statistics.stdev(errors)
    return bound if is_searched and bound > tolerance else max(errors)
