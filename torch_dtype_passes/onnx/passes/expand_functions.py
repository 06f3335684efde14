"""Writes out each op that the target lacks altogether and that ONNX defines through other ops.

    y = Mish(x)     ->      y = Mul(x, Tanh(Softplus(x)))

The new values are for `SettleDtypes` to type.
"""

from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from ...formats.keys import REASON_KEY
from ..graph.nodes import (
    ONNX_HALVES,
    DataType,
    bodies,
    cast_before,
    cast_result,
    drop_unused_outputs,
    is_op,
    operand,
)
from ..graph.signatures import is_typed, signature_of
from ..legalization.backend import Backend

_DOMAIN = "pkg.torch_dtype_passes.expanded"
# Their definitions add 1 to a small number or take it away, and in half little would be left.
_CANCELS = ("Elu", "Gelu", "LogSoftmax", "Selu", "Softplus")


class ExpandFunctions(ir.passes.InPlacePass):
    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        count = 0
        for node in list(model.graph.all_nodes()):
            signature = signature_of(node, self._backend.opset)
            if signature is None or is_op(node, "CastLike") or not is_typed(node):
                continue
            if not self._backend.writes_out(node, signature):
                continue
            if function := _definition(node, signature.schema, self._backend.opset):
                if is_op(node, *_CANCELS) and operand(node).dtype in ONNX_HALVES:
                    wide = cast_before(node, operand(node), DataType.FLOAT, "target")
                    node.replace_input_with(0, wide)
                    cast_result(node.outputs[0], DataType.FLOAT, "target")
                count += 1
                function.domain = node.domain = _DOMAIN
                function.overload = node.overload = str(count)
                model.functions[function.identifier()] = function
        if count:
            common.InlinePass()(model)
        return ir.passes.PassResult(model, bool(count))


def _definition(node: ir.Node, schema: Any, opset: int) -> ir.Function | None:
    if bodies(node) or not (schema.has_function or schema.has_context_dependent_function):
        return None
    drop_unused_outputs(node, max(schema.min_output, 1))
    if versions := [n for n in schema.function_opset_versions if n <= opset]:
        body = schema.get_function_with_opset_version(max(versions))
    elif versions := [n for n in schema.context_dependent_function_opset_versions if n <= opset]:
        types = [
            b"" if value is None else ir.serde.serialize_value(value).type.SerializeToString()
            for value in node.inputs
        ]
        call = ir.serde.serialize_node(node).SerializeToString()
        body = schema.get_context_dependent_function_with_opset_version(max(versions), call, types)
    if not versions or not body:
        return None
    proto = onnx.FunctionProto.FromString(body)
    del proto.output[len(node.outputs) :]
    made = {name for inner in proto.node for name in inner.output}
    for name in (name for name in proto.output if name not in made):  # The node left it out.
        proto.node.append(onnx.helper.make_node("Identity", proto.output[:1], [name]))
    function = ir.serde.deserialize_function(proto)
    function.opset_imports[""] = opset
    for name, attribute in schema.attributes.items():
        if name not in node.attributes and attribute.default_value.name:
            node.attributes[name] = ir.serde.deserialize_attribute(attribute.default_value)
    for inner in function.all_nodes():
        inner.metadata_props.update(node.metadata_props)
        if is_op(inner, "Cast", "CastLike"):
            inner.metadata_props[REASON_KEY] = "target"
    return function
