"""onnxruntime's CPU provider on Linux ARM64, from a table, so that any machine can build for it."""

from types import MappingProxyType

import onnx_ir as ir

from ...onnx.graph.signatures import Signature
from ...onnx.legalization.backend import NarrowKernel
from ..kernel_table import kernel_table
from ..onnxruntime_cpu.backend import TabulatedOnnxruntimeCpu
from ..onnxruntime_cpu.half_kernels import half_kernel_on_arm64


class OnnxruntimeArm64(TabulatedOnnxruntimeCpu):
    name = "onnxruntime-arm64"
    half_sums = MappingProxyType({"MatMul": 1, "Gemm": 1, "Linear": 4, "Conv": 1})
    sums_start_at_the_bias = True

    def lacks(self, signature: Signature) -> bool:
        return not kernel_table(self.name).of(signature)

    def narrow_kernel_of(self, node: ir.Node) -> NarrowKernel | None:
        kernel, found = half_kernel_on_arm64(node), kernel_table(self.name).found
        is_wrong = node.op_type in (*found["wrong_in_half"], *found["fail_in_half"])
        return kernel and NarrowKernel(kernel.steps, is_wrong)
