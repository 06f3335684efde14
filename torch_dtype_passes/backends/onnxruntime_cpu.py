"""onnxruntime's CPU provider."""

from types import MappingProxyType

import onnx_ir as ir

from ..onnx.backend import Backend
from ..onnx.graphs import HALVES, DataType, cast_before, cast_result, is_lossless, is_op, operand
from ..onnx.identities import Builder, apply_rewrite
from ..onnx.signatures import Binding, Signature
from .kernels import has_kernel, is_inlined
from .sessions import require_onnxruntime

_PROVIDER = "CPUExecutionProvider"
_PART_KEY = "pkg.torch_dtype_passes.exact_sum"


def _sum_in_two_parts(op: Builder, x: ir.Value, *axes: ir.Value) -> ir.Value:
    options = {name: attribute.value for name, attribute in op.node.attributes.items()}
    op.node.metadata_props[_PART_KEY] = "1"  # New nodes inherit it.
    low = op("Mod", x, 2**32)
    high = op("Div", op("Sub", x, low), 2**32)
    sums = [op("ReduceSum", part, *axes, **options) for part in (low, high)]
    return op("Add", sums[0], op("Mul", sums[1], 2**32))


def _sum_exactly(node: ir.Node) -> None:
    """onnxruntime adds integers in float64, which drops digits past 2**53 and does not wrap.

    Sums of 32-bit values stay exact, so an int64 one is made of two of those.
    """
    dtype = operand(node).dtype
    if _PART_KEY in node.metadata_props or dtype not in (DataType.INT32, DataType.INT64):
        return
    if dtype == DataType.INT32:
        node.replace_input_with(0, cast_before(node, operand(node), DataType.INT64, "target"))
        cast_result(node.outputs[0], DataType.INT64, "target")
    source = operand(node).producer()
    if source and is_op(source, "Cast") and is_lossless(operand(source).dtype, DataType.INT32):
        return
    apply_rewrite(node, _sum_in_two_parts)


class OnnxruntimeCpu(Backend):
    name = "onnxruntime-cpu"
    workarounds = MappingProxyType({"ReduceSum": _sum_exactly})

    @classmethod
    def require_installed(cls) -> None:
        require_onnxruntime(f"The target {cls.name!r}")

    def implements(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        if is_op(node, "Constant"):
            return True
        reduces = node.attributes.get_string("reduction", "none") != "none"
        if is_op(node, "ScatterElements", "ScatterND") and reduces and binding["T"] in HALVES:
            return False  # The kernel is registered for half, but refuses to reduce in it.
        return self.has_kernel(signature, binding) or is_inlined(
            node, signature, binding, self.opset
        )

    def has_kernel(self, signature: Signature, binding: Binding) -> bool:
        # It runs float16 ops with its float32 kernels by itself.
        in_float32 = {n: DataType.FLOAT if d == DataType.FLOAT16 else d for n, d in binding.items()}
        return any(has_kernel(_PROVIDER, signature, dtypes) for dtypes in (binding, in_float32))
