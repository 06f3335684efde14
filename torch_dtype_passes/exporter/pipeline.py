"""The ONNX pipelines of `export` and `legalize`. Each is a list of passes."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir
from torch.export import ExportedProgram

from ..compat.fakes import is_fake
from ..errors import warn
from ..formats.keys import TARGET_KEY
from ..onnx.files.normalize import infer_shapes, store_constants_as_the_opset_can
from ..onnx.files.weights import load_weights_that_fit
from ..onnx.graph.builder import note_opset
from ..onnx.graph.metadata import forget_names, note_names
from ..onnx.graph.nodes import opset_of
from ..onnx.legalization.backend import Backend
from ..onnx.optimizer import Optimize
from ..onnx.passes.check_validity import (
    FOR_A_GIVEN_GRAPH,
    CheckValidity,
    blaming_invalid_nodes,
    require_valid,
)
from ..onnx.passes.convert_opset import ConvertOpset
from ..onnx.passes.declare_versions import DeclareVersions
from ..onnx.passes.expand_functions import ExpandFunctions
from ..onnx.passes.inline_functions import InlineFunctions
from ..onnx.passes.label_casts import LabelCasts
from ..onnx.passes.legalize import Legalize
from ..onnx.passes.make_names_unique import MakeNamesUnique
from ..onnx.passes.mend_attributes import MendAttributes
from ..onnx.passes.remove_redundant_casts import RemoveRedundantCasts
from ..onnx.passes.replace_dtypes import ReplaceDtypes, require_interface
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..onnx.passes.slice_sequences import SliceSequences
from ..onnx.passes.stop_at_guards import StopAtGuards
from ..onnx.pipeline import Pass, Repeat, run_pipeline
from ..targets.target import Target, backend_for
from .passes.copy_fx_notes import CopyFxNotes
from .passes.project_encoder_once import ProjectEncoderOnce
from .passes.remove_stock_upcasts import RemoveStockUpcasts
from .records import lowering_record_of, record_example_sizes, store_lowering_record, with_share_of


def opset_passes(opset: int) -> list[Pass]:
    """Brings a fresh translation to the opset that the user asked for."""
    return [
        CopyFxNotes(),  # First, while each node still knows its FX node.
        InlineFunctions(),
        MendAttributes(),
        ConvertOpset(opset),
    ]


def typing_passes() -> list[Pass]:
    """Gives every value of a translation its dtype, and every cast its reason."""
    return [SettleDtypes(), LabelCasts(), RemoveRedundantCasts()]


def optimizer_passes(has_contrib_norms: bool) -> list[Pass]:
    return [
        SliceSequences(keep_static=True),  # The optimizer crashes on some other sequences.
        Optimize(has_contrib_norms),
        SettleDtypes(),
    ]


def target_passes(backend: Backend) -> list[Pass]:
    """Makes a typed model run on the backend."""
    return [
        # First, so that no single op's error hides an interface that the backend cannot have.
        functools.partial(require_interface, backend=backend),
        note_opset,
        SliceSequences(),
        Repeat(ExpandFunctions(backend), SettleDtypes()),
        LabelCasts(),
        RemoveRedundantCasts(),
        Legalize(backend),
        RemoveRedundantCasts(),
        ReplaceDtypes(backend),
        MakeNamesUnique(),
        store_constants_as_the_opset_can,
        DeclareVersions(),
    ]


def foreign_graph_passes(is_from_torch: bool) -> list[Pass]:
    """Checks a graph that comes without its program, and fills in the shapes that it lacks."""
    return [
        load_weights_that_fit,
        functools.partial(require_valid, types=False),
        infer_shapes,
        # Where torch left operands of two dtypes, it meant its own promotion. Others may not have.
        SettleDtypes(repair=is_from_torch),
    ]


def finish_translation(
    model: ir.Model,
    opset: int,
    optimized: bool,
    target: Target,
    guards: Sequence[str] = (),
    is_lowered: bool = False,
    encoder_inputs: Collection[int] = (),
) -> None:
    """Takes a freshly translated model to its final form, in place."""
    run_pipeline(opset_passes(opset), model)
    if opset_of(model) != opset:
        warn(
            f"The graph could not be converted to opset {opset}, and has opset {opset_of(model)}. "
            "Pass opset_version=18 or newer, and use a runtime that has it."
        )
    backend = backend_for(target, opset_of(model))
    passes = [
        *typing_passes(),
        *(optimizer_passes(is_lowered and backend.has_contrib_norms) if optimized else ()),
        ProjectEncoderOnce(encoder_inputs),
        StopAtGuards(guards),  # After the optimizer, which would merge its Reshape away.
        *target_passes(backend),
        CheckValidity(),
    ]
    with _hiding_weights_without_data(model):
        run_pipeline(passes, model)
    model.metadata_props[TARGET_KEY] = target.base


def legalized_copy(model: ir.Model, exported: ExportedProgram | None, target: Target) -> ir.Model:
    """Legalizes a model from any exporter. The copy shares the weights."""
    is_foreign = exported is None
    if is_foreign:  # A graph with an undefined value cannot even be copied.
        require_valid(model, types=False)
    given, model = model, model.clone()
    if is_foreign:
        note_names(model, as_modules=False)
    passes = [
        CopyFxNotes(exported),
        InlineFunctions(),
        *(foreign_graph_passes(model.producer_name == "pytorch") if is_foreign else ()),
        MendAttributes(as_in_eager=not is_foreign),
        SettleDtypes(),
        RemoveStockUpcasts(),
        *target_passes(backend_for(target, opset_of(model))),
        CheckValidity(FOR_A_GIVEN_GRAPH),
        forget_names,
    ]
    with blaming_invalid_nodes(given):
        run_pipeline(passes, model)
    if exported is not None:
        record_example_sizes(model, exported)
    if record := lowering_record_of(exported, model):
        store_lowering_record(with_share_of(model, record), model)
    return model


@contextlib.contextmanager
def _hiding_weights_without_data(model: ir.Model) -> Iterator[None]:
    """Hides the weights on the meta device, which the optimizer would try to read."""
    tensors = {
        value: getattr(value.const_value, "raw", None)
        for value in model.graph.initializers.values()
    }
    hidden = {
        v: v.const_value
        for v, raw in tensors.items()
        if getattr(raw, "is_meta", False) or is_fake(raw)
    }
    for value in hidden:
        value.const_value = None
    yield
    for value, tensor in hidden.items():
        value.const_value = tensor
