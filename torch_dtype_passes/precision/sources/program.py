"""A PyTorch program as a source. The ONNX nodes that each of its ops becomes are one group."""

import dataclasses
import hashlib
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ...comparison.file import ModelReference
from ...comparison.program.cases import Case
from ...compat.operators import is_random
from ...compat.programs import flat_inputs
from ...compat.tracing_lock import graph_work
from ...compat.trees import tree_leaves
from ...exporter.call_record import CallRecord
from ...exporter.exporter import Exporter
from ...exporter.records import record_example_sizes, store_lowering_record
from ...formats.keys import OP_ID_KEY
from ...formats.lowering_record import LoweringRecord
from ...formats.plan import ExportIds, OpId, PlannedScale, PrecisionPlan
from ...fusion.exports import fused_export
from ...fx.interpreter import Execution
from ...fx.nodes import all_nodes, ancestor_ops, dtype_of, module_stack, op_of
from ...fx.op_ids import op_ids, tagged_id
from ...fx.passes.promote import Policy
from ...fx.passes.simplify_casts import simplify_casts
from ...fx.program_draft import ProgramDraft
from ...onnx.files.float32_form import Float32Form
from ...onnx.graph.contractions import Shapes, share_of_work_in_half
from ...onnx.graph.nodes import opset_of
from ...onnx.graph.weight_sizes import file_bytes
from ...samples.calls import Call, read_sample
from ...targets.target import backend_for
from ..apply.aten_kinds import aten_kind, only_moves_values
from ..apply.program import (
    compensate_scan,
    half_plan,
    narrow_masks_and_scalars,
    raise_masks,
    run_in_half,
    without_a_rule,
)
from ..apply.program_interface import Interface
from ..apply.program_scales import rescale
from ..apply.program_weights import share_in_half, store_weights_in_half
from ..options import Options
from ..view.export_view import ExportView
from ..view.kinds import Kind
from ..view.ops import Op
from .capture import Captured
from .float32_graph import float32_graph
from .float32_program import remove_notes, widened
from .gradients import gradients_of
from .source import Lowered, Source


@dataclasses.dataclass(frozen=True)
class ProgramContext:
    """What stays the same when a program is rescaled.

    Attributes:
        captured: The user's program, which says how to read a sample.
        interface: The dtypes of the result's inputs and outputs.
        exporter: Makes the float32 graph, and the graph with which the result is checked.
        tags: The fingerprint of the user's program, whose op ids each float32 node carries.
    """

    captured: Captured
    interface: Interface
    policy: Policy
    exporter: Exporter
    options: Options
    is_repair: bool
    tags: str


