"""Makes a result without elements directly, since ONNX ops often reject their empty operands.

    y = group_norm(x_0_by_4, 2)     ->      y = zeros([0, 4])

Precondition: the graph is functional.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch

from ...rules.schemas import aten
from ..draft import Draft
from ..rewriter import Rewriter


def skip_empty_results(draft: Draft, translated: Collection[Any]) -> None:
    """Any other op is refused at every size, and its recorded dtype was never put to the test."""
    for module in draft.modules():
        rewriter = Rewriter(draft, module.graph)
        empty = [
            node
            for node in module.graph.nodes
            if node.all_input_nodes and _is_empty(node.meta.get("val"))
        ]
        for node in (
            node for node in empty if node.target is operator.getitem or node.target in translated
        ):
            value = node.meta["val"]
            options = {"dtype": value.dtype, "device": value.device}
            rewriter.replace(
                node,
                rewriter.insert(node, aten.zeros.default, (list(value.shape),), options, value),
            )
        if empty:
            module.graph.eliminate_dead_code()


def _is_empty(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_complex():
        return False
    return all(type(size) is int for size in value.shape) and 0 in value.shape
