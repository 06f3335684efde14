"""An ONNX model as a source. Each of its nodes is a group by itself."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ...comparison.file import ModelCase, ModelReference
from ...compat.tracing_lock import graph_work
from ...errors import DtypeError, InputError
from ...exporter.pipeline import target_passes
from ...exporter.records import store_lowering_record
from ...formats.keys import ELEMENTS_KEY, FLOAT32_KEY, ON_CPU_KEY, TARGET_KEY
from ...formats.lowering_record import LoweringRecord
from ...formats.plan import OpId, PlannedScale, PrecisionPlan
from ...onnx.files.float32_form import Float32Form, hide_overridable_weights
from ...onnx.files.parts import Parts
from ...onnx.files.save import AtomicProgram, has_stored_shapes
from ...onnx.files.weights import load_weights_that_fit
from ...onnx.graph.contractions import Shapes
from ...onnx.graph.metadata import forget_names, onnx_module_stack, onnx_origin, store_example_sizes
from ...onnx.graph.nodes import (
    ONNX_HALVES,
    TO_ONNX,
    TO_TORCH,
    DataType,
    is_op,
    operand,
    opset_of,
    remove_unused_nodes,
    tensor_view,
    values_in,
)
from ...onnx.graph.patterns import AS_WRITTEN
from ...onnx.graph.random_numbers import fix_draws, fixed_draws, other_draws
from ...onnx.graph.weight_sizes import file_bytes
from ...onnx.optimizer import whole_op_passes
from ...onnx.passes.check_validity import require_valid
from ...onnx.passes.replace_dtypes import require_interface
from ...onnx.pipeline import run_pipeline
from ...runtime.interpreter import run_unchanged
from ...runtime.rounding import rounded
from ...samples.arrays import as_result
from ...targets.target import backend_for
from ..apply.file import HalfIo, HalfRewriter, restore_custom_dtypes
from ..apply.file_scales import rescale_model
from ..apply.program_interface import select_io
from ..options import Options
from ..view.graph_view import GraphView
from ..view.kinds import Kind
from ..view.ops import Op, reachable
from .source import Lowered, Source


class FileSource(Source):
    """Lowers an ONNX model. Its results are ONNXPrograms that are legalized for the target.

    Args:
        form: Of the core of ``parts``.
        original: Runs the user's model, if ``form`` is that of a fused or a converted one.
    """

    has_eager = False

    def __init__(
        self,
        form: Float32Form,
        parts: Parts,
        options: Options,
        original: ModelReference | None = None,
    ) -> None:
        _require_lowerable(model := form.model, options.half)
        self._original, self._parts = original, parts
        self.reference, self._options = ModelReference(form), options
        self.backend = backend_for(options.target, opset_of(model))
        self.view = GraphView(model, self.backend.has_contrib_norms)
        self.ids = dict(_numbered(self.view))
        self._ops = {name: op for op, name in self.ids.items()}
        self.candidates, self.known_ids = [self.ids[op] for op in self.view.candidates], self._ops
        self.is_repair, self.fingerprint = bool(form.halves), self._fingerprint()
        self._half_io = _half_io_by_name(form, options, parts.borders)
        inputs, outputs = (
            [TO_TORCH.get(self._half_io.get(value.name)) for value in values]
            for values in (model.graph.inputs, model.graph.outputs)
        )
        self.half_io = inputs, outputs

    def _fingerprint(self) -> str:
        """Hashes the ops and the shapes of their weights, as the format of a plan has it."""
        parts = [
            (self.ids[op], [w.shape for w in op.weights if w.source.kind is Kind.PARAMETER])
            for op in self.view.candidates
        ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def read(self, sample: Any, what: str) -> list[Any]:
        return self.reference.read(sample, what)

    def case(self, arguments: list[Any], graph: ir.Model) -> ModelCase:
        return ModelCase(0, "a sample", self.reference, arguments)

    def answer(self, arguments: list[Any]) -> list[Any] | None:
        original = self._original
        return original.first_run(arguments, run_unchanged, "a sample") if original else None

    def as_result(self, leaves: list[Any]) -> Any:
        return as_result(self.reference.model, leaves)

    def is_pinned(self, op: OpId) -> bool:
        pins, node = self._options.pins, self.view.nodes[self._ops[op]]
        by_name = pins.covers([*onnx_module_stack(node), (node.name or "", "")])
        return pins.names_any({node.op_type, self._ops[op].origin.op}) or by_name

    @graph_work()
    def rescaled(self, scales: Collection[PlannedScale]) -> "FileSource":
        form = self.reference.form
        model, twins = form.with_all_inputs()
        exponents = {
            twins[self.view.nodes[self._ops[op]].outputs[0]]: scale.exponent
            for scale in scales
            for op in self.resolve(scale.ops)
        }
        touched = rescale_model(model, exponents)
        hide_overridable_weights(model)
        halves = {twins[value]: dtype for value, dtype in form.halves.items() if value in twins}
        source = FileSource(
            dataclasses.replace(form, model=model, halves=halves),
            self._parts,
            self._options,
            self._original,
        )
        source.scaled = {
            name for op, name in source.ids.items() if source.view.nodes[op] in touched
        }
        return source

    def apply(
        self, plan: PrecisionPlan, rounded_weights: Collection[ir.Value], floors: Mapping[Op, float]
    ) -> Lowered:
        weights = {*rounded_weights, *self._weights_that_were_half()}
        model, share = self._lowered(plan, weights, floors)
        graph = model
        if fixed_draws(self.reference.model):
            graph, _ = self._lowered(plan, weights, floors, has_fixed_draws=True)
        with graph_work():
            require_interface(whole := self._parts.around(model), backend=self.backend)
        forget_names(whole := whole.clone() if whole is graph else whole)
        result = AtomicProgram(whole, None)
        result.stores_shapes = has_stored_shapes(self._parts.core)
        return Lowered(result, graph, _weight_share(model), share)

    @graph_work()
    def _lowered(
        self,
        plan: PrecisionPlan,
        weights: Collection[ir.Value],
        floors: Mapping[Op, float],
        has_fixed_draws: bool = False,
    ) -> tuple[ir.Model, float]:
        """Returns the model for the target, and the share of its work that is half there."""
        view, (model, twins) = self.view, self.reference.form.with_all_inputs()
        nodes: dict[Op, Any] = {op: twins[n.outputs[0]].producer() for op, n in view.nodes.items()}
        lowered = {op: view.nodes[op] for op in view.candidates if self.ids[op] not in plan.float32}
        operands = {nodes[op]: view.half_operands[node] for op, node in lowered.items()}
        lowest = torch.finfo(self._options.half).min
        masks = {nodes[op]: dict.fromkeys(view.masks_of(n), lowest) for op, n in lowered.items()}
        for op in floors.keys() & lowered.keys():
            masks[nodes[op]] = dict.fromkeys(operands[nodes[op]], floors[op])
        rewriter = HalfRewriter(model, TO_ONNX[self._options.half], operands, masks)
        for name, why in plan.float32.items():
            nodes[self._ops[name]].metadata_props[FLOAT32_KEY] = why
        for op in _exact_after_a_layer(view, lowered) & nodes.keys():
            nodes[op].meta[AS_WRITTEN] = True
        for value in (value for value in model.graph.inputs if value.name in self._half_io):
            rewriter.narrow(value, self._half_io[value.name])
        for value in (value for node in lowered.values() for value in view.half_results(node)):
            rewriter.narrow(twins[value])
        rewriter.store_in_half({twins[value] for value in weights})
        rewriter.add_casts(self._half_io)
        restore_custom_dtypes(model)
        if has_fixed_draws:
            fix_draws(model)
        run_pipeline([*whole_op_passes(self.backend.has_contrib_norms), remove_unused_nodes], model)
        run_pipeline([*target_passes(self.backend), require_valid], model)
        in_half = sum(op.work for op in lowered if _runs_in_half(nodes[op]))
        total = sum(op.work for op in view.candidates)
        return model, in_half / total if total else 1.0

    def _weights_that_were_half(self) -> Iterator[ir.Value]:
        """Yields those that lose nothing in half, whatever dtype their readers run in."""
        for value in self.reference.form.halves:
            op = self.view.op_at.get(value)
            if op is not None and value.is_initializer() and op.elements > 1:
                weight = tensor_view(np.asarray(self.reference.stored(value)))
                if torch.equal(rounded(weight, self._options.half), weight):
                    yield value

    def sizes(self, lowered: Lowered) -> tuple[int, int]:
        return file_bytes(self._parts.whole), file_bytes(lowered.result.as_stored())

    def given_graph(self) -> ir.Model:
        return self._parts.core

    def finish(self, lowered: Lowered, record: LoweringRecord, shapes: Shapes) -> None:
        model, inputs = lowered.result.model, self.reference.model.graph.inputs
        store_lowering_record(record, model)
        _note_sizes_of_casts(model, shapes)
        model.metadata_props[TARGET_KEY] = self._options.target.base
        pairs = ((value.shape or (), shapes.get(value, ())) for value in inputs)
        store_example_sizes(model, (axis for pair in pairs for axis in zip(*pair, strict=False)))
        load_weights_that_fit(model)


def _note_sizes_of_casts(model: ir.Model, shapes: Shapes) -> None:
    """Notes what the samples showed where the file's shapes do not tell it, for `explain`."""
    counts = {value.name: math.prod(shape) for value, shape in shapes.items()}
    for cast in (node for node in model.graph.all_nodes() if is_op(node, "Cast")):
        shape, names = cast.outputs[0].shape, (operand(cast).name, cast.outputs[0].name)
        count = next((counts[name] for name in names if name in counts), None)
        if count is not None and (shape is None or shape.is_dynamic()):
            cast.metadata_props[ELEMENTS_KEY] = str(count)


