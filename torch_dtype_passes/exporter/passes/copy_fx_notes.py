"""Copies our notes from each FX node to the ONNX nodes that it became, and labels their casts."""

import onnx_ir as ir
from torch import fx
from torch.export import ExportedProgram

from ...formats.keys import FLOAT32_KEY, OP_ID_KEY, OP_KEY, REASON_KEY, Reason
from ...fx.nodes import STOCK_CAST, is_stock_opmath, label_of, reason_of
from ...onnx.graph.metadata import every_node
from ...onnx.graph.nodes import is_op
from ...rules.schemas import CASTS, aten

_NOTES = (FLOAT32_KEY, OP_KEY, OP_ID_KEY)


class CopyFxNotes(ir.passes.InPlacePass):
    def __init__(self, exported: ExportedProgram | None = None) -> None:
        super().__init__()
        # The optimizer rebuilds some nodes, which then have only their value's name to go by.
        self._by_name = {node.name: node for node in exported.graph.nodes} if exported else {}

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for node in every_node(model):
            count = len(node.metadata_props)
            source = node.meta.get("node") or self._by_name.get(node.outputs[0].name)
            notes = {} if source is None else source.meta.get("custom", {})
            node.metadata_props.update({k: notes[k] for k in _NOTES if k in notes})
            if is_op(node, "Cast", "CastLike") and REASON_KEY not in node.metadata_props:
                node.metadata_props[REASON_KEY] = "lowering" if source is None else _reason(source)
            modified |= len(node.metadata_props) > count
        return ir.passes.PassResult(model, modified)


def _reason(source: fx.Node) -> Reason:
    if source.target is aten.scalar_tensor.default:
        return label_of(source) or "promotion"
    if source.target not in CASTS:
        return "lowering"
    if source.target is STOCK_CAST and not label_of(source) and reason_of(source) != "model":
        return "opmath" if is_stock_opmath(source) else "promotion"
    return reason_of(source)
