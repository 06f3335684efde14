"""Gives every value its dtype, and repairs what the translation left ill-typed.

The exporter writes PyTorch's dtype on the result of each aten op without checking the ONNX ops
that make it, and some translations mix float32 constants into half arithmetic. Both get a cast with
the reason ``lowering``.
CastLike becomes Cast.
"""

import functools

import onnx
import onnx_ir as ir
import torch

from ...errors import DtypeError
from ..graph.metadata import describe_node, onnx_origin
from ..graph.nodes import (
    ONNX_HALVES,
    TO_ONNX,
    TO_TORCH,
    DataType,
    bodies,
    cast_before,
    cast_result,
    constant_of,
    is_op,
    is_sequence_op,
    is_used,
    is_weight,
    onnx_dtype_name,
    operand,
    opset_of,
    values_in,
)
from ..graph.signatures import Signature, signature_of

FOR_MIXED_HALVES = "Repair the file with lower_precision, or with torch-dtype-passes lower"


class SettleDtypes(ir.passes.InPlacePass):
    """Infers the dtypes. Without ``repair``, a node that would need a cast is an error."""

    def __init__(self, *, repair: bool = True) -> None:
        super().__init__()
        self._repair = repair

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        before, given = _typing(model), set(model.graph.all_nodes())
        names = {} if self._repair else {value: value.name for value in values_in(model)}
        _infer_graph(model.graph, opset_of(model))
        for cast in () if self._repair else model.graph.all_nodes():
            if cast not in given:
                raise _mismatch(cast, names[operand(cast)])
        return ir.passes.PassResult(model, _typing(model) != before)


def _mismatch(cast: ir.Node, name: str | None) -> DtypeError:
    """``name`` is what the user's file calls the operand, which the cast may have renamed."""
    source, result = operand(cast), cast.outputs[0]
    node = next(iter(result.consumers()), None) or source.producer() or cast
    return DtypeError.at(
        onnx_origin(node),
        f"the graph is invalid at {describe_node(node)}: {name!r} is "
        f"{onnx_dtype_name(source.dtype)} where {onnx_dtype_name(result.dtype)} belongs",
        FOR_MIXED_HALVES
        if {source.dtype, result.dtype} <= ONNX_HALVES | {DataType.FLOAT}
        else "Export the model again, or add the missing Cast",
    )


def _typing(model: ir.Model) -> list[object]:
    return [(n.op_type, [value.type for value in n.outputs]) for n in model.graph.all_nodes()]


def _infer_graph(graph: ir.Graph, opset: int) -> None:
    for value in graph.initializers.values():
        if value.const_value is not None:
            value.type = ir.TensorType(value.const_value.dtype)
    for node in list(graph):
        if subgraphs := bodies(node):
            for body in subgraphs:
                _type_body_inputs(node, body)
                _infer_graph(body, opset)
            results = subgraphs[0].outputs[-len(node.outputs) :]
            for value, result in zip(node.outputs, results, strict=False):
                if value.type is None and result.type is not None:
                    value.type = (
                        ir.SequenceType(result.type) if is_op(node, "SequenceMap") else result.type
                    )
            continue
        if is_op(node, "CastLike") and (dtype := operand(node, 1).dtype) is not None:
            node.op_type = "Cast"
            node.resize_inputs(1)
            node.attributes["to"] = ir.AttrInt64("to", int(dtype))
        if signature := signature_of(node, opset):
            _infer_node(node, signature)


def _type_body_inputs(node: ir.Node, body: ir.Graph) -> None:
    """Types a body's inputs, which line up with the node's last operands."""
    given = [None if value is None else value.type for value in node.inputs]
    if is_op(node, "Loop"):
        given[:2] = ir.TensorType(DataType.INT64), ir.TensorType(DataType.BOOL)
    if is_op(node, "SequenceMap"):
        given = [kind.elem_type if isinstance(kind, ir.SequenceType) else kind for kind in given]
    for value, kind in zip(reversed(body.inputs), reversed(given), strict=False):
        value.type = value.type or kind


def _infer_node(node: ir.Node, signature: Signature) -> None:
    bound = _unify_operands(node, signature)
    for _, value, parameter in signature.typed_inputs(node):
        value.type = value.type or bound.get(parameter)  # The result of a custom op.
    for index, value, parameter in signature.typed_outputs(node):
        actual = bound.get(parameter) or _result_type(node, signature, index, parameter)
        if actual is None:
            continue
        are_tensors = isinstance(value.type, ir.TensorType) and isinstance(actual, ir.TensorType)
        if is_used(value) and are_tensors and actual.dtype and value.dtype != actual.dtype:
            cast_result(value, actual.dtype, "lowering")
        else:
            value.type = actual


