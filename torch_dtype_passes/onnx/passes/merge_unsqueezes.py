"""Makes one Unsqueeze of two in a row. onnxscript's rule takes only those of a single axis each."""

import onnx_ir as ir

from ..graph.builder import Builder
from ..graph.nodes import DataType, integers_in, is_op, operand


class MergeUnsqueezes(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for second in model.graph.all_nodes():
            if (later := _axes(second)) and (earlier := _axes(first := operand(second).producer())):
                assert first is not None
                others = [
                    axis for axis in range(max(earlier) + len(later) + 1) if axis not in later
                ]
                axes = sorted([*later, *(others[axis] for axis in earlier)])
                second.replace_input_with(0, operand(first))
                second.replace_input_with(1, Builder(second, DataType.INT64).constant(axes))
                modified = True
        return ir.passes.PassResult(model, modified)


def _axes(node: ir.Node | None) -> list[int] | None:
    """Returns the axes of an Unsqueeze, if they are constant and count from the front."""
    axes = integers_in(node.inputs[-1]) if node and is_op(node, "Unsqueeze") else None
    return axes if node and len(node.inputs) == 2 and axes and min(axes) >= 0 else None
