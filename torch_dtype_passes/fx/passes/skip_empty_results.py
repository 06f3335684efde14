"""Makes a result without elements directly, since ONNX ops often reject their empty operands.

    y = group_norm(x_0_by_4, 2)     ->      y = zeros([0, 4])

A dynamic size of the result must be that of an input.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from ...compat.symbols import expression
from ...rules.schemas import aten
from ..draft import Draft
from ..nodes import mutates, op_of
from ..rewriter import Rewriter


def skip_empty_results(draft: Draft, translated: Collection[Any] | None = None) -> None:
    """Replaces each op whose result is empty.

    One that is not ``translated`` stays, since it is refused at every size and its dtype was never
    tested.
    """
    for module in draft.modules():
        rewriter, has_changed = Rewriter(draft, module.graph), False
        for node in [node for node in module.graph.nodes if _is_empty(node)]:
            is_known = op_of(node) if translated is None else node.target in translated
            if not (is_known or node.target is operator.getitem) or mutates(node):
                continue
            value = node.meta["val"]
            sizes = [_size(size, node, rewriter) for size in value.shape]
            if None not in sizes and node.target is not aten.zeros.default:
                options = {"dtype": value.dtype, "device": value.device}
                rewriter.replace(
                    node, rewriter.insert(node, aten.zeros.default, (sizes,), options, value)
                )
                has_changed = True
        if has_changed:
            module.graph.eliminate_dead_code()


def _is_empty(node: fx.Node) -> bool:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.is_complex():
        return False
    return any(type(size) is int and not size for size in value.shape) and bool(
        node.all_input_nodes
    )


def _size(size: Any, node: fx.Node, rewriter: Rewriter) -> Any:
    """Returns a node for the size, read from an input that has it, or None if none does."""
    if type(size) is int:
        return size
    for source in node.graph.find_nodes(op="placeholder"):
        for dim, other in enumerate(getattr(source.meta.get("val"), "shape", ())):
            if expression(other) == expression(size):
                return rewriter.insert(node, aten.sym_size.int, (source, dim), {}, other)
    return None
