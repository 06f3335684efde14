"""onnxruntime's CUDA provider, from a table: it needs neither a GPU nor onnxruntime."""

from collections.abc import Callable, Mapping

import onnx_ir as ir

from ...onnx.graph.nodes import ONNX_HALVES, DataType, is_op, operand
from ...onnx.graph.proofs import reduced_axes, sums_safely_in_half
from ...onnx.graph.signatures import Binding, Signature
from ...onnx.legalization.backend import Backend, NarrowKernel
from ..kernel_table import kernel_table
from ..onnxruntime_cpu.backend import TabulatedOnnxruntimeCpu
from ..portable.backend import Portable
from ..rounding.half_accumulator import Order
from ..rounding.reductions import divided_by_count, running_sum

_STEPS: Mapping[str, Callable[..., ir.Value]] = {
    "CumSum": running_sum,
    "ReduceMean": lambda op, x, *_: divided_by_count(op, x, op.show(op.sum_as_the_node(x))),
    "ReduceSum": lambda op, x, *_: op.half_sum(x, Order()),  # The worst order that it may have.
}


def _sums_leading_axes(node: ir.Node) -> bool:
    """Whether the sum is over leading axes.

    Only then does the kernel accumulate in its half result.
    """
    axes, shape = reduced_axes(node), operand(node).shape
    if axes is None or shape is None:
        return True
    first = next((axis for axis, size in enumerate(shape) if size != 1), 0)
    return 0 in axes or (first in axes and len(shape) - 1 not in axes)


def _fails_at_run_time(node: ir.Node, binding: Binding) -> bool:
    reduces = is_op(node, "ScatterND") and node.attributes.get_string("reduction", "none") != "none"
    return reduces and binding["T"] not in (DataType.FLOAT, DataType.FLOAT16)


class OnnxruntimeCuda(Backend):
    name = "onnxruntime-cuda"
    workarounds = Portable.workarounds
    has_contrib_norms = True  # Its ReduceMean sums in half, so a written-out norm needs float32.
    falls_back_on = TabulatedOnnxruntimeCpu
    lacks_domains = TabulatedOnnxruntimeCpu.lacks_domains

    def implements(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        has_kernel = kernel_table(self.name).has_kernel(signature, binding)
        return has_kernel and not _fails_at_run_time(node, binding)

    def lacks(self, signature: Signature) -> bool:
        return not kernel_table(self.name).of(signature)

    def narrow_kernel_of(self, node: ir.Node) -> NarrowKernel | None:
        if not is_op(node, *_STEPS) or operand(node).dtype not in ONNX_HALVES:
            return None
        if is_op(node, "ReduceSum") and not _sums_leading_axes(node):
            return None
        return NarrowKernel(_STEPS[node.op_type], is_wrong=not sums_safely_in_half(node))