def _exact_after_a_layer(view: GraphView, lowered: Collection[Op]) -> set[Op]:
    """Returns the ops that follow a float32 layer and no half op, and so keep the file's own bits.

    A plan may depend on that: one last digit in Kokoro's text encoder moves its waveform by 0.3.
    """
    rounded = set(reachable(lowered, lambda op: op.users))
    layers = (op for op in view.candidates if op.work and op not in rounded)
    return set(reachable(layers, lambda op: op.users)) - rounded if lowered else set()


def _numbered(view: GraphView) -> Iterator[tuple[Op, OpId]]:
    """Gives each node its module, and a name such as ``MatMul#2`` that counts within it."""
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for op in (op for op in view.ops if op in view.nodes and op.kind not in Kind.STORED):
        counts[op.origin.module, op.name] += 1
        yield op, (op.origin.module, f"{op.name}#{counts[op.origin.module, op.name]}")


def _half_io_by_name(form: Float32Form, options: Options, borders: set[str | None]) -> HalfIo:
    """Returns the model's own half inputs and outputs, and those that ``lower_io`` selects."""
    values = [*form.model.graph.inputs, *form.model.graph.outputs]
    floats = {
        i: {str(v.name)}
        for i, v in enumerate(values)
        if v.type == ir.TensorType(DataType.FLOAT) and v.name not in borders
    }
    values += (form.model.graph.initializers[name] for name in form.overridable)
    own = {value.name: form.halves[value] for value in values if value in form.halves}
    selected = select_io(floats, options.lower_io)
    return own | {values[position].name: TO_ONNX[options.half] for position in selected}


