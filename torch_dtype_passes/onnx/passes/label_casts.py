"""Gives the reason ``lowering`` to each cast that has none."""

import onnx_ir as ir

from ...formats.keys import REASON_KEY
from ..graph.metadata import every_node
from ..graph.nodes import is_op


class LabelCasts(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        casts = (node for node in every_node(model) if is_op(node, "Cast", "CastLike"))
        unlabelled = [cast for cast in casts if REASON_KEY not in cast.metadata_props]
        for cast in unlabelled:
            cast.metadata_props[REASON_KEY] = "lowering"
        return ir.passes.PassResult(model, bool(unlabelled))
