"""onnxruntime's CUDA provider, with the CPU provider that every session falls back on."""

from ..errors import DtypeError
from ..onnx.signatures import Binding, Signature
from .kernels import has_kernel
from .onnxruntime_cpu import OnnxruntimeCpu
from .sessions import require_onnxruntime

_PROVIDER = "CUDAExecutionProvider"


class OnnxruntimeCuda(OnnxruntimeCpu):
    name = "onnxruntime-cuda"

    @classmethod
    def require_installed(cls) -> None:
        runtime = require_onnxruntime(f"The target {cls.name!r}", "gpu")
        if _PROVIDER not in runtime.get_available_providers():
            raise DtypeError(
                f"The target {cls.name!r} needs onnxruntime's {_PROVIDER}, which is not "
                "installed. Replace onnxruntime by the [gpu] extra (onnxruntime-gpu), "
                "or use the target 'onnx'."
            )

    def has_kernel(self, signature: Signature, binding: Binding) -> bool:
        return has_kernel(_PROVIDER, signature, binding) or super().has_kernel(signature, binding)
