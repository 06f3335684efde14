"""The ONNX passes, composed."""

import contextlib
from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import version_converter
from torch.export import ExportedProgram

from ..torch_internals import is_fake
from .cleanup import remove_redundant_casts, remove_stock_upcasts
from .graphs import make_names_unique, opset_of
from .inference import settle_dtypes
from .labels import keeping_metadata, label_casts, record_example_sizes
from .legalization import legalize_model
from .optimizer import optimize
from .targets import Backend, Target


def finish_translation(model: ir.Model, opset: int, optimized: bool, target: Target) -> None:
    """Takes a freshly translated model to its final form, in place."""
    label_casts(model)  # Only now does each node still know its FX node.
    inline_functions(model)
    with keeping_metadata(model):
        version_converter.convert_version(model, opset, fallback=True)
    with _hiding_weights_without_data(model):
        settle_dtypes(model)
        label_casts(model)
        remove_redundant_casts(model)
        if optimized:
            optimize(model)
            settle_dtypes(model)
        _fit_to_target(model, target)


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
    model = model.clone()
    label_casts(model, exported)
    inline_functions(model)
    settle_dtypes(model)
    remove_stock_upcasts(model)
    _fit_to_target(model, target)
    if exported is not None:
        record_example_sizes(model, exported)
    return model


def inline_functions(model: ir.Model) -> None:
    """A function may be called with several dtypes, so only its inlined copies can be typed."""
    if model.functions:
        passes.InlinePass()(model)
        passes.RemoveUnusedFunctionsPass()(model)
        passes.RemoveUnusedOpsetsPass()(model)


def _fit_to_target(model: ir.Model, target: Target) -> None:
    label_casts(model)
    remove_redundant_casts(model)
    legalize_model(model, Backend(target, opset_of(model)))
    remove_redundant_casts(model)
    make_names_unique(model)