def _unify_operands(node: ir.Node, signature: Signature) -> dict[str, ir.TypeProtocol]:
    bound: dict[str, ir.TypeProtocol] = {}
    operands = [item for item in signature.typed_inputs(node) if item[1].type is not None]
    for _, value, parameter in operands:
        assert value.type is not None
        if bound.setdefault(parameter, value.type).dtype == value.dtype:
            continue
        group = [(i, operand(node, i)) for i, _, other in operands if other == parameter]
        if len(signature.allowed[parameter]) > 1:  # A fixed type is for `Legalize` to mend.
            dtype = _common_dtype([v for _, v in group])
            bound[parameter] = ir.TensorType(dtype)
            for index, other in group:
                if other.dtype != dtype:
                    node.replace_input_with(index, cast_before(node, other, dtype, "lowering"))
    return bound


def _common_dtype(values: list[ir.Value]) -> DataType:
    """Promotes the values' dtypes.

    Numbers that the translation made give way to the model's own values.
    """
    decisive = [v for v in values if not _is_made_of_constants(v)] or values
    dtypes = (TO_TORCH[value.dtype] for value in decisive if value.dtype is not None)
    return TO_ONNX[functools.reduce(torch.promote_types, dtypes)]


def _is_made_of_constants(value: ir.Value) -> bool:
    while is_op(producer := value.producer(), "Expand", "Reshape", "Unsqueeze"):
        assert producer is not None
        value = operand(producer)
    return constant_of(value) is not None and not is_weight(value)


def _result_type(
    node: ir.Node, signature: Signature, index: int, parameter: str
) -> ir.TypeProtocol | None:
    if len(signature.allowed[parameter]) == 1 and not signature.allowed_in_sequences:
        return ir.TensorType(next(iter(signature.allowed[parameter])))
    if signature.is_contrib:
        return node.outputs[index].type or _usual_type(node, signature, parameter)
    if node.op_type == "Cast":
        return ir.TensorType(DataType(node.attributes["to"].as_int()))
    if node.op_type == "Constant":
        tensor = constant_of(node.outputs[0])
        node.outputs[0].shape = tensor.shape
        return ir.TensorType(tensor.dtype)
    if is_sequence_op(node) and node.inputs and node.op_type != "SequenceLength":
        dtype = operand(node).dtype
        is_sequence = not signature.allowed[parameter]
        tensor_type = None if dtype is None else ir.TensorType(dtype)
        return ir.SequenceType(tensor_type) if tensor_type and is_sequence else tensor_type
    return _ask_onnx(node, signature, index)


def _usual_type(node: ir.Node, signature: Signature, parameter: str) -> ir.TypeProtocol | None:
    """Guesses the dtype of a contrib op's result that no operand shares, such as its statistics."""
    if node.op_type in ("QGemm", "QuantizeLinear") and len(node.inputs) in (3, 9):
        return operand(node, -1).type  # That of its zero point.
    usual = DataType.UINT8 if node.op_type == "QuantizeLinear" else DataType.FLOAT
    dtype = DataType(node.attributes.get_int("stash_type", usual))
    return ir.TensorType(dtype) if dtype in signature.allowed[parameter] else None


def _ask_onnx(node: ir.Node, signature: Signature, index: int) -> ir.TypeProtocol | None:
    inputs = [value for value in node.inputs if value is not None]
    if any(value.type is None for value in inputs):
        return None
    types = {str(v.name): ir.serde.serialize_type(v.type) for v in inputs if v.type is not None}
    try:
        found = onnx.shape_inference.infer_node_outputs(
            signature.schema, ir.serde.serialize_node(node), types
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        # The op does not take these dtypes yet. Such ops name their result's dtype, or keep it.
        named = node.attributes.get("dtype") or node.attributes.get("stash_type")
        if "value" in node.attributes:
            return ir.TensorType(node.attributes["value"].as_tensor().dtype)
        return ir.TensorType(DataType(named.as_int())) if named else None
    result = found.get(str(node.outputs[index].name))
    return None if result is None else ir.serde.deserialize_type_proto_for_type(result)
