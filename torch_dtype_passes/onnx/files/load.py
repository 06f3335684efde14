"""Opening an ONNX model, however it is given."""

import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from torch.onnx import ONNXProgram

from ...errors import InputError
from .maps import has_maps, hide_maps
from .nesting import require_shallow, subgraphs_of, too_deep
from .normalize import has_sparse_tensors, make_dense, tidied_copy, tidy
from .weights import find_data_beside

AnyModel = ONNXProgram | ir.Model | onnx.ModelProto | str | os.PathLike[str]


def is_a_model(given: object) -> bool:
    return isinstance(given, ONNXProgram | ir.Model | onnx.ModelProto | str | os.PathLike)


def as_model(program: AnyModel, function: str) -> ir.Model:
    """Returns the model, in the one form that the passes know.

    External data is not read until needed.
    """
    if isinstance(program, ONNXProgram):
        require_shallow(program.model)
        return program.model
    if isinstance(program, ir.Model):
        require_shallow(program)
        return tidied_copy(program)
    if isinstance(program, onnx.ModelProto):
        return tidy(_from_proto(program, "The model"))
    if not isinstance(program, str | os.PathLike):
        raise TypeError(
            f"{function} takes an ONNXProgram, an ir.Model, a ModelProto or an ONNX file's path, "
            f"not {type(program).__name__}."
        )
    path = Path(program)
    model = _from_proto(_read(path), str(path))
    find_data_beside(model, path)
    return tidy(model)


def _read(path: Path) -> onnx.ModelProto:
    complaint = InputError(f"{path} is not an ONNX model, or is truncated. Export it again.")
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise (too_deep(str(path)) if "MaxDepth" in str(error) else complaint) from error
    if not proto.opset_import or not (proto.graph.output or proto.graph.node):
        raise complaint
    return proto


def _from_proto(given: onnx.ModelProto, what: str) -> ir.Model:
    proto = given
    # onnx-ir would drop the first, and refuse the second.
    if any(map(has_sparse_tensors, subgraphs_of(given, what))) or has_maps(given):
        (proto := onnx.ModelProto()).CopyFrom(given)
        hide_maps(proto)
        for graph in subgraphs_of(proto, what):
            make_dense(graph)
    try:
        model = ir.from_proto(proto)
    except (UnicodeDecodeError, ir.serde.SerdeError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = " ".join(str(cause).split())[:300].rstrip(".")
        raise InputError(f"{what} cannot be read ({reason}). Export it again.") from error
    require_shallow(model, what)
    return model
