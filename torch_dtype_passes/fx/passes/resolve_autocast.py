"""Writes autocast's casts into the graph, and dissolves its regions.

    with autocast(float16):             x16 = cast(x, float16)    # reason: autocast
        y = linear(x, w)        ->      w16 = cast(w, float16)    # reason: autocast
                                        y = linear(x16, w16)

An export called inside ``torch.autocast`` has no region at all. So regions are not what tells:
an op was autocast if its recorded dtype is not the one that its recorded operands give.

Postcondition: every op gives its recorded dtype with autocast off.
"""

from typing import Any

import torch
from torch import fx

from ...compat.dynamo import ENTER_AUTOCAST
from ...errors import DtypeError
from ..autocast import AUTOCAST_ELIGIBLE, autocast_dtype
from ..draft import Draft
from ..nodes import arguments_of, op_of, origin_of
from ..rewriter import Rewriter

_REGION = torch.ops.higher_order.wrap_with_autocast


def resolve_autocast(draft: Draft) -> None:
    pending = [draft.root]
    while pending:
        module = pending.pop()
        rewriter = Rewriter(draft, module.graph)
        _dissolve_regions(module, rewriter)
        for node in list(module.graph.nodes):
            if (dtype := autocast_dtype(node)) is not None:
                _cast_operands(node, dtype, rewriter)
            rewriter.note_writes(node)
        pending.extend(child for child in module.children() if isinstance(child, fx.GraphModule))


def _dissolve_regions(module: Any, rewriter: Rewriter) -> None:
    # `make_fx` and `torch.compile` record entering autocast as a call instead.
    for entry in module.graph.find_nodes(op="call_function", target=ENTER_AUTOCAST):
        device, dtype, _, *rest = entry.args
        entry.args = (device, dtype, False, *rest)
    while regions := module.graph.find_nodes(op="call_function", target=_REGION):
        for region in regions:
            _, _, enabled, _, body, *inputs = region.args
            if not enabled:
                _require_no_autocast(getattr(module, body.target))
            rewriter.inline_subgraph(module, region, body, inputs)


def _require_no_autocast(body: fx.GraphModule) -> None:
    for node in body.graph.nodes:
        if (dtype := autocast_dtype(node)) is not None:
            raise DtypeError.at(
                origin_of(node),
                f"export recorded {dtype} here although autocast is disabled, which strict=True "
                "does when it is called inside torch.autocast",
                "Export with strict=False, or enter autocast inside forward",
            )


def _cast_operands(node: fx.Node, dtype: torch.dtype, rewriter: Rewriter) -> None:
    def cast(operand: fx.Node) -> fx.Node:
        is_eligible = getattr(operand.meta.get("val"), "dtype", None) in AUTOCAST_ELIGIBLE
        return rewriter.cast(operand, dtype, "autocast", node) if is_eligible else operand

    op = op_of(node)
    assert op is not None
    arguments = arguments_of(node)
    rewriter.set_arguments(node, op, {k: fx.node.map_arg(v, cast) for k, v in arguments.items()})
