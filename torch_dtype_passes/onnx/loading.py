"""Opening an ONNX model, however it is given."""

import os
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from torch.onnx import ONNXProgram


def as_model(program: Any, function: str) -> ir.Model:
    """The model of an ONNXProgram, a proto or a file. External data is not read until needed."""
    if isinstance(program, ONNXProgram):
        return program.model
    if isinstance(program, ir.Model):
        return program
    if isinstance(program, onnx.ModelProto):
        return ir.from_proto(program)
    if not isinstance(program, str | os.PathLike):
        raise TypeError(
            f"{function} takes an ONNXProgram or the path of an ONNX file, "
            f"not {type(program).__name__}."
        )
    path = Path(program)
    complaint = f"{path} is not an ONNX model, or is truncated. Export it again."
    try:
        model = ir.load(path, format="protobuf")
    except (DecodeError, UnicodeDecodeError, ir.serde.SerdeError) as error:
        raise ValueError(complaint) from error
    if not model.opset_imports or not (model.graph.outputs or len(model.graph)):
        raise ValueError(complaint)
    return model


def require_weights(model: ir.Model) -> None:
    """Raises if a file of external data is missing or too short."""
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor):
            path = Path(tensor.path)
            if not path.is_file() or path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
                raise ValueError(
                    f"The model's weights belong in {path}, which is missing or truncated. "
                    "Keep that file beside the model."
                )
