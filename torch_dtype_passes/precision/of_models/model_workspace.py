"""The float32 form of an ONNX model that is being lowered."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ...backends.rounding import rounded
from ...compat.tracing_lock import graph_work
from ...errors import DtypeError, InputError
from ...exporter.pipeline import fit_to_target
from ...exporter.saving import AtomicProgram
from ...onnx.external_weights import load_weights_that_fit
from ...onnx.float32_form import Float32Form, hide_overridable_weights
from ...onnx.graphs import HALVES, TO_ONNX, DataType, as_tensor, opset_of, values_in
from ...onnx.lowering_record import LoweringRecord
from ...onnx.metadata import forget_names, module_stack, origin_of, store_example_sizes
from ...onnx.passes.check_validity import require_valid
from ...onnx.random_numbers import fix_draws, fixed_draws, other_draws
from ...precision_plan import PlannedScale, PrecisionPlan
from ...reasons import FLOAT32_KEY, ON_CPU_KEY, TARGET_KEY
from ...verification.model_cases import ModelCase, ModelReference
from ...verification.named_inputs import as_result
from ...verification.samples import Call
from ..applying import is_only_read_by, kept_by, ops_named
from ..calibration import Calibration
from ..final_check import FinalCheck
from ..hazards.facts import Facts
from ..interface import chosen_ends
from ..options import Options
from ..view.of_model import ModelView
from ..view.ops import Op
from ..workspace import Attempt, Workspace
from .model_dtypes import Ends, HalfRewriter
from .model_measuring import Measurements
from .model_scales import rescale_model
from .model_simulation import SimulatedModel


def half_ends(form: Float32Form, half: torch.dtype, lower_io: bool | tuple[str, ...]) -> Ends:
    """The model's own, with what ``lower_io`` selects in ``half``."""
    ends = [*form.model.graph.inputs, *form.model.graph.outputs]
    floats = {
        i: {str(v.name)} for i, v in enumerate(ends) if v.type == ir.TensorType(DataType.FLOAT)
    }
    ends += (form.model.graph.initializers[name] for name in form.overridable)
    own = {value.name: form.halves[value] for value in ends if value in form.halves}
    return own | {ends[position].name: TO_ONNX[half] for position in chosen_ends(floats, lower_io)}


