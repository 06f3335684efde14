"""Inlines local functions: one may be called with several dtypes, so it cannot be typed."""

import onnx_ir as ir
from onnx_ir.passes import common


class InlineFunctions(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if not model.functions:
            return ir.passes.PassResult(model, modified=False)
        return ir.passes.Sequential(
            common.InlinePass(), common.RemoveUnusedFunctionsPass(), common.RemoveUnusedOpsetsPass()
        )(model)
