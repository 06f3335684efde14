"""onnxruntime's CPU provider."""

from types import MappingProxyType

import onnx_ir as ir

from ..errors import DtypeError
from ..onnx.backend import Backend
from ..onnx.graphs import HALVES, DataType, is_op
from ..onnx.signatures import Binding, Signature
from . import cpu_workarounds, noise
from .kernels import kernel_table
from .portable import Portable
from .probing import has_opset, loads
from .sessions import require_onnxruntime


def _fails_at_run_time(node: ir.Node, binding: Binding) -> bool:
    """Whether a kernel that loads fails once it runs."""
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
    """As installed."""

    name = "onnxruntime-cpu"
    workarounds = MappingProxyType(
        {
            **Portable.workarounds,
            "Cast": cpu_workarounds.overflow_to_infinity,
            "DFT": cpu_workarounds.mend_fourier_transform,
            "MatMul": cpu_workarounds.hide_batch_transposes,
            "Pad": cpu_workarounds.pad_nothing_plainly,
            "ReduceSum": cpu_workarounds.sum_exactly,
            "Sigmoid": cpu_workarounds.keep_sigmoid_tail,
            "STFT": cpu_workarounds.mend_fourier_transform,
        }
    )
    rewrites = MappingProxyType(
        {"RandomUniformLike": noise.random_uniform, "RandomNormalLike": noise.random_normal}
    )

    @classmethod
    def require_installed(cls) -> None:
        require_onnxruntime(f"The target {cls.name!r}")

    def require_opset(self) -> None:
        if not has_opset(self.opset):
            newest = max(filter(has_opset, range(7, self.opset)), default=7)
            raise DtypeError(
                f"The installed onnxruntime {require_onnxruntime('It').__version__} cannot load "
                f"opset {self.opset}. Upgrade it, or export with opset_version={newest}."
            )

    def implements(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        if is_op(node, "Constant"):
            return True
        return not _fails_at_run_time(node, binding) and loads(node, signature, binding, self.opset)


class TabulatedOnnxruntimeCpu(Backend):
    """As it is beside the CUDA provider, on another machine."""

    name = OnnxruntimeCpu.name
    workarounds = OnnxruntimeCpu.workarounds
    rewrites = OnnxruntimeCpu.rewrites

    def implements(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        # It runs float16 ops with its float32 kernels by itself.
        in_float32 = {n: DataType.FLOAT if d == DataType.FLOAT16 else d for n, d in binding.items()}
        return not _fails_at_run_time(node, binding) and any(
            kernel_table(self.name).has_kernel(signature, dtypes)
            for dtypes in (binding, in_float32)
        )
