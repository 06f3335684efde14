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
        try:
            onnx.checker.check_model(_without_weights(model), full_check=self._types)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            names = re.findall(r"(?:node name|[Nn]ame): ([^\s)]+)", str(error))
            node = next((n for n in model.graph.all_nodes() if n.name in names[:1]), None)
            reason = " ".join(str(error).partition("==>")[0].split())[:300].rstrip(".")
            origin = Origin("An op") if node is None else origin_of(node)
            raise DtypeError.at(
                origin, f"its ONNX form is invalid ({reason})", self._remedy
            ) from error
        return ir.passes.PassResult(model, modified=False)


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
