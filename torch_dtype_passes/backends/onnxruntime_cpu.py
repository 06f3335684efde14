"""onnxruntime's CPU provider."""

from types import MappingProxyType

import onnx_ir as ir

from ..onnx.backend import Backend
from ..onnx.graphs import (
    HALVES,
    DataType,
    is_op,
)
from ..onnx.signatures import Binding, Signature
from . import noise, workarounds
from .kernels import has_kernel, is_inlined
from .sessions import require_onnxruntime

_PROVIDER = "CPUExecutionProvider"


def _fails_at_run_time(node: ir.Node, binding: Binding) -> bool:
    """Whether a kernel does less than the registry says."""
    match node.op_type:
        case "ScatterElements" | "ScatterND":
            reduction = node.attributes.get_string("reduction", "none")
            orders_bools = reduction in ("min", "max") and binding["T"] == DataType.BOOL
            return orders_bools or (reduction != "none" and binding["T"] in HALVES)
        case "Resize":
            return node.attributes.get_string("mode") == "cubic" and binding["T1"].is_integer()
        case "GRU" | "LSTM":
            return binding["T"] == DataType.DOUBLE
        case "RandomNormalLike" | "RandomUniformLike":
            return binding["T2"] in HALVES
    return False


class OnnxruntimeCpu(Backend):
    name = "onnxruntime-cpu"
    workarounds = MappingProxyType(
        {
            "Cast": workarounds.overflow_to_infinity,
            "DFT": workarounds.mend_fourier_transform,
            "MatMul": workarounds.hide_batch_transposes,
            "ReduceSum": workarounds.sum_exactly,
            "STFT": workarounds.mend_fourier_transform,
        }
    )
    rewrites = MappingProxyType(
        {"RandomUniformLike": noise.random_uniform, "RandomNormalLike": noise.random_normal}
    )

    @classmethod
    def require_installed(cls) -> None:
        require_onnxruntime(f"The target {cls.name!r}")

    def implements(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        if is_op(node, "Constant"):
            return True
        if _fails_at_run_time(node, binding):
            return False
        return self.has_kernel(signature, binding) or is_inlined(
            node, signature, binding, self.opset
        )

    def has_kernel(self, signature: Signature, binding: Binding) -> bool:
        # It runs float16 ops with its float32 kernels by itself.
        in_float32 = {n: DataType.FLOAT if d == DataType.FLOAT16 else d for n, d in binding.items()}
        return any(has_kernel(_PROVIDER, signature, dtypes) for dtypes in (binding, in_float32))
