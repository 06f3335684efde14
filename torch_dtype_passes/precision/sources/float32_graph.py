"""Exports a float32 program to the ONNX graph on which its precision is decided.

The graph is not optimized, so each of its nodes comes from exactly one op of the program.
"""

import operator
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from ...comparison.choices import can_follow
from ...compat.operators import OpOverload
from ...errors import DtypeError
from ...exporter.exporter import Exporter
from ...onnx.graph.builder import note_opset
from ...onnx.graph.metadata import onnx_origin
from ...onnx.graph.nodes import PYTHON_KERNEL, is_op, opset_of
from ...onnx.graph.random_numbers import fixed_draws, other_draws
from ...onnx.graph.signatures import signature_of
from ...onnx.passes.legalize import Legalize
from ...onnx.passes.make_names_unique import MakeNamesUnique
from ...onnx.passes.slice_sequences import SliceSequences
from ...onnx.pipeline import run_pipeline
from ...origin import Origin
from ...targets.onnxruntime_cpu.backend import OnnxruntimeCpu
from ...targets.portable.fusion_guards import FUSION_GUARDS

# Their workarounds only refine last digits or stop fusions, and would hide the op from the hazards.
_LEFT_AS_WRITTEN = {*FUSION_GUARDS, "Cast", "ReduceSum", "Sigmoid"}


def float32_graph(program: ExportedProgram, exporter: Exporter) -> tuple[ir.Model, set[Any]]:
    """Returns the graph, and the ops that are opaque in it.

    Those are the ops that onnxruntime cannot run, and the random ones if eager cannot follow their
    numbers. An opaque op draws the same numbers in every graph.
    """
    opaque: set[Any] = set()
    while True:
        try:
            model = _runnable_graph(program, exporter.with_opaque(opaque))
        except DtypeError as error:
            if (op := _op_at(error.origin)) is None or op in opaque:
                raise
            opaque.add(op)
            continue
        draws = [*fixed_draws(model), *other_draws(model)]
        random_ops = {node.meta["node"].target for node in draws}
        if all(map(can_follow, draws)) or random_ops <= opaque:
            return model, opaque
        opaque |= random_ops


def _runnable_graph(program: ExportedProgram, exporter: Exporter) -> ir.Model:
    model = exporter.unoptimized(program)
    run_pipeline(
        [
            note_opset,
            SliceSequences(),
            _require_known_ops,
            _legalize_for_the_cpu,
            MakeNamesUnique(),
        ],
        model,
    )
    return model


def _require_known_ops(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if signature_of(node, opset_of(model)) is None and PYTHON_KERNEL not in node.meta:
            raise DtypeError.at(
                onnx_origin(node),
                f"onnxruntime cannot run {node.op_type} of {node.domain!r}",
                "Give the op a decomposition, in decompositions=",
            )


def _legalize_for_the_cpu(model: ir.Model) -> None:
    as_is = {node for node in model.graph.all_nodes() if is_op(node, *_LEFT_AS_WRITTEN)}
    Legalize(OnnxruntimeCpu(opset_of(model)), advise=False, as_is=as_is)(model)


def _op_at(origin: Origin | None) -> OpOverload | None:
    try:
        op = origin and operator.attrgetter(origin.op)(torch.ops)
    except AttributeError:
        return None
    return op if isinstance(op, OpOverload) else None
