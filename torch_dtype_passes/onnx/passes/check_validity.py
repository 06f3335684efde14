"""Raises unless ONNX's full checker accepts the graph. It changes nothing, and copies no weight."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir

from ...errors import DtypeError, InputError
from ...origin import Origin
from ..files.maps import restore_maps
from ..files.weights import without_large_weights
from ..graph.contrib import is_in_onnx
from ..graph.custom_ops import is_custom
from ..graph.metadata import describe_node, onnx_origin
from ..graph.nodes import bodies, opset_of
from ..graph.signatures import signature_of

_LARGEST_COPIED = 64  # Shape inference reads the values of shapes, axes and the like.
_FOR_AN_EXPORT = "Write it with other ops, or define it in custom_translation_table="
FOR_A_GIVEN_GRAPH = "Export the model again, or mend that node"
_UNKNOWN = "torch_dtype_passes.unknown"
Invalid = tuple[ir.Node | None, str]


class CheckValidity(ir.passes.InPlacePass):
    """Checks a graph that we wrote. A translation of the user's may have put any op into it."""

    def __init__(self, remedy: str = _FOR_AN_EXPORT) -> None:
        super().__init__()
        self._remedy = remedy

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if found := find_invalid(model, takes_any_op=True):
            node, reason = found
            raise _invalid(
                Origin("An op") if node is None else onnx_origin(node), reason, self._remedy
            )
        return ir.passes.PassResult(model, modified=False)


def require_valid(model: ir.Model, *, types: bool = True) -> None:
    """Raises if a user's graph is invalid.

    Without ``types``, only how its nodes are formed and connected counts.
    """
    if found := find_invalid(model, types=types):
        node, reason = found
        origin = Origin("The graph", node="as a whole")
        if node is not None:
            origin = onnx_origin(node)
            origin = dataclasses.replace(origin, node=origin.node or describe_node(node))
        raise _invalid(origin, reason, FOR_A_GIVEN_GRAPH)


def _invalid(origin: Origin, reason: str, remedy: str) -> DtypeError:
    return DtypeError.at(origin, f"its ONNX form is invalid ({reason})", remedy)


@contextlib.contextmanager
def blaming_invalid_nodes(model: ir.Model) -> Iterator[None]:
    """Names the invalid node if the work inside this block fails on an invalid graph."""
    try:
        yield
    except (DtypeError, InputError):
        raise
    except Exception:
        require_valid(model)
        raise


def find_invalid(
    model: ir.Model, *, types: bool = True, takes_any_op: bool = False
) -> Invalid | None:
    """Returns the node at fault, if the checker names one, and the checker's reason."""
    proto, nodes = restore_maps(_without_weights(model)), list[ir.Node]()
    for own, copy in _pairs(model.graph, proto.graph):
        copy.name = f"#{len(nodes)}#"
        nodes.append(own)
        is_own = takes_any_op and not onnx.defs.has(own.op_type)
        is_called = own.op_identifier() in model.functions or is_custom(own, model)
        if reason := None if is_own or is_called else _malformed(own, opset_of(model)):
            return own, reason
        # Runtimes have put ops of their own into ONNX's domain.
        if not own.domain and not is_in_onnx("", own.op_type, opset_of(model)):
            copy.domain = _UNKNOWN
    try:
        _check(proto, types)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        # The others follow from the first, and the last name in it is the innermost node's.
        first = re.split(r"==>|\n(?=\(op_type)", str(error))[0]
        named = re.findall(r"#(\d+)#", first)[-1:] or re.findall(r"#(\d+)#", str(error))[:1]
        reason = re.sub(r"#(\d+)#", lambda found: nodes[int(found[1])].name or "none", first)
        node = nodes[int(named[0])] if named else None
        return node, " ".join(reason.split())[:300].rstrip(".")
    return None


def _pairs(graph: ir.Graph, proto: onnx.GraphProto) -> Iterator[tuple[ir.Node, onnx.NodeProto]]:
    for own, copy in zip(graph, proto.node, strict=True):
        yield own, copy
        copies = (attribute.g for attribute in copy.attribute if attribute.HasField("g"))
        for body, copied in zip(bodies(own), copies, strict=True):
            yield from _pairs(body, copied)


def _malformed(node: ir.Node, opset: int) -> str | None:
    """Checks a contrib op's operands, for which ONNX's checker has no schema."""
    signature = signature_of(node, opset)
    if signature is None and not node.domain:
        if onnx.defs.has(node.op_type):
            return f"opset {opset} has no op {node.op_type}"
        return f"ONNX has no such op as {node.op_type}, and a custom op needs a domain of its own"
    if signature and signature.is_contrib and len(node.inputs) < signature.schema.min_input:
        return f"{signature.name} needs {signature.schema.min_input} inputs"
    return None


def _check(proto: onnx.ModelProto, types: bool) -> None:
    """Runs the full check, but lets the interface leave out its ranks, as runtimes do."""
    graph = proto.graph
    interface = [*graph.input, *graph.output]
    untyped = [value for value in graph.output if not value.type.WhichOneof("value")]
    for value in untyped:
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    tensors = (value.type.tensor_type for value in interface if value.type.HasField("tensor_type"))
    unranked = [tensor for tensor in tensors if not tensor.HasField("shape")]
    for tensor in unranked:
        tensor.shape.SetInParent()
    onnx.checker.check_model(proto)
    for tensor in unranked:
        tensor.ClearField("shape")
    for value in untyped:
        value.ClearField("type")
    if types:
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)


def _without_weights(model: ir.Model) -> onnx.ModelProto:
    graph = model.graph
    with without_large_weights(model):
        small = [
            value
            for value in graph.initializers.values()
            if value.const_value is not None
            and value.const_value.size <= _LARGEST_COPIED
            and not isinstance(value.const_value, ir.ExternalTensor)
        ]
        copied = set(small)
        fed = [v for v in graph.initializers.values() if v not in copied and not v.is_graph_input()]
        view: Any = ir.GraphView(
            [*graph.inputs, *fed], graph.outputs, nodes=graph, initializers=small, name="checked"
        )
        serialized = ir.serde.serialize_graph(view)
    opsets = {**model.opset_imports, _UNKNOWN: 1}
    return onnx.helper.make_model(
        serialized,
        opset_imports=[onnx.helper.make_opsetid(*item) for item in opsets.items()],
        ir_version=onnx.IR_VERSION,  # Quantizers add 4-bit tensors, and leave the number as it was.
    )
