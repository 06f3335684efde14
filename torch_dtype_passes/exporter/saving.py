"""Writing an ONNX program to a file or a stream."""

import os
from typing import Any

import onnx
import onnx_ir as ir
from torch.onnx import ONNXProgram

from ..atomic import is_stream, staged


def save(
    program: ONNXProgram,
    destination: Any,
    *,
    external_data: bool,
    include_initializers: bool = True,
    keep_initializers_as_inputs: bool = False,
) -> None:
    """Like ``ONNXProgram.save``, but a failure leaves existing files as they were."""
    model = program.model.clone()
    if keep_initializers_as_inputs:
        model.graph.inputs.extend(model.graph.initializers.values())
    if not include_initializers:
        model.graph.initializers.clear()
    if isinstance(destination, str | os.PathLike) and not is_stream(destination):
        with staged(destination) as path:
            ONNXProgram(model, None).save(path, external_data=external_data)
    else:
        onnx.save(ir.to_proto(ir.external_data.load_to_model(model)), destination)
