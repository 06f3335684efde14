"""Writes a GELU that is spelled out as the one op, from opset 20.

In half, the op has no ``x ** 3`` that could overflow.
"""

import onnx_ir as ir

from ..graph.builder import Builder, replace_pattern
from ..graph.nodes import opset_of
from ..graph.patterns import GELU_OPSET, PATTERN_DTYPES, Gelu, gelu_at, patterns_to_fuse


class FuseGelu(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for gelu in patterns_to_fuse(model, gelu_at) if opset_of(model) >= GELU_OPSET else ():
            if _fits_the_op(gelu):
                last = gelu.nodes[-1]
                op = Builder(last, gelu.x.dtype)
                replace_pattern(last, op("Gelu", gelu.x, approximate=gelu.approximate), "model")
                modified = True
        return ir.passes.PassResult(model, modified)


def _fits_the_op(gelu: Gelu) -> bool:
    dtypes = {node.outputs[0].dtype for node in gelu.nodes}
    gains_an_axis = gelu.x.shape == () and gelu.nodes[-1].outputs[0].shape != ()
    return len(dtypes) == 1 and dtypes <= PATTERN_DTYPES and not gains_an_axis
