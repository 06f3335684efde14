"""Gives Attention its keys and values before they are repeated for each group of query heads.

y = Attention(q, Reshape(Expand(Unsqueeze(k))), Reshape(Expand(Unsqueeze(v))))
y = Attention(q, k, v)
"""

import onnx_ir as ir

from ..graph.nodes import is_op, is_used, operand


class ShareAttentionHeads(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for node in model.graph.all_nodes():
            # A cache that goes through the op has the repeated heads.
            if (
                not is_op(node, "Attention")
                or any(node.inputs[4:6])
                or any(map(is_used, node.outputs[1:3]))
            ):
                continue
            key, value = (_unrepeated(operand(node, position)) for position in (1, 2))
            if key and value and key.shape and value.shape and key.shape[1] == value.shape[1]:
                node.replace_input_with(1, key)
                node.replace_input_with(2, value)
                node.attributes.pop("kv_num_heads", None)
                node.attributes.pop("q_num_heads", None)
                modified = True
        return ir.passes.PassResult(model, modified)


def _unrepeated(heads: ir.Value) -> ir.Value | None:
    """Returns the [batch, groups, length, depth] tensor of which ``heads`` repeats each group."""
    values = [heads]
    for op_type in ("Reshape", "Expand", "Unsqueeze"):
        if not (node := values[-1].producer()) or not is_op(node, op_type):
            return None
        values.append(operand(node))
    merged, repeated, single, source = (list(value.shape or ()) for value in values)
    if (
        len(source) != 4
        or len(merged) != 4
        or any(v.shape is None or v.shape.has_unknown_dim() for v in values)
    ):
        return None
    is_repeated = single == [*source[:2], 1, *source[2:]] and len(repeated) == 5
    is_repeated = is_repeated and [*repeated[:2], *repeated[3:]] == source
    is_merged = [merged[0], *merged[2:]] == [source[0], *source[2:]]
    return values[-1] if is_repeated and is_merged else None
