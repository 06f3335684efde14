"""The float32 program that is being lowered, with all that the samples showed of it."""

import dataclasses
import warnings
from collections.abc import Collection, Iterable

import torch
from torch.export import ExportedProgram

from ..backends.onnxruntime_webgpu import OnnxruntimeWebGpu
from ..backends.rounding import Rounding
from ..compat.programs import flat_inputs
from ..errors import DtypeError
from ..fx.execution import tensors_in
from ..fx.nodes import ancestor_ops, module_stack, op_of
from ..fx.program_draft import ProgramDraft
from ..onnx.lowering_record import LoweringRecord, Scale
from ..precision_plan import PlannedScale, PrecisionPlan
from ..rules.lattice import name_of
from ..verification.measure import worst_error
from ..verification.real_backend import name_of_runner, ops_left_to_the_cpu
from ..verification.samples import Call
from .applying import apply_dtypes, apply_scales, kept_by, ops_named
from .calibration import Calibration
from .final_check import FinalCheck
from .hazards.facts import Facts
from .measuring import measure
from .options import Options
from .ranges import Ranges
from .simulation import SimulatedHalf
from .view.of_program import ProgramView
from .view.ops import Op

# Scaling by a power of two changes no digit, unless a value leaves the range of float32.
_SAME_IN_FLOAT32 = 1e-6


@dataclasses.dataclass(frozen=True)
class Attempt:
    """A plan that was carried out. ``check`` and ``error`` are None if its graph could not run."""

    plan: PrecisionPlan
    program: ExportedProgram
    weight_share: float
    check: FinalCheck | None
    error: float | None


class Workspace:
    """Measures, rescales, applies and checks. The planning itself never sees a program."""

    def __init__(
        self, program: ExportedProgram, calibration: Calibration, options: Options
    ) -> None:
        self.calibration, self.options = calibration, options
        self._program, self._view = program, self._view_of(program)
        self.facts = Facts(self._view, Ranges(), options.half)
        self.fingerprint = self._view.fingerprint  # Of the program before any rescaling.
        self._scales: tuple[Scale, ...] = ()

    def _view_of(self, program: ExportedProgram) -> ProgramView:
        return ProgramView(ProgramDraft(program), self.options.half, self.options.policy.rules)

    def add_sample(self, call: Call, what: str) -> None:
        inputs = flat_inputs(self._program, *call)
        self.calibration.add(call, measure(self._view, inputs, self.facts.ranges, what))

    def predictor(self, half_weights: Collection[Op]) -> SimulatedHalf:
        given = self._program, self._view, self.calibration, self.options
        return SimulatedHalf(*given, Rounding(self.options.backend), half_weights)

    def predictor_of_weights(self) -> SimulatedHalf:
        """For it, a lowered layer only has its weights rounded."""
        return SimulatedHalf(self._program, self._view, self.calibration, self.options, None)

    def pinned(self) -> dict[Op, str]:
        """The ops that ``keep_float32`` selects."""
        pins, found = self.options.pins, {}
        for op in self._view.candidates:
            node = self._view.nodes[op]
            is_named = (target := op_of(node)) and pins.names_op(target, ancestor_ops(node))
            if pins.covers(module_stack(node)) or is_named:
                found[op] = "keep_float32 selects it"
        pins.warn_about_unmatched()
        return found

    def describe(self, scales: Iterable[PlannedScale]) -> tuple[Scale, ...]:
        """As a report shows them. Call it before `rescale`, which changes the ranges."""
        described = []
        for scale in (scale for scale in scales if scale.ops):
            ops = [op for found in ops_named(self._view, scale.ops).values() for op in found]
            ends = ops[0].origin.module, ops[-1].origin.module
            described.append(Scale(scale.exponent, max(map(self.facts.largest, ops)), *ends))
        return tuple(described)

    def rescale(self, scales: Collection[PlannedScale]) -> bool:
        """Goes on with the rescaled program, if that gives the same outputs."""
        self.options.progress.step("Rescaling, and checking that the outputs stay the same")
        program, names = apply_scales(self._program, self._view, scales)
        view, ranges = self._view_of(program), Ranges()
        for number, call, want in self.calibration:
            got = measure(view, flat_inputs(program, *call), ranges, f"sample {number}")
            if worst_error(tensors_in(got), tensors_in(want), torch.float32) > _SAME_IN_FLOAT32:
                return False
        rescaled = {op for op, node in view.nodes.items() if node.name in names}
        self._scales = self.describe(scales)
        self._program, self._view = program, view
        self.facts = Facts(view, ranges, self.options.half, rescaled)
        return True

    def attempt(self, plan: PrecisionPlan) -> Attempt:
        """Applies the plan, exports the result and runs that graph on the samples."""
        lowered, weight_share = apply_dtypes(self._program, self._view, plan, self.options)
        self.options.progress.step("Checking the exported ONNX graph")
        try:
            check = FinalCheck(lowered, self._program, self.calibration, self.options)
            return Attempt(plan, lowered, weight_share, check, check.error())
        except (DtypeError, ImportError) as cause:
            if self.options.runner is not None:
                raise
            warnings.warn(
                "The tolerance holds in a simulation only. The exported graph could not be "
                f"checked: {cause}",
                stacklevel=4,
            )
            return Attempt(plan, lowered, weight_share, None, None)

    def finish(
        self, attempt: Attempt, error: float, would_scale: tuple[Scale, ...] = ()
    ) -> ExportedProgram:
        """The attempt's program, with the record of what was reached."""
        plan, candidates = attempt.plan, self._view.candidates
        lowered = set(candidates) - kept_by(plan, self._view).keys()
        total = sum(op.work for op in candidates)
        check, options = attempt.check, self.options
        # The portable graph would keep ops in half that are wrong on that backend.
        is_bound = options.runner is not None or isinstance(options.backend, OnnxruntimeWebGpu)
        record = LoweringRecord(
            plan.dtype,
            plan.tolerance,
            plan.metric,
            error,
            was_run=attempt.error is not None,
            matmul_share=sum(op.work for op in lowered) / total if total else 1.0,
            weight_share=attempt.weight_share,
            scales=self._scales,
            would_scale=would_scale,
            plan=plan,
            runner=name_of_runner(options.runner),
            runner_error=check.runner_error if check else None,
            runner_on_cpu=ops_left_to_the_cpu(options.runner),
            target=options.exporter.target.base if is_bound else None,
        )
        (record.for_graph(check.model) if check else record).store_in(attempt.program)
        if not lowered and not plan.half_weights:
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
        keys, metric = self._view.keys, self.calibration.metric
        return PrecisionPlan(
            name_of(self.options.half),
            self.fingerprint,
            self.options.tolerance,
            metric and getattr(metric, "__name__", type(metric).__name__),
            self.options.lower_io,
            {keys[op]: kept[op] for op in self._view.candidates if op in kept},
            tuple(scales),
            tuple(keys[op] for op in sums),
            tuple(keys[op] for op in self._view.candidates if op in half_weights),
        )
