"""What planning needs of the graph that is being lowered, be that a program or an ONNX model."""

import abc
import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from ..backends.onnxruntime_webgpu import OnnxruntimeWebGpu
from ..errors import DtypeError
from ..fx.execution import tensors_in
from ..onnx.lowering_record import LoweringRecord, Scale
from ..precision_plan import PlannedScale, PrecisionPlan
from ..rules.lattice import name_of
from ..verification.measure import worst_error
from ..verification.real_backend import name_of_runner, ops_left_to_the_cpu
from ..verification.samples import Call
from .applying import kept_by, ops_named
from .calibration import Calibration
from .final_check import FinalCheck
from .hazards.facts import Facts
from .options import Options
from .search import Predictor
from .view.ops import Op

# Scaling by a power of two changes no digit, unless a value leaves the range of float32.
_SAME_IN_FLOAT32 = 1e-6


@dataclasses.dataclass(frozen=True)
class Attempt:
    """A plan that was carried out. ``check`` and ``error`` are None if its graph could not run."""

    plan: PrecisionPlan
    program: Any  # An ExportedProgram or an ONNXProgram.
    weight_share: float
    matmul_share: float
    check: FinalCheck | None = None
    error: float | None = None


class Workspace(abc.ABC):
    """Measures, rescales, applies and checks. The planning itself never sees a graph.

    Attributes:
        fingerprint: Of the graph before any rescaling.
    """

    facts: Facts

    def __init__(self, calibration: Calibration, options: Options, fingerprint: str) -> None:
        self.calibration, self.options, self.fingerprint = calibration, options, fingerprint
        self._scales: tuple[Scale, ...] = ()

    @abc.abstractmethod
    def add_sample(self, sample: Any, what: str) -> None:
        """Runs one of the user's samples in float32, and notes the ranges."""

    @abc.abstractmethod
    def predictor(self, half_weights: Collection[Op]) -> Predictor: ...

    @abc.abstractmethod
    def predictor_of_weights(self) -> Predictor:
        """For it, a lowered layer only has its weights rounded."""

    @abc.abstractmethod
    def is_pinned(self, op: Op) -> bool: ...

    @abc.abstractmethod
    def long_running_sums(self) -> list[Op]:
        """Those that get their rounding errors added back."""

    @abc.abstractmethod
    def _go_on_rescaled(self, scales: Collection[PlannedScale]) -> bool: ...

    @abc.abstractmethod
    def _carry_out(self, plan: PrecisionPlan) -> Attempt: ...

    @abc.abstractmethod
    def _check_of(self, attempt: Attempt) -> FinalCheck: ...

    @abc.abstractmethod
    def _store(self, record: LoweringRecord, attempt: Attempt) -> None: ...

    def pinned(self) -> dict[Op, str]:
        """The ops that ``keep_float32`` selects."""
        found = dict.fromkeys(
            filter(self.is_pinned, self.facts.view.candidates), "keep_float32 selects it"
        )
        self.options.pins.warn_about_unmatched()
        return found

    def describe(self, scales: Iterable[PlannedScale]) -> tuple[Scale, ...]:
        """As a report shows them. Call it before `rescale`, which changes the ranges."""
        described = []
        for scale in scales:
            ops = [op for found in ops_named(self.facts.view, scale.ops).values() for op in found]
            ends = ops[0].origin.module, ops[-1].origin.module
            described.append(Scale(scale.exponent, max(map(self.facts.largest, ops)), *ends))
        return tuple(described)

    def rescale(self, scales: Collection[PlannedScale]) -> bool:
        """Goes on with the rescaled graph, if that gives the same outputs."""
        self.options.progress.step("Rescaling, and checking that the outputs stay the same")
        described = self.describe(scales)
        if is_same := self._go_on_rescaled(scales):
            self._scales = described
        return is_same

    def _gives_the_same(self, run: Callable[[Call, str], Sequence[Any]]) -> bool:
        return all(
            worst_error(tensors_in(run(call, f"sample {number}")), tensors_in(want), torch.float32)
            <= _SAME_IN_FLOAT32
            for number, call, want in self.calibration
        )

    def attempt(self, plan: PrecisionPlan) -> Attempt:
        """Applies the plan, and runs the resulting ONNX graph on the samples."""
        attempt = self._carry_out(plan)
        self.options.progress.step("Checking the ONNX graph")
        try:
            check = self._check_of(attempt)
            return dataclasses.replace(attempt, check=check, error=check.error())
        except (DtypeError, ImportError) as cause:
            if self.options.runner is not None:
                raise
            warnings.warn(
                "The tolerance holds in a simulation only. The exported graph could not be "
                f"checked: {cause}",
                stacklevel=4,
            )
            return attempt

    def finish(self, attempt: Attempt, error: float, would_scale: tuple[Scale, ...] = ()) -> Any:
        """The attempt's program, with the record of what was reached."""
        plan, check, options, view = attempt.plan, attempt.check, self.options, self.facts.view
        if check is not None:
            check.require_loadable()
        # The portable graph would keep ops in half that are wrong on that backend.
        is_bound = options.runner is not None or isinstance(options.backend, OnnxruntimeWebGpu)
        record = LoweringRecord(
            plan.dtype,
            plan.tolerance,
            plan.metric,
            error,
            was_run=attempt.error is not None,
            matmul_share=attempt.matmul_share,
            weight_share=attempt.weight_share,
            scales=self._scales,
            would_scale=would_scale,
            plan=plan,
            runner=name_of_runner(options.runner),
            runner_error=check.runner_error if check else None,
            runner_on_cpu=ops_left_to_the_cpu(options.runner),
            target=options.target.base if is_bound else None,
            random_inputs=options.has_random_inputs,
        )
        self._store(record, attempt)
        if kept_by(plan, view).keys() >= set(view.candidates) and not plan.half_weights:
            warnings.warn(
                f"lower_precision runs nothing in {name_of(self.options.half)}. "
                "explain(program).kept_float32 says why.",
                stacklevel=4,
            )
        return attempt.program

    def plan_of(
        self,
        kept: dict[Op, str],
        scales: Iterable[PlannedScale],
        sums: Iterable[Op],
        half_weights: Collection[Op],
    ) -> PrecisionPlan:
        view, metric = self.facts.view, self.options.metric
        return PrecisionPlan(
            name_of(self.options.half),
            self.fingerprint,
            self.options.tolerance,
            metric and getattr(metric, "__name__", type(metric).__name__),
            self.options.lower_io,
            {view.keys[op]: kept[op] for op in view.candidates if op in kept},
            tuple(scales),
            tuple(view.keys[op] for op in sums),
            tuple(view.keys[op] for op in view.candidates if op in half_weights),
        )
