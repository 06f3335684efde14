"""The map types of ``ai.onnx.ml``. onnx-ir has none, so an opaque type stands in for each."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

_DOMAIN = "torch_dtype_passes.map"


def has_maps(proto: onnx.ModelProto) -> bool:
    return any(kind.HasField("map_type") for kind in _innermost_types(proto))


def hide_maps(proto: onnx.ModelProto) -> None:
    for kind in (kind for kind in _innermost_types(proto) if kind.HasField("map_type")):
        name = kind.SerializeToString().hex()
        kind.opaque_type.domain, kind.opaque_type.name = _DOMAIN, name


def restore_maps(proto: onnx.ModelProto) -> onnx.ModelProto:
    for kind in (kind for kind in _innermost_types(proto) if kind.opaque_type.domain == _DOMAIN):
        kind.ParseFromString(bytes.fromhex(kind.opaque_type.name))
    return proto


def hides_maps(model: ir.Model) -> bool:
    values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
    return any(value.type is not None and value.dtype is None for value in values)


def infer_shapes_beside_maps(model: ir.Model) -> None:
    """Does for the main graph what onnx-ir's pass would, if it could read the result."""
    proto = onnx.shape_inference.infer_shapes(restore_maps(ir.to_proto(model)))
    hide_maps(proto)
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    for info in proto.graph.value_info:
        if info.name in values and values[info.name].type is None:
            ir.serde.deserialize_value_info_proto(info, values[info.name])


def _innermost_types(proto: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        kind = value.type
        while kind.HasField("sequence_type"):
            kind = kind.sequence_type.elem_type
        yield kind
