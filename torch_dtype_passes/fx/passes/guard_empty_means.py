"""Makes the mean of an empty selection NaN, as in eager. ONNX leaves that open.

    y = mean(x[mask])           ->      y = where(count > 0, mean(x[mask]), nan)

Export takes other dynamic axes for not empty, and guarding those would cost every graph.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, fx

from ...compat.operators import OpOverload
from ...compat.symbols import may_be_empty
from ...formats.keys import MENDED_KEY
from ...rules.schemas import aten, call_by_name
from ..draft import Draft
from ..expansion import Expander
from ..nodes import annotate, arguments_of, values_of
from ..rewriter import Rewriter


def guard_empty_means(draft: Draft) -> None:
    for module in draft.modules():
        rewriter, expander = Rewriter(draft, module.graph), Expander()
        for op in (aten.mean.default, aten.mean.dim):
            for node in filter(
                _needs_a_guard, module.graph.find_nodes(op="call_function", target=op)
            ):
                guarded = functools.partial(_guarded, op)
                result, created = expander.expand(rewriter, node, op, guarded, arguments_of(node))
                annotate(next(new for new in created if new.target is op), MENDED_KEY, "empty")
                rewriter.replace(node, result)


def _reduced_sizes(arguments: dict[str, Any]) -> list[Any]:
    shape = arguments["self"].shape
    return [shape[dim] for dim in arguments.get("dim") or range(len(shape))] if shape else []


def _needs_a_guard(node: fx.Node) -> bool:
    if MENDED_KEY in node.meta.get("custom", {}):
        return False
    return any(map(may_be_empty, _reduced_sizes(values_of(arguments_of(node)))))


def _guarded(op: OpOverload, arguments: dict[str, Any]) -> Tensor:
    mean = call_by_name(op, arguments)
    count = math.prod(_reduced_sizes(arguments))
    is_empty = torch.scalar_tensor(count, dtype=torch.int64, device=mean.device) == 0
    return torch.where(is_empty, math.nan, mean)
