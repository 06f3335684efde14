"""onnxruntime's WebGPU provider, from a table of what it did. The target needs no Vulkan."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import onnx_ir as ir

from ...onnx.graph.contractions import PRODUCTS
from ...onnx.graph.nodes import DataType, is_kernel, is_op, operand
from ...onnx.graph.signatures import Binding, Signature
from ...onnx.legalization.backend import Backend, NarrowKernel
from ...onnx.legalization.identities import subtract_the_maximum
from ..kernel_table import kernel_table
from ..onnxruntime_cpu.backend import TabulatedOnnxruntimeCpu
from ..portable.backend import Portable
from ..rounding.fused_ops import ATTENTIONS
from . import convolutions, workarounds
from .shaders import LAST_WHOLE, STEPS


def _rank(node: ir.Node) -> int:
    return len(operand(node).shape or ())


# Forms that load and may then fail. The table says which do.
FORMS: Mapping[tuple[str, str], Callable[[ir.Node], bool]] = {
    ("BatchNormalization", "in training"): lambda node: len(node.outputs) > 1,
    ("ConvTranspose", "in three dimensions"): lambda node: _rank(node) > 4,
    ("Conv", "in three dimensions"): lambda node: _rank(node) > 4,
    ("Conv", "with groups in three dimensions"): lambda node: (
        _rank(node) > 4 and node.attributes.get_int("group", 1) > 1
    ),
    ("Conv", "of 6, 9, 15, ... channels"): convolutions.misreads_channels,
    ("Conv", "padded at the end only"): convolutions.overlooks_padding,
    ("Conv", "with groups of this width"): convolutions.mixes_groups,
    ("ConvTranspose", "with groups of this width"): convolutions.mixes_groups,
    ("GridSample", "in three dimensions"): lambda node: _rank(node) > 4,
    ("MaxPool", "with indices"): lambda node: len(node.outputs) > 1,
    ("Pad", "that wraps and crops"): lambda node: (
        node.attributes.get_string("mode") == "wrap" and workarounds.has_negative_pads(node)
    ),
    ("Resize", "with antialiasing"): lambda node: bool(node.attributes.get_int("antialias")),
    ("Slice", "that goes backwards from within"): workarounds.reverses_from_within,
    ("Where", "of bools that broadcast"): workarounds.broadcasts_bools,
}


def form_of(node: ir.Node) -> str:
    """Returns the node's name in the table: the op, and its mode or its reduction if it has one."""
    options = node.attributes
    mode = options.get_string("mode") or options.get_string("reduction", "none")
    return f"{node.op_type} {mode}".removesuffix(" none")


def _has_long_axes(node: ir.Node) -> bool:
    result, weight = node.outputs[0].shape, operand(node, 1).shape
    sizes = [*(result[2:] if result else [None]), *(weight[2:] if weight else ())]
    longest = [size for size in sizes if isinstance(size, int)]
    return len(longest) < len(sizes) or max(longest) + min(longest) > LAST_WHOLE


class OnnxruntimeWebGpu(Backend):
    name = "onnxruntime-webgpu"
    workarounds = MappingProxyType(
        {
            **Portable.workarounds,
            "And": workarounds.broadcast_in_int32,
            "BatchNormalization": workarounds.on_the_cpu_if_it_has_more_results,
            "Conv": convolutions.mend_convolution,
            "ConvTranspose": convolutions.mend_convolution,
            "Expand": workarounds.expand_a_byte_in_int32,
            "MaxPool": workarounds.on_the_cpu_if_it_has_more_results,
            "ReduceLogSumExp": subtract_the_maximum,
            "Slice": workarounds.flip_before_slicing,
            "Split": workarounds.split_in_stages,
            "Where": workarounds.broadcast_in_int32,
        }
    )
    # Where the two bundles of onnxruntime-web differ, the worse one counts.
    half_sums = MappingProxyType(dict.fromkeys((*PRODUCTS, "Linear"), 1))
    falls_back_on = TabulatedOnnxruntimeCpu
    lacks_domains = TabulatedOnnxruntimeCpu.lacks_domains

    def implements(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        table, dtypes = kernel_table(self.name), set(binding.values())
        fails = DataType.FLOAT16 in dtypes and form_of(node) in table.found["fail_in_half"]
        # Some kernels name no dtypes for an operand, and no shader can read these.
        fails |= not dtypes.isdisjoint((DataType.BFLOAT16, DataType.DOUBLE))
        return table.has_kernel(signature, binding) and not fails

    def lacks(self, signature: Signature) -> bool:
        return not kernel_table(self.name).of(signature)

    def writes_out(self, node: ir.Node, signature: Signature) -> bool:
        # The default bundle of onnxruntime-web overlooks this attribute.
        is_by_tanh = is_op(node, "Gelu") and node.attributes.get_string("approximate") == "tanh"
        return is_by_tanh or super().writes_out(node, signature)

    def narrow_kernel_of(self, node: ir.Node) -> NarrowKernel | None:
        is_attention = is_kernel(node, *ATTENTIONS)
        if not is_kernel(node, *STEPS) or is_op(node, "Attention"):
            return None
        if len(node.outputs) > 1 and not is_attention:
            return None
        if is_op(node, "ReduceLogSumExp") and operand(node).dtype == DataType.FLOAT:
            return NarrowKernel(lambda op, x, *_: op("Log", op.sum_as_the_node(op("Exp", x))))
        has_shaders = self.runs_as_it_is(node) or is_op(node, "Mish")  # A session inlines that one.
        if operand(node).dtype != DataType.FLOAT16 or not has_shaders:
            return None
        if is_op(node, "ConvTranspose") and not _has_long_axes(node):
            return None
        if is_op(node, "InstanceNormalization") and not _rank(node):
            return None
        # The attention ops share their shaders, and the sweep runs one of them.
        name = "MultiHeadAttention" if is_attention else node.op_type
        is_wrong = name in kernel_table(self.name).found["wrong_in_half"]
        return NarrowKernel(STEPS[node.op_type], is_wrong)

    def objection(self, node: ir.Node) -> str | None:
        found = kernel_table(self.name).found
        forms = (form for op, form in found["refused"] if is_op(node, op))
        problem = next((form for form in forms if FORMS[node.op_type, form](node)), None)
        if is_op(node, "Split") and len(node.outputs) > found["most_split_results"]:
            problem = f"with more than {found['most_split_results']} results"
        if form_of(node) in found["fail_in_half"] and operand(node).dtype == DataType.FLOAT16:
            return "in float16"
        return problem if problem and self.runs_as_it_is(node) else super().objection(node)
