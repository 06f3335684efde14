"""onnxruntime's CUDA provider, from a table: it needs neither a GPU nor onnxruntime."""

import onnx_ir as ir

from ..onnx.backend import Backend
from ..onnx.graphs import DataType, is_op
from ..onnx.signatures import Binding, Signature
from .kernels import kernel_table
from .onnxruntime_cpu import TabulatedOnnxruntimeCpu
from .portable import Portable


def _fails_at_run_time(node: ir.Node, binding: Binding) -> bool:
    reduces = is_op(node, "ScatterND") and node.attributes.get_string("reduction", "none") != "none"
    return reduces and binding["T"] not in (DataType.FLOAT, DataType.FLOAT16)


class OnnxruntimeCuda(Backend):
    name = "onnxruntime-cuda"
    workarounds = Portable.workarounds
    narrow_kernels = ("ReduceMean", "CumSum")
    falls_back_on = TabulatedOnnxruntimeCpu

    def implements(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        return is_op(node, "Constant") or (
            kernel_table(self.name).has_kernel(signature, binding)
            and not _fails_at_run_time(node, binding)
        )

    def lacks(self, signature: Signature) -> bool:
        return not kernel_table(self.name).of(signature)
