"""Decomposes each distinct call once, to the graph that a retrace of the whole would give.

    y = flatten(x, 1)           ->      y = view(x, [n, 12])

Precondition: the graph is functional. It raises `NeedsWholeProgram` where it cannot be sure.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.traceback import NodeSource

from ...compat.operators import OpOverload, is_composite, skips_autocast_in_export
from ...compat.single_calls import NeedsWholeProgram, tracing_single_calls
from ...compat.symbols import example_size, expression
from ...compat.trees import tree_leaves
from ...rules.schemas import aten, call_by_name
from ..draft import Draft
from ..expansion import Expander
from ..nodes import SYMBOLIC, arguments_of, op_of, packet_of
from ..rewriter import Rewriter

# They read memory by its layout, which a single call's stand-in operands do not have in full.
_BY_LAYOUT = {aten.as_strided, aten.as_strided_scatter, aten.sym_stride, aten.sym_storage_offset}
# Functionalization replaces or drops these, though they have translations.
_REPLACED = {aten.detach, aten.detach_, aten.lift_fresh, aten.lift_fresh_copy, aten.alias}


def decompose_calls(
    draft: Draft, table: Mapping[Any, Callable[..., Any]], whole: Collection[Any]
) -> None:
    """Leaves only the ops in ``whole``."""
    graph = draft.root.graph
    nodes, rewriter = list(graph.nodes), Rewriter(draft, graph)
    sizes = _Sizes(rewriter)
    for node in nodes:
        _require_plain(node)
    with tracing_single_calls(table, [node.meta.get("val") for node in nodes]) as tracer:
        expander = Expander(tracer)
        for node in nodes:
            op = op_of(node)
            if op is None or not _may_change(op, whole):
                sizes.share(node)
                continue
            call = functools.partial(call_by_name, op)
            try:
                result, created = expander.expand(rewriter, node, op, call, arguments_of(node))
            except Exception as error:  # The retrace may do better, or else explains it.
                raise NeedsWholeProgram(f"{op}: {error}") from error
            if result is None:
                raise NeedsWholeProgram(f"{op} gives no tensor")
            for new in created:
                _require_plain(new)
                if op_of(new) is not None and new.target not in whole:
                    raise NeedsWholeProgram(f"{new.target} has no translation")
                new.meta["custom"] = node.meta.get("custom", {})
                new.meta["from_node"] = [NodeSource(node)]
            rewriter.replace(node, result)
            for new in created:
                sizes.share(new)


def _may_change(op: OpOverload, whole: Collection[Any]) -> bool:
    is_special = op.overloadpacket in _REPLACED or skips_autocast_in_export(op)
    return op not in whole or is_composite(op) or is_special


def _require_plain(node: fx.Node) -> None:
    if node.op in ("get_attr", "call_module"):
        raise NeedsWholeProgram("the program has a subgraph")
    if packet_of(node) in _BY_LAYOUT:
        raise NeedsWholeProgram(f"{node.target} goes by the layout in memory")
    for value in tree_leaves(node.meta.get("val")):
        numbers = value.shape if isinstance(value, torch.Tensor) else [value]
        if any(isinstance(n, SYMBOLIC) and example_size(n) is None for n in numbers):
            raise NeedsWholeProgram(f"a size or a number of {node.target} depends on data")


class _Sizes:
    """Computes each symbolic number once, and reads a size from an input if one has it."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter, self._known = rewriter, dict[Any, fx.Node]()
        self._in_inputs = {
            expression(size): (node, dim)
            for node in reversed(rewriter.graph.find_nodes(op="placeholder"))
            for dim, size in reversed(list(enumerate(getattr(node.meta.get("val"), "shape", ()))))
            if isinstance(size, torch.SymInt)
        }

    def share(self, node: fx.Node) -> None:
        value = node.meta.get("val")
        if not isinstance(value, SYMBOLIC) or node.op == "output":
            return
        key = type(value), expression(value)
        first = self._known.setdefault(key, node)
        if first is not node and all(user.op != "output" for user in node.users):
            self._rewriter.replace(node, first)
        elif node.target is aten.sym_size.int and key[1] in self._in_inputs:
            node.args = self._in_inputs[key[1]]
