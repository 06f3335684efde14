"""TensorRT, strongly typed, from a table of what its builder took."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import onnx_ir as ir

from ..onnx.backend import ONLY_STORE, Backend, NarrowKernel
from ..onnx.graphs import HALVES, DataType, constant_of, drop_unused_outputs, is_op, operand
from ..onnx.identities import subtract_the_maximum
from ..onnx.signatures import Binding, Signature
from .kernels import kernel_table
from .tensorrt_workarounds import (
    eye_of_any_size,
    in_lower_case,
    in_two_dimensions,
    skip_for_a_scalar,
    wrap_bytes,
)

_QUANTIZATION = ("QuantizeLinear", "DequantizeLinear")
_TAKE_NO_VECTOR = ("ArgMax", "ArgMin", "LogSoftmax", "Softmax", "TopK")
# How its parser writes these ops. Each step is a layer in the op's own dtype.
_STEPS: Mapping[str, Callable[..., ir.Value]] = {
    "LogSoftmax": lambda op, x: op("Log", op.show(op("Softmax", x, **op.options))),
    "ReduceL2": lambda op, x, *_: op("Sqrt", op.show(op.sum_as_the_node(op.show(op("Mul", x, x))))),
    "ReduceLogSum": lambda op, x, *_: op("Log", op.show(op.sum_as_the_node(x))),
    "ReduceLogSumExp": lambda op, x, *_: op("Log", op.sum_as_the_node(op.show(op("Exp", x)))),
}


class TensorRt(Backend):
    name = "tensorrt"
    workarounds = MappingProxyType(
        {
            "Cast": wrap_bytes,
            "Einsum": in_lower_case,
            "EyeLike": eye_of_any_size,
            "ReduceLogSumExp": subtract_the_maximum,
            **dict.fromkeys(("LayerNormalization", "MaxPool"), drop_unused_outputs),
            **dict.fromkeys(_TAKE_NO_VECTOR, in_two_dimensions),
            **dict.fromkeys(
                ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"),
                skip_for_a_scalar,
            ),
        }
    )
    written_out = ("LogSoftmax",)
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
        can_store = self.stand_ins.keys().isdisjoint(binding.values())
        return can_store and kernel_table(self.name).has_kernel(signature, binding)

    def lacks(self, signature: Signature) -> bool:
        return not kernel_table(self.name).of(signature)

    def narrow_kernel_of(self, node: ir.Node) -> NarrowKernel | None:
        is_float = is_op(node, *_STEPS) and operand(node).dtype in (*HALVES, DataType.FLOAT)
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
        options = node.attributes

        def exceeds_one(name: str) -> bool:
            return max(options.get_ints(name, [1])) > 1

        match node.op_type:
            case "ScatterElements" | "ScatterND" if (
                options.get_string("reduction", "none") != "none"
            ):
                return "with a reduction"
            case "MaxPool" | "LayerNormalization" if len(node.outputs) > 1:
                return "with more than its first output"
            case "MaxPool" | "AveragePool" if exceeds_one("dilations"):
                return "with a dilation"
            case "ConvTranspose" if exceeds_one("strides") and exceeds_one("dilations"):
                return "with both a stride and a dilation"
            case "Conv" | "ConvTranspose" if (
                shape := operand(node, 1).shape
            ) and shape.is_dynamic():
                return "with weights of a dynamic size"
            case "EyeLike" if (shape := operand(node).shape) and shape.is_dynamic():
                return "of a dynamic size"
            case op if op in _TAKE_NO_VECTOR and len(operand(node).shape or ()) == 1:
                return "on a vector"
            case "Resize" if options.get_int("antialias"):
                return "with antialiasing"
            case "STFT" if node.inputs[2:3] not in ((), (None,)) and not constant_of(
                operand(node, 2)
            ):
                return "with a window that is no constant"
        return None