def _require_lowerable(model: ir.Model, half: torch.dtype) -> None:
    if not any(value.dtype == DataType.FLOAT for value in values_in(model)):
        raise InputError("The model has no float32 or half value, so nothing can be lowered.")
    if half == torch.bfloat16 and opset_of(model) < 13:
        raise InputError(
            f"The model has opset {opset_of(model)}, and bfloat16 needs 13. Lower it to float16, "
            "or give opset_version=13 or newer."
        )
    for node in other_draws(model):
        raise DtypeError.at(
            onnx_origin(node),
            "it draws other numbers in each run, so no error can be measured",
            "Make those numbers an input, or cut the model before that node",
        )


def _runs_in_half(node: ir.Node) -> bool:
    """Whether the node is still half on the target.

    One that was replaced by other ops counts as half.
    """
    dtypes = {value.dtype for value in node.inputs if value is not None}
    is_half = not dtypes.isdisjoint(ONNX_HALVES) and ON_CPU_KEY not in node.metadata_props
    return node.graph is None or is_half


def _weight_share(model: ir.Model) -> float:
    weights = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    floats = [t for t in weights if t is not None and t.dtype in (*ONNX_HALVES, DataType.FLOAT)]
    total = sum(tensor.nbytes for tensor in floats)
    return sum(t.nbytes for t in floats if t.dtype in ONNX_HALVES) / total if total else 1.0
