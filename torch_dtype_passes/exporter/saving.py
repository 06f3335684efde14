"""Writing an ONNX program to a file."""

import io
from typing import Any

import onnx
from torch.onnx import ONNXProgram

from ..atomic import staged


def save(program: ONNXProgram, destination: Any, **options: Any) -> None:
    """Like ``ONNXProgram.save``, but a failure leaves existing files as they were."""
    if isinstance(destination, io.IOBase):
        onnx.save(program.model_proto, destination)  # type: ignore[arg-type]
        return
    with staged(destination) as path:
        program.save(path, **options)