class ProgramSource(Source):
    """Lowers a program that is float32 and functional, as `prepared` leaves it."""

    has_eager = True

    @graph_work()
    def __init__(self, program: ExportedProgram, context: ProgramContext) -> None:
        self._program, self._context, self._draft = program, context, ProgramDraft(program)
        self._nodes = {name: node for node, name in op_ids(self._draft.root).items()}
        half, policy = context.options.half, context.policy
        plans = {name: half_plan(node, half, policy) for name, node in self._nodes.items()}
        self._plans = {name: plan for name, plan in plans.items() if plan is not None}
        self.candidates, self.known_ids = list(self._plans), self._nodes
        self.fingerprint, self.is_repair = self._fingerprint(), context.is_repair
        renamed = {name: self._in_export(name) for name in self.candidates}
        self.export_ids = ExportIds(context.tags, {a: b for a, b in renamed.items() if a != b})

        model, self._opaque = float32_graph(program, context.exporter)
        self.has_fixed_draws = any(map(is_random, self._opaque))
        self.reference = ModelReference(Float32Form(model, {}, {}))
        self.backend = backend_for(context.options.target, opset_of(model))
        parameters = set(program.graph_signature.parameters)
        self.view = view = ExportView(
            model, self._plans, parameters, self.backend.has_contrib_norms
        )
        self.ids = view.ids
        record = CallRecord.of_model(model)
        self.states = len(record.state) if record else 0
        self.half_io = context.interface.of_graph(program, model)

    def _fingerprint(self) -> str:
        """Hashes the ops and the shapes of their parameters, as the format of a plan has it."""

        def stored_source(node: fx.Node) -> fx.Node | None:
            while only_moves_values(node) and len(node.all_input_nodes) == 1:
                node = node.all_input_nodes[0]
            return node if self._draft.read_only_weight(node) is not None else None

        def parameter_shapes(node: fx.Node) -> Iterator[tuple[int, ...]]:
            for given in () if stored_source(node) else node.all_input_nodes:
                source = stored_source(given)
                is_learned = source and self._draft.inputs[source].kind == InputKind.PARAMETER
                if is_learned and (source is given or dtype_of(source) == torch.float32):
                    yield tuple(tree_leaves(given.meta["val"])[0].shape)

        parts = [(name, list(parameter_shapes(self._nodes[name]))) for name in self.candidates]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def _in_export(self, name: OpId) -> OpId:
        return tagged_id(self._nodes[name].meta.get("custom", {})) or name

    def read(self, sample: Any, what: str) -> list[Any]:
        call = read_sample(self._context.captured.program, sample, what)
        return list(map(widened, tree_leaves(tuple(call))))

    def _call(self, arguments: list[Any]) -> Call:
        return Call(*self._program.call_spec.in_spec.unflatten(arguments))

    def case(self, arguments: list[Any], graph: ir.Model) -> Case:
        program, record = self._program, CallRecord.of_model(graph)
        return Case(0, "a sample", program, program, self._call(arguments), record)

    def answer(self, arguments: list[Any]) -> list[Any]:
        return Execution(self._draft).outputs(flat_inputs(self._program, *self._call(arguments)))

    def gradients(self, arguments: list[Any]) -> dict[OpId, torch.Tensor] | None:
        found = gradients_of(self._draft, flat_inputs(self._program, *self._call(arguments))) or {}
        return {name: found[node] for name, node in self._nodes.items() if node in found} or None

    def as_result(self, leaves: list[Any]) -> Any:
        return self._program.call_spec.out_spec.unflatten(leaves)

    def is_pinned(self, op: OpId) -> bool:
        pins, node = self._context.options.pins, self._nodes[op]
        is_named = (target := op_of(node)) and pins.names_op(target, ancestor_ops(node))
        return pins.covers(module_stack(node)) or bool(is_named)

    def with_nodeless_ops(self, kept: dict[OpId, str]) -> dict[OpId, str]:
        """Lets dead code and ops such as ``dropout`` follow their neighbours, and add no cast."""
        kept, names = dict(kept), {node: name for name, node in self._nodes.items()}
        decided = {self.ids[op] for op in self.view.candidates}
        live: set[fx.Node] = set()
        for node in reversed(list(all_nodes(self._draft.root))):
            if node.op == "output" or not live.isdisjoint(node.users):
                live.add(node)

        def is_half(node: fx.Node) -> bool:
            name = names.get(node.all_input_nodes[0] if node.target is operator.getitem else node)
            return name in self._plans and name not in kept

        for name in (name for name in self.candidates if name not in decided):
            node = self._nodes[name]
            floats = (n for n in node.all_input_nodes if dtype_of(n) == torch.float32)
            neighbours = [given for given in floats if given.op != "placeholder"] or node.users
            is_exact = node not in live or aten_kind(node) in Kind.EXACT
            if not (is_exact and all(map(is_half, neighbours))):
                kept.setdefault(name, "that saves casts")
        return kept

    @graph_work()
    def rescaled(self, scales: Collection[PlannedScale]) -> "ProgramSource":
        draft, nodes = self._fresh_draft()
        exponents = {nodes[op]: s.exponent for s in scales for op in self.resolve(s.ops)}
        touched = rescale(draft, exponents)
        scaled = {name for node, name in op_ids(draft.root).items() if node in touched}
        source = ProgramSource(draft.finish(), self._context)
        in_export = (
            PlannedScale(scale.exponent, tuple(map(self._in_export, self.resolve(scale.ops))))
            for scale in scales
        )
        assert source.export_ids is not None
        source.scaled = scaled
        source.export_ids = dataclasses.replace(source.export_ids, scales=tuple(in_export))
        return source

    def apply(
        self, plan: PrecisionPlan, rounded_weights: Collection[ir.Value], floors: Mapping[Op, float]
    ) -> Lowered:
        context, weights = self._context, {value.name for value in rounded_weights}
        named = {self.ids[op]: floor for op, floor in floors.items() if op.can_be_half}
        program, weight_share = self._lowered(plan, weights, named)
        # A real backend may have the kernels that onnxruntime lacks.
        exporter = context.exporter.with_opaque(() if context.options.runner else self._opaque)
        graph = exporter(program, keeps_names=False, is_lowered=True).model
        if context.options.fuse:
            graph = fused_export(graph, program, None, context.options.target)
        record_example_sizes(graph, program)
        share = share_of_work_in_half(graph)
        return Lowered(program, graph, weight_share, 1.0 if share is None else share)

    @graph_work()
    def _lowered(
        self,
        plan: PrecisionPlan,
        rounded_weights: Collection[str | None],
        floors: Mapping[OpId, float],
    ) -> tuple[ExportedProgram, float]:
        """Returns the lowered program, and its share of weight bytes in half."""
        (draft, nodes), context = self._fresh_draft(), self._context
        half, interface = context.options.half, context.interface
        halves = {nodes[op]: how for op, how in self._plans.items() if op not in plan.float32}
        reasons = {nodes[op]: why for op, why in plan.float32.items()}
        masking = {nodes[op]: floor for op, floor in floors.items() if nodes[op] in halves}
        raise_masks(draft, masking, halves)
        run_in_half(draft, halves, without_a_rule(draft, context.policy) | reasons)
        for scan in plan.compensated_sums:
            compensate_scan(draft, nodes[scan])
        interface.apply(draft)
        if draft.example_inputs is not None:
            draft.example_inputs = tuple(interface.narrowed(self._program, draft.example_inputs))
        narrow_masks_and_scalars(draft, context.policy)
        simplify_casts(draft)
        also = {node for node, spec in draft.inputs.items() if spec.target in rounded_weights}
        store_weights_in_half(draft, half, self.is_repair, also)
        simplify_casts(draft)
        interface.restore_names(draft)
        remove_notes(draft, OP_ID_KEY)
        return draft.finish(), share_in_half(draft, half)

    def _fresh_draft(self) -> tuple[ProgramDraft, Mapping[OpId, fx.Node]]:
        draft = ProgramDraft(self._program)
        return draft, {name: node for node, name in op_ids(draft.root).items()}

    def sizes(self, lowered: Lowered) -> tuple[int, int]:
        """Takes the given program's file to be the result's, with its own weights."""
        given, after = self._context.captured.program, file_bytes(lowered.graph)
        return after + _stored_bytes(given) - _stored_bytes(lowered.result), after

    def given_graph(self) -> ir.Model:
        return self._context.exporter(self._context.captured.program, keeps_names=False).model

    def finish(self, lowered: Lowered, record: LoweringRecord, shapes: Shapes) -> None:
        found = self._context.captured
        record = dataclasses.replace(
            record, axis_names=found.axis_names, readable_names=found.has_caches
        )
        store_lowering_record(record, lowered.result)


def _stored_bytes(program: ExportedProgram) -> int:
    """Counts the weights that the graph reads, and a tied one once."""
    draft = ProgramDraft(program)
    weights = (draft.weight(node) for node in draft.inputs if node.users)
    return sum({w.data_ptr(): w.nbytes for w in weights if w is not None}.values())
