"""Imports the default domain, and raises the IR version to one that has the graph's opset."""

import onnx
import onnx_ir as ir

from ..graph.nodes import opset_of

_FIRST_WITH_NODE_METADATA = 10


class DeclareVersions(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        before = model.ir_version, dict(model.opset_imports)
        if any(not node.domain for node in model.graph.all_nodes()):
            model.opset_imports[""] = opset_of(model)
        opsets = [onnx.helper.make_opsetid("", opset_of(model))]
        needed = onnx.helper.find_min_ir_version_for(opsets, True)
        model.ir_version = max(model.ir_version, needed, _FIRST_WITH_NODE_METADATA)
        return ir.passes.PassResult(model, (model.ir_version, model.opset_imports) != before)
