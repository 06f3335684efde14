"""Writes a GELU that is spelled out as the one op, from opset 20.

In half, the op has no ``x ** 3`` that could overflow.
"""

import onnx_ir as ir

from ..graph.builder import Builder, replace_pattern
from ..graph.nodes import opset_of
from ..graph.patterns import AS_WRITTEN, GELU_OPSET, PATTERN_DTYPES, Gelu, gelu_at


class FuseGelu(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for last in list(model.graph.all_nodes()) if opset_of(model) >= GELU_OPSET else ():
            if (gelu := gelu_at(last)) and _fits_the_op(gelu) and AS_WRITTEN not in last.meta:
                op = Builder(last, gelu.x.dtype)
                replace_pattern(last, op("Gelu", gelu.x, approximate=gelu.approximate), "model")
                modified = True
        return ir.passes.PassResult(model, modified)


def _fits_the_op(gelu: Gelu) -> bool:
    dtypes = {node.outputs[0].dtype for node in gelu.nodes}
    gains_an_axis = gelu.x.shape == () and gelu.nodes[-1].outputs[0].shape != ()
    return len(dtypes) == 1 and dtypes <= PATTERN_DTYPES and not gains_an_axis
