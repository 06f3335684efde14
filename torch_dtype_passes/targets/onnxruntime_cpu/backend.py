"""onnxruntime's CPU provider."""

from types import MappingProxyType

import onnx_ir as ir

from ...errors import DtypeError
from ...onnx.graph.nodes import ONNX_HALVES, DataType, is_op
from ...onnx.graph.signatures import Binding, Signature
from ...onnx.legalization.backend import Backend, NarrowKernel
from ..kernel_table import kernel_table
from ..portable.backend import Portable
from . import random_ops, workarounds
from .half_kernels import GROSSLY_WRONG, half_kernel_on_arm64
from .probe import has_opset, loads
from .session import require_onnxruntime


def _fails_at_run_time(node: ir.Node, binding: Binding) -> bool:
    """Whether a kernel that loads by itself fails in a real session."""
    match node.op_type if not node.domain else None:
        case "ScatterElements" | "ScatterND":
            reduction = node.attributes.get_string("reduction", "none")
            orders_bools = reduction in ("min", "max") and binding["T"] == DataType.BOOL
            return orders_bools or (reduction != "none" and binding["T"] in ONNX_HALVES)
        case "Resize":
            return node.attributes.get_string("mode") == "cubic" and binding["T1"].is_integer()
        case "MaxPool":  # On ARM64 a session swaps it for a kernel that starts at opset 12.
            return binding["T"] == DataType.FLOAT16 and (node.version or 12) < 12
        case "GRU" | "LSTM":
            return binding["T"] == DataType.DOUBLE
        case "RandomNormalLike" | "RandomUniformLike":
            return binding["T2"] in ONNX_HALVES
    return False


def _is_in_the_table(name: str, signature: Signature, binding: Binding) -> bool:
    # Where it has no float16 kernel, it runs the float32 one by itself.
    in_float32 = {n: DataType.FLOAT if d == DataType.FLOAT16 else d for n, d in binding.items()}
    table = kernel_table(name)
    return table.has_kernel(signature, binding) or table.has_kernel(signature, in_float32)


class OnnxruntimeCpu(Backend):
    """The CPU provider as it is installed, which is asked what it can load."""

    name = "onnxruntime-cpu"
    lacks_domains = ("ai.onnx.preview",)
    workarounds = MappingProxyType(
        {
            **Portable.workarounds,
            "Cast": workarounds.overflow_to_infinity,
            "DFT": workarounds.mend_fourier_transform,
            "Pad": workarounds.pad_nothing_plainly,
            "ReduceSum": workarounds.sum_exactly,
            "Sigmoid": workarounds.keep_sigmoid_tail,
            "STFT": workarounds.mend_fourier_transform,
        }
    )
    refinements = ("DFT", "STFT")
    rewrites = MappingProxyType(
        {
            "RandomUniformLike": random_ops.random_uniform,
            "RandomNormalLike": random_ops.random_normal,
        }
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
        if signature.is_contrib:  # Many need their operands' shapes, and so cannot be asked alone.
            return _is_in_the_table(self.name, signature, binding)
        return not _fails_at_run_time(node, binding) and loads(node, signature, binding, self.opset)

    def narrow_kernel_of(self, node: ir.Node) -> NarrowKernel | None:
        return half_kernel_on_arm64(node) if is_op(node, *GROSSLY_WRONG) else None


class TabulatedOnnxruntimeCpu(Backend):
    """The CPU provider as a table describes it.

    A GPU provider on another machine falls back on it.
    """

    name = OnnxruntimeCpu.name
    workarounds = OnnxruntimeCpu.workarounds
    refinements = OnnxruntimeCpu.refinements
    rewrites = OnnxruntimeCpu.rewrites
    lacks_domains = OnnxruntimeCpu.lacks_domains

    def implements(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        return not _fails_at_run_time(node, binding) and _is_in_the_table(
            self.name, signature, binding
        )
