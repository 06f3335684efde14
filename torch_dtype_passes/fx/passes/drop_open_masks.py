"""Drops an attention mask that masks nothing, which transformers builds when it is given none.

y = attention(q, k, v, expand(arange(n) >= 0))      ->      y = attention(q, k, v)
"""

from typing import Any

import torch
from torch import fx

from ...rules.schemas import aten
from ..draft import Draft
from ..nodes import arguments_of, packet_of
from ..rewriter import Rewriter

_ATTENTION = aten.scaled_dot_product_attention.default
_VIEWS = {aten.alias, aten.clone, aten.expand, aten.reshape, aten.slice, aten.unsqueeze, aten.view}


def drop_open_masks(draft: Draft) -> None:
    for module in () if draft.has_mutation else draft.modules():
        rewriter = Rewriter(draft, module.graph)
        for node in module.graph.find_nodes(op="call_function", target=_ATTENTION):
            arguments = arguments_of(node)
            if (mask := arguments.get("attn_mask")) is not None and _is_all_true(mask):
                rewriter.set_arguments(node, _ATTENTION, arguments | {"attn_mask": None})


def _unviewed(node: Any) -> Any:
    while packet_of(node) in _VIEWS:
        node = node.args[0]
    return node


def _is_all_true(mask: Any) -> bool:
    mask = _unviewed(mask)
    return packet_of(mask) is aten.ge and mask.args[1] == 0 and _counts_from_zero(mask.args[0])


def _counts_from_zero(node: fx.Node) -> bool:
    node = _unviewed(node)
    if packet_of(node) is aten.add and node.args[1] == 0:
        return _counts_from_zero(node.all_input_nodes[0])
    return node.target is aten.arange.default and node.kwargs.get("dtype") in (None, torch.int64)
