"""Converts the graph to another opset, and keeps the nodes' metadata."""

import onnx_ir as ir
from onnxscript import version_converter

from ..graph.metadata import keeping_metadata
from ..graph.nodes import opset_of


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
