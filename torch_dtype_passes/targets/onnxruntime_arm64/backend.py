"""onnxruntime's CPU provider on Linux ARM64, from a table, so that any machine can build for it."""

from types import MappingProxyType

import onnx_ir as ir

from ...onnx.graph.builder import Builder
from ...onnx.graph.contractions import bias_after
from ...onnx.graph.nodes import DataType, constant_of, only_reader
from ...onnx.graph.signatures import Signature
from ...onnx.legalization.backend import NarrowKernel
from ..kernel_table import kernel_table
from ..onnxruntime_cpu.backend import OnnxruntimeCpu, TabulatedOnnxruntimeCpu
from ..onnxruntime_cpu.half_kernels import half_kernel_on_arm64


def _subtract_the_bias(matmul: ir.Node) -> None:
    """Keeps a session from making one Gemm of a half MatMul and its bias.

    That sum would start from the bias, and in Whisper be four times as far off.
    """
    product = matmul.outputs[0]
    if product.dtype == DataType.FLOAT16 and (bias := bias_after(matmul)):
        add = only_reader(product)
        assert add is not None
        op, stored = Builder(add), constant_of(bias)
        add.op_type = "Sub"
        add.replace_input_with(0, product)
        add.replace_input_with(
            1, op("Neg", bias) if stored is None else op.constant(-stored.numpy())
        )
    OnnxruntimeCpu.workarounds["MatMul"](matmul)


class OnnxruntimeArm64(TabulatedOnnxruntimeCpu):
    name = "onnxruntime-arm64"
    workarounds = MappingProxyType({**OnnxruntimeCpu.workarounds, "MatMul": _subtract_the_bias})
    half_sums = MappingProxyType({"MatMul": 1, "Gemm": 1, "Linear": 4, "Conv": 1})
    sums_start_at_the_bias = True

    def lacks(self, signature: Signature) -> bool:
        return not kernel_table(self.name).of(signature)

    def narrow_kernel_of(self, node: ir.Node) -> NarrowKernel | None:
        kernel, found = half_kernel_on_arm64(node), kernel_table(self.name).found
        is_wrong = node.op_type in (*found["wrong_in_half"], *found["fail_in_half"])
        return kernel and NarrowKernel(kernel.steps, is_wrong)
