"""TensorRT, strongly typed: what the RTX edition's builder took, and what mainline adds."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import ClassVar

import onnx_ir as ir

from ...onnx.graph.nodes import (
    ONNX_HALVES,
    DataType,
    constant_of,
    drop_unused_outputs,
    is_op,
    operand,
)
from ...onnx.graph.signatures import Binding, Signature
from ...onnx.legalization.backend import ONLY_STORE, Backend, NarrowKernel
from ...onnx.legalization.identities import subtract_the_maximum
from ..kernel_table import kernel_table
from .limits import TAKE_NO_VECTOR, is_fused, objection_to
from .workarounds import (
    dequantize_by_hand,
    eye_of_any_size,
    in_lower_case,
    in_two_dimensions,
    name_the_axes,
    skip_for_a_scalar,
    wrap_bytes,
)

_QUANTIZATION = ("QuantizeLinear", "DequantizeLinear")
# How its parser writes these ops. Each step is a layer in the op's own dtype, and none subtracts
# a maximum, so a half LogSoftmax is -inf from 17 below the top.
_STEPS: Mapping[str, Callable[..., ir.Value]] = {
    "LogSoftmax": lambda op, x: op("Log", op.show(op("Softmax", x, **op.options))),
    "ReduceL2": lambda op, x, *_: op("Sqrt", op.show(op.sum_as_the_node(op.show(op("Mul", x, x))))),
    "ReduceLogSum": lambda op, x, *_: op("Log", op.show(op.sum_as_the_node(x))),
    "ReduceLogSumExp": lambda op, x, *_: op("Log", op.sum_as_the_node(op.show(op("Exp", x)))),
}


class TensorRtRtx(Backend):
    name = "tensorrt-rtx"
    tables: ClassVar[tuple[str, ...]] = (name,)
    workarounds = MappingProxyType(
        {
            "Cast": wrap_bytes,
            "Einsum": in_lower_case,
            "EyeLike": eye_of_any_size,
            "Squeeze": name_the_axes,
            "ReduceLogSumExp": subtract_the_maximum,
            **dict.fromkeys(("Attention", "LayerNormalization", "MaxPool"), drop_unused_outputs),
            **dict.fromkeys(TAKE_NO_VECTOR, in_two_dimensions),
            **dict.fromkeys(
                ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"),
                skip_for_a_scalar,
            ),
        }
    )
    rewrites = MappingProxyType({"DequantizeLinear": dequantize_by_hand})
    lacks_domains = ("ai.onnx.",)
    # Its builder may choose such a kernel. A tensor core takes 16 terms at a time.
    half_sums = MappingProxyType(dict.fromkeys(("MatMul", "Gemm", "Linear", "Einsum"), 16))
    stand_ins = MappingProxyType(
        {
            DataType.INT16: DataType.INT32,
            DataType.UINT16: DataType.INT32,
            DataType.UINT32: DataType.INT64,
            DataType.UINT64: DataType.INT64,
            DataType.DOUBLE: DataType.FLOAT,  # Its parser does this too, without a word.
        }
    )

    def implements(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        if node.op_type in ONLY_STORE:
            binding = {name: self.stand_ins.get(dtype, dtype) for name, dtype in binding.items()}
        if is_op(node, "Clip") and binding["T"] == DataType.INT8:
            return False  # It builds only with both bounds.
        can_store = self.stand_ins.keys().isdisjoint(binding.values())
        if signature.name.endswith("_TRT"):  # One of its plugins.
            return can_store
        return can_store and any(
            kernel_table(name).has_kernel(signature, binding) for name in self.tables
        )

    def lacks(self, signature: Signature) -> bool:
        return not any(kernel_table(name).of(signature) for name in self.tables)

    def writes_out(self, node: ir.Node, signature: Signature) -> bool:
        if is_op(node, "AffineGrid"):  # Its definition has branches that do not build.
            return False
        is_unfused = is_op(node, "Attention") and not is_fused(node)
        return is_unfused or is_op(node, "LogSoftmax") or super().writes_out(node, signature)

    def narrow_kernel_of(self, node: ir.Node) -> NarrowKernel | None:
        is_float = is_op(node, *_STEPS) and operand(node).dtype in (*ONNX_HALVES, DataType.FLOAT)
        return NarrowKernel(_STEPS[node.op_type]) if is_float else None

    def stand_in_for(self, value: ir.Value) -> DataType | None:
        if value.dtype not in (DataType.INT8, DataType.UINT8):
            return super().stand_in_for(value)
        # It takes an 8-bit constant for a quantized one, and has uint8 at the interface only.
        is_inside = not (value.is_graph_input() or value.is_graph_output())
        is_refused = constant_of(value) is not None or (is_inside and value.dtype == DataType.UINT8)
        is_quantized = any(is_op(n, *_QUANTIZATION) for n in (value.producer(), *value.consumers()))
        return DataType.INT32 if is_refused and not is_quantized else None

    def objection(self, node: ir.Node) -> str | None:
        return super().objection(node) or objection_to(node)


class TensorRt(TensorRtRtx):
    """Mainline TensorRT.

    It shares a parser with the RTX edition, and has no builder that runs without a GPU.
    """

    name = "tensorrt"
    tables = (TensorRtRtx.name, name)
