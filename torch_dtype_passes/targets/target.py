"""`Target`: how users name or describe a backend."""

import platform
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx
import torch

from ..errors import InputError
from ..onnx.graph.nodes import TO_ONNX
from ..onnx.legalization.backend import Backend
from .onnxruntime_arm64.backend import OnnxruntimeArm64
from .onnxruntime_cpu.backend import OnnxruntimeCpu
from .onnxruntime_cuda.backend import OnnxruntimeCuda
from .onnxruntime_webgpu.backend import OnnxruntimeWebGpu
from .portable.backend import Portable
from .tensorrt.backend import TensorRt, TensorRtRtx

_BACKENDS = {
    backend.name: backend
    for backend in (
        Portable,
        OnnxruntimeCpu,
        OnnxruntimeArm64,
        OnnxruntimeCuda,
        OnnxruntimeWebGpu,
        TensorRt,
        TensorRtRtx,
    )
}


@dataclass(frozen=True)
class Target:
    """A backend, described by how it differs from a built-in one.

    Attributes:
        base: ``"onnx"``, ``"onnxruntime-cpu"``, ``"onnxruntime-arm64"``, ``"onnxruntime-cuda"``,
            ``"onnxruntime-webgpu"``, ``"tensorrt"`` or ``"tensorrt-rtx"``.
        unsupported_dtypes: Dtypes that the backend stores and casts, but does not compute in.
        op_dtypes: For an ONNX op's name, the only dtypes that the backend runs it in.
        allow_narrowing: Whether an op may run in a dtype that loses precision or range, when the
            backend has no exact way to run it.
    """

    base: str = "onnx"
    unsupported_dtypes: Collection[torch.dtype] = ()
    op_dtypes: Mapping[str, Collection[torch.dtype]] = field(default_factory=dict)
    allow_narrowing: bool = False

    def __post_init__(self) -> None:
        if self.base not in _BACKENDS:
            raise InputError(
                f"Unknown target {self.base!r}. Use one of {list(_BACKENDS)}, or a Target."
            )
        if unknown := [name for name in self.op_dtypes if not onnx.defs.has(name)]:
            raise InputError(
                f"Target(op_dtypes=) names {unknown}. Use ONNX op names, such as 'Conv'."
            )
        for dtypes in (self.unsupported_dtypes, *self.op_dtypes.values()):
            if not isinstance(dtypes, Collection) or not all(dtype in TO_ONNX for dtype in dtypes):
                raise TypeError(
                    f"Target takes lists of dtypes, such as [torch.float16], not {dtypes!r}."
                )


def as_target(target: str | Target) -> Target:
    """Returns the `Target` for a name, and checks that its runtime is installed."""
    if not isinstance(target, str | Target):
        raise TypeError(f"target= takes one of {list(_BACKENDS)} or a Target, not {target!r}.")
    target = Target(target) if isinstance(target, str) else target
    _BACKENDS[target.base].require_installed()
    return target


def backend_for(target: Target, opset: int) -> Backend:
    is_on_arm64 = (platform.system(), platform.machine()) == ("Linux", "aarch64")
    backend = _BACKENDS[target.base]
    return (OnnxruntimeArm64 if backend is OnnxruntimeCpu and is_on_arm64 else backend)(
        opset,
        {TO_ONNX[dtype] for dtype in target.unsupported_dtypes},
        {op: {TO_ONNX[dtype] for dtype in dtypes} for op, dtypes in target.op_dtypes.items()},
        target.allow_narrowing,
    )
