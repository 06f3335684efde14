"""onnxruntime, which is optional and loads on first use."""

import ctypes
from typing import Any

import numpy as np
import torch

from ...onnx.graph.nodes import TO_ONNX, TO_TORCH, DataType


def require_onnxruntime(purpose: str) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs onnxruntime. Install torch-dtype-passes with its [cpu] extra."
        ) from error
    return onnxruntime


def new_session(model: bytes, threads: int = 0, *, optimized: bool = False) -> Any:
    """Returns a CPU session that logs nothing.

    Unless ``optimized``, it runs the graph as written.
    """
    ort = require_onnxruntime("Running an ONNX graph")
    options = ort.SessionOptions()
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Many short-lived sessions take turns: none may keep its memory or a core to itself.
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def to_ort(array: np.ndarray, dtype: DataType) -> Any:
    """Returns an OrtValue that shares the array's memory, in any dtype."""
    ort_value = require_onnxruntime("Running an ONNX graph").OrtValue
    array = np.require(array, requirements="C")
    if array.dtype.isbuiltin == 1:
        return ort_value.ortvalue_from_numpy(array)
    return ort_value.ortvalue_from_numpy_with_onnx_type(
        array.view(f"u{array.itemsize}"), int(dtype)
    )


def tensor_to_ort(tensor: torch.Tensor) -> Any:
    tensor = tensor.detach().cpu()
    dtype = TO_ONNX[tensor.dtype]
    raw = tensor.reshape(-1).contiguous().view(torch.uint8).numpy() if tensor.numel() else b""
    return to_ort(np.frombuffer(raw, dtype.numpy()).reshape(tensor.shape), dtype)


def tensor_from_ort(value: Any) -> torch.Tensor:
    """Copies an OrtValue to a tensor. It goes by address because numpy has no bfloat16."""
    tensor = torch.empty(
        value.shape(), dtype=TO_TORCH[DataType(value.element_type())], device="cpu"
    )
    if tensor.numel():
        ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
    return tensor
