"""Finds the units of an ONNX graph: what a backend fuses if no cast lies inside."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from ...onnx.graph.patterns import GELU_OPSET, gelu_at, norm_at, norm_op, rotary_at
from .attention import attention_unit
from .ops import Op, Unit


def find_units(
    nodes: Mapping[Op, ir.Node], op_at: Mapping[ir.Value, Op], opset: int, has_contrib_norms: bool
) -> Iterator[Unit]:
    def ops(parts: list[ir.Node]) -> list[Op]:
        return [op_at[node.outputs[0]] for node in parts]

    for op, node in nodes.items():
        if unit := attention_unit(op):
            yield unit
        elif gelu := gelu_at(node):
            yield Unit("GELU", ops(gelu.nodes), ops(gelu.inner) if opset >= GELU_OPSET else ())
        elif rotary := rotary_at(node):
            yield Unit("rotary embedding", ops(rotary.nodes))
        elif (norm := norm_at(node)) and norm_op(norm.is_centred, opset, has_contrib_norms):
            for part in ops(norm.nodes[norm.nodes.index(node) + 1 :]):
                part.scales_a_norm_of = op_at[norm.x]
        elif norm and not norm.is_centred:
            # Optimizers know a layer norm with casts around its statistics, but no such RMS norm.
            yield Unit("RMS norm", ops(norm.nodes), residual=_residual_sum(op_at[norm.x]))


def _residual_sum(op: Op) -> Op | None:
    return op if op.name == "Add" and len(op.data) == 2 and not op.weights else None
