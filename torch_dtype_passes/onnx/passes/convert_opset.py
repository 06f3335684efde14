"""Converts the graph to another opset, and keeps the nodes' metadata."""

import onnx_ir as ir
from onnxscript import version_converter

from ...errors import DtypeError, InputError
from ..files.weights import load_small_weights
from ..graph.metadata import keeping_metadata
from ..graph.nodes import opset_of
from ..legalization.backend import NEWEST_OPSET


class ConvertOpset(ir.passes.InPlacePass):
    """Converts with onnxscript. A graph that cannot be converted keeps its opset."""

    def __init__(self, opset: int) -> None:
        super().__init__()
        self._opset = opset

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        before = opset_of(model)
        with keeping_metadata(model):
            version_converter.convert_version(model, self._opset, fallback=True)
        return ir.passes.PassResult(model, opset_of(model) != before)


def with_newer_opset(given: ir.Model, opset: int) -> ir.Model:
    """Returns a copy of a user's model at that opset. It shares the weights."""
    own, model = opset_of(given), given.clone()
    if not isinstance(opset, int) or not own <= opset <= NEWEST_OPSET:
        raise InputError(
            f"The model has opset {own}, and opset_version={opset!r} can only raise that. Give one "
            f"from {own} to {NEWEST_OPSET}, or leave it out."
        )
    load_small_weights(model)
    ConvertOpset(opset)(model)
    if opset_of(model) != opset:
        raise DtypeError(
            f"ONNX's converter cannot take the model from opset {own} to {opset}. Try an older "
            "opset, or leave opset_version= out."
        )
    return model
