"""What the CPU provider's float16 kernels do inside on ARM64. On x86 it has none that round so.

A file is often built on one machine and served on the other, so both targets avoid the worst.
"""

import functools
from collections.abc import Callable, Mapping

import onnx_ir as ir

from ...onnx.graph.nodes import DataType, is_kernel, is_op, operand
from ...onnx.legalization.backend import NarrowKernel
from ..rounding.functions import erf_in_steps, gelu_in_steps
from ..rounding.fused_ops import attention_in_steps, quantized_product_in_steps
from ..rounding.half_accumulator import Order
from ..rounding.reductions import average_pool
from ..rounding.steps import Steps


def _softmax(op: Steps, x: ir.Value) -> ir.Value:
    axes = [op.options.get("axis", -1)]
    powers = op("Exp", op("Sub", x, op.reduce("ReduceMax", x, axes)))
    return op("Div", powers, op.show(op.reduce("ReduceSum", powers, axes)))


_STEPS: Mapping[str, Callable[..., ir.Value]] = {
    "AveragePool": average_pool,
    "GlobalAveragePool": average_pool,
    "Erf": erf_in_steps,
    "Gelu": gelu_in_steps,
    "FastGelu": gelu_in_steps,
    "Attention": functools.partial(attention_in_steps, Order(block=8)),
    "MatMulNBits": functools.partial(quantized_product_in_steps, Order()),
    "ReduceSumSquare": lambda op, x, *_: op.down(op.sum_as_the_node(op.up(op("Mul", x, x)))),
    "Softmax": _softmax,
}
# These are off by a tenth or more on ordinary values, or do not load.
GROSSLY_WRONG = ("AveragePool", "GlobalAveragePool", "Erf")


def half_kernel_on_arm64(node: ir.Node) -> NarrowKernel | None:
    if not is_kernel(node, *_STEPS) or operand(node).dtype != DataType.FLOAT16:
        return None
    if node.domain and node.op_type == "Attention":  # Only ONNX's own has a half kernel.
        return None
    if is_op(node, "Softmax") and not _has_a_huge_axis(node):
        return None
    return NarrowKernel(_STEPS[node.op_type])


def _has_a_huge_axis(softmax: ir.Node) -> bool:
    """Whether its total, which is at most the axis' length, can outgrow float16."""
    shape = operand(softmax).shape
    length = shape[softmax.attributes.get_int("axis", -1)] if shape else None
    return isinstance(length, int) and length > float(DataType.FLOAT16.max)
