"""Stores a weight in half if it is only ever read through a cast to half, as under autocast.

y = MatMul(x, Cast(w_float32, float16))     ->      y = MatMul(x, w_float16)
"""

import onnx_ir as ir

from ..files.weights import converted
from ..graph.nodes import ONNX_HALVES, READS_SHAPE, DataType, is_op, is_weight, set_dtype


class StoreCastWeights(ir.passes.InPlacePass):
    """Leaves the casts, which now change nothing, for constant folding to take out."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for weight in (value for graph in model.graphs() for value in graph.initializers.values()):
            if (half := _only_read_as(weight)) and weight.const_value is not None:
                weight.const_value = converted(weight.const_value, half)
                set_dtype(weight, half)
                modified = True
        return ir.passes.PassResult(model, modified)


def _only_read_as(weight: ir.Value) -> DataType | None:
    is_exposed = weight.is_graph_input() or weight.is_graph_output()
    if weight.dtype != DataType.FLOAT or not is_weight(weight) or is_exposed:
        return None
    readers = (node for node in weight.consumers() if not is_op(node, *READS_SHAPE))
    dtypes = {node.outputs[0].dtype if is_op(node, "Cast") else None for node in readers}
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= ONNX_HALVES else None
