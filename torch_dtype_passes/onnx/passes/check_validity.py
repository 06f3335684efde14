"""Raises unless ONNX's full checker accepts the graph. It changes nothing, and copies no weight."""

import re
from typing import Any

import onnx
import onnx_ir as ir

from ...errors import DtypeError
from ...origin import Origin
from ..metadata import origin_of

_LARGEST_COPIED = 64  # Shape inference reads the values of shapes, axes and the like.
_FOR_AN_EXPORT = "Write it with other ops, or define it in custom_translation_table="
_UNKNOWN = "torch_dtype_passes.unknown"


class CheckValidity(ir.passes.InPlacePass):
    """Without ``types``, it checks only how the nodes are formed and connected."""

    def __init__(self, remedy: str = _FOR_AN_EXPORT, *, types: bool = True) -> None:
        super().__init__()
        self._remedy, self._types = remedy, types

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if found := find_invalid(model, types=self._types):
            node, reason = found
            origin = Origin("An op") if node is None else origin_of(node)
            raise DtypeError.at(origin, f"its ONNX form is invalid ({reason})", self._remedy)
        return ir.passes.PassResult(model, modified=False)


def find_invalid(model: ir.Model, *, types: bool = True) -> tuple[ir.Node | None, str] | None:
    """The node at fault, if the checker names one, and the checker's reason."""
    proto, nodes = _without_weights(model), {node.name: node for node in model.graph.all_nodes()}
    for position, (own, copy) in enumerate(zip(model.graph, proto.graph.node, strict=True)):
        copy.name = copy.name or f"{own.op_type}#{position}"
        nodes[copy.name] = own
    try:
        onnx.checker.check_model(proto, full_check=types)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        name = re.search(r"(?:node name|[Nn]ame): ([^\s)]+)", str(error))
        first = re.split(r"==>|\n(?=\(op_type)", str(error))[0]  # The others follow from it.
        return nodes.get(name[1]) if name else None, " ".join(first.split())[:300].rstrip(".")
    return None


def _without_weights(model: ir.Model) -> onnx.ModelProto:
    graph = model.graph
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
    opsets = {**model.opset_imports, _UNKNOWN: 1}
    proto = onnx.helper.make_model(
        ir.serde.serialize_graph(view),
        opset_imports=[onnx.helper.make_opsetid(*item) for item in opsets.items()],
        ir_version=model.ir_version,
    )
    for node in proto.graph.node:  # Runtimes have put ops of their own into ONNX's domain.
        if not node.domain and not onnx.defs.has(node.op_type):
            node.domain = _UNKNOWN
    return proto
