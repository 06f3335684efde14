"""Opening an ONNX model, however it is given."""

import math
import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from torch.onnx import ONNXProgram

from ..errors import InputError
from .metadata import every_node

AnyModel = ONNXProgram | ir.Model | onnx.ModelProto | str | os.PathLike[str]
LARGEST_SMALL_WEIGHT = 1024  # In elements.
_LARGEST_IN_MEMORY = 1536 << 20


def as_model(program: AnyModel, function: str) -> ir.Model:
    """The model of an ONNXProgram, a proto or a file. External data is not read until needed."""
    if isinstance(program, ONNXProgram):
        return program.model
    if isinstance(program, ir.Model):
        return program
    if isinstance(program, onnx.ModelProto):
        return ir.from_proto(program)
    if not isinstance(program, str | os.PathLike):
        raise TypeError(
            f"{function} takes an ONNXProgram, an ir.Model, a ModelProto or an ONNX file's path, "
            f"not {type(program).__name__}."
        )
    path = Path(program)
    complaint = f"{path} is not an ONNX model, or is truncated. Export it again."
    try:
        model = ir.load(path, format="protobuf")
    except (DecodeError, UnicodeDecodeError, ir.serde.SerdeError) as error:
        raise InputError(complaint) from error
    if not model.opset_imports or not (model.graph.outputs or len(model.graph)):
        raise InputError(complaint)
    for tensor in external_tensors(model):  # The working directory may change before it is read.
        tensor.base_dir = path.absolute().parent
    return model


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    """The weights and constants whose data lies in other files."""
    weights = [
        value.const_value for graph in model.graphs() for value in graph.initializers.values()
    ]
    constants = [
        attribute.value
        for node in every_node(model)
        for attribute in node.attributes.values()
        if attribute.type == ir.AttributeType.TENSOR
    ]
    return [tensor for tensor in (*weights, *constants) if isinstance(tensor, ir.ExternalTensor)]


def require_weights(model: ir.Model) -> None:
    """Raises if a file of external data is missing or too short."""
    for tensor in external_tensors(model):
        path = Path(tensor.path)
        if not path.is_file() or path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            raise InputError(
                f"The model's weights belong in {path}, which is missing or truncated. "
                "Keep that file beside the model."
            )


def load_small_weights(model: ir.Model) -> None:
    """Reads external data into memory, except for the large weights of the main graph.

    In a proto that is run or checked from its bytes, a relative path would lead to the working
    directory.
    """
    _load(model, LARGEST_SMALL_WEIGHT)


def load_weights_that_fit(model: ir.Model) -> None:
    """Reads all external data into memory if one proto can hold it, and else the small weights."""
    fits = sum(tensor.nbytes for tensor in external_tensors(model)) <= _LARGEST_IN_MEMORY
    _load(model, math.inf if fits else LARGEST_SMALL_WEIGHT)


def _load(model: ir.Model, most_elements: float) -> None:
    for graph in model.graphs():
        for value in graph.initializers.values():
            tensor = value.const_value
            if isinstance(tensor, ir.ExternalTensor) and (
                tensor.size <= most_elements or graph is not model.graph
            ):
                (value.const_value,) = ir.external_data.convert_tensors_from_external([tensor])
    for node in every_node(model):
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                (loaded,) = ir.external_data.convert_tensors_from_external([attribute.value])
                node.attributes[name] = ir.AttrTensor(name, loaded)
