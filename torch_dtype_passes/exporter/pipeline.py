"""The ONNX passes, composed."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir
from onnxscript import version_converter
from torch.export import ExportedProgram

from ..backends.target import Target, backend_for
from ..compat.fakes import is_fake
from ..onnx.building import note_opset
from ..onnx.external_weights import load_weights_that_fit
from ..onnx.graphs import opset_of
from ..onnx.lowering_record import lowering_record_of
from ..onnx.metadata import forget_names, keeping_metadata, note_names, record_example_sizes
from ..onnx.optimizer import Optimize
from ..onnx.passes.check_validity import (
    FOR_A_GIVEN_GRAPH,
    CheckValidity,
    blaming_invalid_nodes,
    require_valid,
)
from ..onnx.passes.expand_functions import ExpandFunctions
from ..onnx.passes.inline_functions import InlineFunctions
from ..onnx.passes.label_casts import LabelCasts
from ..onnx.passes.legalize import Legalize
from ..onnx.passes.make_names_unique import MakeNamesUnique
from ..onnx.passes.mend_attributes import MendAttributes
from ..onnx.passes.remove_redundant_casts import RemoveRedundantCasts
from ..onnx.passes.remove_stock_upcasts import RemoveStockUpcasts
from ..onnx.passes.replace_dtypes import ReplaceDtypes, require_interface
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..onnx.passes.slice_sequences import SliceSequences
from ..onnx.passes.stop_at_guards import StopAtGuards
from ..onnx.tidying import infer_shapes, store_constants_as_the_opset_can
from ..reasons import TARGET_KEY


def finish_translation(
    model: ir.Model, opset: int, optimized: bool, target: Target, guards: Sequence[str] = ()
) -> None:
    """Takes a freshly translated model to its final form, in place."""
    LabelCasts()(model)  # Only now does each node still know its FX node.
    InlineFunctions()(model)
    MendAttributes()(model)
    _convert_opset(model, opset)
    with _hiding_weights_without_data(model):
        SettleDtypes()(model)
        LabelCasts()(model)
        RemoveRedundantCasts()(model)
        if optimized:
            SliceSequences(keep_static=True)(model)  # The optimizer crashes on some others.
            Optimize()(model)
            SettleDtypes()(model)
        StopAtGuards(guards)(model)  # Only now, or the optimizer would merge its Reshape away.
        fit_to_target(model, target)
        CheckValidity()(model)
    model.metadata_props[TARGET_KEY] = target.base


def _convert_opset(model: ir.Model, opset: int) -> None:
    with keeping_metadata(model):
        version_converter.convert_version(model, opset, fallback=True)
    if opset_of(model) != opset:
        warnings.warn(
            f"The graph could not be converted to opset {opset}, and has opset {opset_of(model)}. "
            "Pass opset_version=18 or newer, and use a runtime that has it.",
            stacklevel=6,
        )


@contextlib.contextmanager
def _hiding_weights_without_data(model: ir.Model) -> Iterator[None]:
    """The optimizer would try to read weights that are on the meta device."""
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


def legalized_copy(model: ir.Model, exported: ExportedProgram | None, target: Target) -> ir.Model:
    """A copy, sharing the weights, of a model from any exporter."""
    is_given = exported is None
    if is_given:  # A graph with a loose end cannot even be copied.
        require_valid(model, types=False)
    given, model = model, model.clone()
    if is_given:
        note_names(model, as_modules=False)
    with blaming_invalid_nodes(given):
        LabelCasts(exported)(model)
        InlineFunctions()(model)
        if is_given:
            _take_in(model)
        MendAttributes(as_in_eager=not is_given)(model)
        SettleDtypes()(model)
        RemoveStockUpcasts()(model)
        fit_to_target(model, target)
        CheckValidity(FOR_A_GIVEN_GRAPH)(model)
    forget_names(model)
    if exported is not None:
        record_example_sizes(model, exported)
    if record := lowering_record_of(exported, model):
        record.for_graph(model).store_in(model)
    return model


def _take_in(model: ir.Model) -> None:
    """Checks a graph that comes from elsewhere, and fills in the shapes that it did not store."""
    load_weights_that_fit(model)
    require_valid(model, types=False)  # What was in functions.
    infer_shapes(model)
    # Where torch left operands of two dtypes, it meant its own promotion. Others may not have.
    SettleDtypes(repair=model.producer_name == "pytorch")(model)


def fit_to_target(model: ir.Model, target: Target) -> None:
    """In place, for a typed model."""
    backend = backend_for(target, opset_of(model))
    require_interface(model, backend)  # Before an op's error can hide the real cause.
    note_opset(model)
    SliceSequences()(model)
    while ExpandFunctions(backend)(model).modified:
        SettleDtypes()(model)
    LabelCasts()(model)
    RemoveRedundantCasts()(model)
    Legalize(backend, as_is=backend.left_unrefined(model))(model)
    RemoveRedundantCasts()(model)
    ReplaceDtypes(backend)(model)
    MakeNamesUnique()(model)
    store_constants_as_the_opset_can(model)
    if any(not node.domain for node in model.graph.all_nodes()):
        model.opset_imports[""] = opset_of(model)
    # The exporter writes IR version 10 at any opset. No lower one has metadata on nodes.
    opsets = [onnx.helper.make_opsetid("", opset_of(model))]
    model.ir_version = max(model.ir_version, 10, onnx.helper.find_min_ir_version_for(opsets, True))
