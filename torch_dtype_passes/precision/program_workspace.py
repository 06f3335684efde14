"""The float32 form of a program that is being lowered."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from ..backends.rounding import Rounding
from ..compat.programs import flat_inputs
from ..compat.trees import tree_map
from ..exporter.call_record import CallRecord
from ..fx.nodes import ancestor_ops, module_stack, op_of
from ..fx.program_draft import ProgramDraft
from ..onnx.lowering_record import LoweringRecord
from ..onnx.metadata import record_example_sizes
from ..precision_plan import PlannedScale, PrecisionPlan
from ..verification.cases import Case
from ..verification.samples import Call, read_sample
from .applying import apply_dtypes, apply_scales, kept_by
from .calibration import Calibration
from .final_check import FinalCheck
from .hazards.facts import Facts
from .hazards.phases import long_running_sums
from .measuring import measure
from .options import ProgramOptions
from .preparing import widened
from .ranges import Ranges
from .simulation import SimulatedHalf
from .view.of_program import ProgramView
from .view.ops import Op
from .workspace import Attempt, Workspace


class ProgramWorkspace(Workspace):
    """``given`` is the user's program, which says how to read a sample."""

    options: ProgramOptions

    def __init__(
        self, program: ExportedProgram, given: ExportedProgram, options: ProgramOptions, folder: str
    ) -> None:
        self.options, self._given = options, given
        self._program, self._view = program, self._view_of(program)
        self.facts = Facts(self._view, Ranges(), options.half)
        of_call, of_result = program.call_spec
        calibration = Calibration(of_call.unflatten, of_result.unflatten, options, folder)
        super().__init__(calibration, options, self._view.fingerprint)

    def _view_of(self, program: ExportedProgram) -> ProgramView:
        return ProgramView(ProgramDraft(program), self.options.half, self.options.policy.rules)

    def add_sample(self, sample: Any, what: str) -> None:
        call = Call(*tree_map(widened, tuple(read_sample(self._given, sample, what))))
        inputs = flat_inputs(self._program, *call)
        self.calibration.add(call, measure(self._view, inputs, self.facts.ranges, what))

    def predictor(self, half_weights: Collection[Op]) -> SimulatedHalf:
        given = self._program, self._view, self.calibration, self.options
        return SimulatedHalf(*given, Rounding(self.options.backend), half_weights)

    def predictor_of_weights(self) -> SimulatedHalf:
        return SimulatedHalf(self._program, self._view, self.calibration, self.options, None)

    def is_pinned(self, op: Op) -> bool:
        pins, node = self.options.pins, self._view.nodes[op]
        is_named = (target := op_of(node)) and pins.names_op(target, ancestor_ops(node))
        return pins.covers(module_stack(node)) or bool(is_named)

    def long_running_sums(self) -> list[Op]:
        return long_running_sums(self.facts)

    def _go_on_rescaled(self, scales: Collection[PlannedScale]) -> bool:
        program, names = apply_scales(self._program, self._view, scales)
        view, ranges = self._view_of(program), Ranges()
        if not self._gives_the_same(
            lambda call, what: measure(view, flat_inputs(program, *call), ranges, what)
        ):
            return False
        rescaled = {op for op, node in view.nodes.items() if node.name in names}
        self._program, self._view = program, view
        self.facts = Facts(view, ranges, self.options.half, rescaled)
        return True

    def _carry_out(self, plan: PrecisionPlan) -> Attempt:
        lowered, weight_share = apply_dtypes(self._program, self._view, plan, self.options)
        kept, candidates = kept_by(plan, self._view), self._view.candidates
        total = sum(op.work for op in candidates)
        in_half = sum(op.work for op in candidates if op not in kept)
        return Attempt(plan, lowered, weight_share, in_half / total if total else 1.0)

    def _check_of(self, attempt: Attempt) -> FinalCheck:
        model, program = (
            self.options.exporter(attempt.program, keeps_names=False).model,
            self._program,
        )
        record_example_sizes(model, attempt.program)

        def case_of(call: Call) -> Case:
            return Case(0, "a sample", program, program, call, CallRecord.of_model(model))

        return FinalCheck(model, case_of, self.calibration, self.options, follows_choices=True)

    def _store(self, record: LoweringRecord, attempt: Attempt) -> None:
        check, options = attempt.check, self.options
        record = replace(record, axis_names=options.axis_names, readable_names=options.has_caches)
        (record.for_graph(check.model) if check else record).store_in(attempt.program)