class ModelWorkspace(Workspace):
    """Its results are ONNXPrograms that are fitted to the target."""

    def __init__(self, form: Float32Form, ends: Ends, options: Options, folder: str) -> None:
        _require_lowerable(form.model, options.half)
        self._ends, self._given = ends, ModelReference(form)
        structure = functools.partial(as_result, form.model)
        calibration = Calibration(lambda leaves: (tuple(leaves), {}), structure, options, folder)
        self._seen = Measurements(self._given, ModelView(form.model))
        self._rescaled: set[Op] = set()
        super().__init__(calibration, options, self._seen.view.fingerprint)

    @functools.cached_property
    def facts(self) -> Facts:  # type: ignore[override]
        """Only the samples show most sizes, so this waits for them."""
        self._seen.view.take_sizes(self._seen.shapes)
        return Facts(self._seen.view, self._seen.ranges, self.options.half, self._rescaled)

    def add_sample(self, sample: Any, what: str) -> None:
        feeds = self._given.read(sample, what)
        self.calibration.add(Call(tuple(feeds), {}), self._seen.add(feeds, what))

    def predictor(self, half_weights: Collection[Op]) -> SimulatedModel:
        return self._simulated(half_weights=half_weights)

    def predictor_of_weights(self) -> SimulatedModel:
        return self._simulated(only_weights=True)

    def _simulated(self, **how: Any) -> SimulatedModel:
        seen = self._seen.reference, self._seen.view
        return SimulatedModel(*seen, self.calibration, self.options, self._ends, **how)

    def is_pinned(self, op: Op) -> bool:
        pins, node = self.options.pins, self._seen.view.nodes[op]
        by_name = pins.covers([*module_stack(node), (node.name or "", "")])
        return pins.names_any({node.op_type, op.origin.op}) or by_name

    def long_running_sums(self) -> list[Op]:
        return []  # A file's right answer is the one that its own float32 sums give.

    def _go_on_rescaled(self, scales: Collection[PlannedScale]) -> bool:
        view, form = self._seen.view, self._seen.reference.form
        with graph_work():
            model, twins = form.with_all_inputs()
            exponents = {
                twins[view.nodes[op].outputs[0]]: scale.exponent
                for scale in scales
                for ops in ops_named(view, scale.ops).values()
                for op in ops
            }
            nodes = rescale_model(model, exponents)
            hide_overridable_weights(model)
            halves = {twins[value]: dtype for value, dtype in form.halves.items() if value in twins}
            scaled = ModelReference(dataclasses.replace(form, model=model, halves=halves))
            seen = Measurements(scaled, ModelView(model))
        if not self._gives_the_same(lambda call, what: seen.add(list(call.args), what)):
            return False
        self._seen, self._rescaled = seen, {seen.view.op_at[node.outputs[0]] for node in nodes}
        del self.facts
        return True

    def _carry_out(self, plan: PrecisionPlan) -> Attempt:
        model, share = self._lowered(plan)
        return Attempt(plan, AtomicProgram(model, None), _weight_share(model), share)

    def _check_of(self, attempt: Attempt) -> FinalCheck:
        model = attempt.program.model
        if fixed_draws(self._given.model):
            model, _ = self._lowered(attempt.plan, has_fixed_draws=True)

        def case_of(call: Call) -> ModelCase:
            return ModelCase(0, "a sample", self._given, list(call.args))

        return FinalCheck(model, case_of, self.calibration, self.options, follows_choices=False)

    def _store(self, record: LoweringRecord, attempt: Attempt) -> None:
        model, graph = attempt.program.model, self._seen.reference.model.graph
        record.store_in(model)
        model.metadata_props[TARGET_KEY] = self.options.target.base
        shapes = ((value.shape or (), self._seen.shapes.get(value, ())) for value in graph.inputs)
        store_example_sizes(model, (pair for both in shapes for pair in zip(*both, strict=False)))
        forget_names(model)
        load_weights_that_fit(model)

    @graph_work()
    def _lowered(
        self, plan: PrecisionPlan, has_fixed_draws: bool = False
    ) -> tuple[ir.Model, float]:
        """The model for the target, and the share of its products' work that is half there."""
        view, kept = self._seen.view, kept_by(plan, self._seen.view)
        model, twins = self._seen.reference.form.with_all_inputs()
        nodes: Mapping[Op, Any] = {
            op: twins[n.outputs[0]].producer() for op, n in view.nodes.items()
        }
        lowered = {op: view.nodes[op] for op in view.candidates if op not in kept}
        operands = {nodes[op]: view.half_operands[node] for op, node in lowered.items()}
        masks = {nodes[op]: view.masks_of(node) for op, node in lowered.items()}
        rewriter = HalfRewriter(model, TO_ONNX[self.options.half], operands, masks)
        for op, why in kept.items():
            nodes[op].metadata_props[FLOAT32_KEY] = why
        for value in (value for value in model.graph.inputs if value.name in self._ends):
            rewriter.narrow(value, self._ends[value.name])
        for value in (value for node in lowered.values() for value in view.half_results(node)):
            rewriter.narrow(twins[value])
        rewriter.store_in_half({twins[value] for value in self._rounded_weights(plan, lowered)})
        rewriter.add_casts(self._ends)
        if has_fixed_draws:
            fix_draws(model)
        fit_to_target(model, self.options.target)
        require_valid(model)
        in_half = sum(op.work for op in lowered if _runs_in_half(nodes[op]))
        total = sum(op.work for op in view.candidates)
        return model, in_half / total if total else 1.0

    def _rounded_weights(self, plan: PrecisionPlan, lowered: Iterable[Op]) -> list[ir.Value]:
        """Those that are stored in half although a float32 op reads them."""
        view, reference, half = self._seen.view, self._seen.reference, self.options.half
        layers = {op for ops in ops_named(view, plan.half_weights).values() for op in ops}
        readers = layers | set(lowered)

        def is_exact(value: ir.Value) -> bool:
            weight = as_tensor(np.asarray(reference.stored(value)))
            return torch.equal(rounded(weight, half), weight)

        return [
            value
            for value, op in view.op_at.items()
            if value.is_initializer() and op.is_float and op.elements > 1
            if (layers and len(op.shape) > 1 and is_only_read_by(readers, op))
            or (value in reference.form.halves and is_exact(value))
        ]


def _require_lowerable(model: ir.Model, half: torch.dtype) -> None:
    if not any(value.dtype == DataType.FLOAT for value in values_in(model)):
        raise InputError("The model has no float32 or half value, so nothing can be lowered.")
    if half == torch.bfloat16 and opset_of(model) < 13:
        raise InputError(
            f"The model has opset {opset_of(model)}, and bfloat16 needs 13. Lower it to float16, "
            "or convert it first with onnx.version_converter."
        )
    for node in other_draws(model):
        raise DtypeError.at(
            origin_of(node),
            "it draws other numbers in each run, so no error can be measured",
            "Make those numbers an input, or cut the model before that node",
        )


def _runs_in_half(node: ir.Node) -> bool:
    """One that the target writes with other ops is taken to."""
    dtypes = {value.dtype for value in node.inputs if value is not None}
    is_half = not dtypes.isdisjoint(HALVES) and ON_CPU_KEY not in node.metadata_props
    return node.graph is None or is_half


def _weight_share(model: ir.Model) -> float:
    weights = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    floats = [t for t in weights if t is not None and t.dtype in (*HALVES, DataType.FLOAT)]
    total = sum(tensor.nbytes for tensor in floats)
    return (
        sum(tensor.nbytes for tensor in floats if tensor.dtype in HALVES) / total if total else 1.0
    )
