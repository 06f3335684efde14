"""Removes casts that change nothing: identities, duplicates and lossless round trips.

    a = cast(x_half, float32)
    b = cast(a, float16)        ->      uses of b become uses of x_half

The reverse trip, ``x_float.half().float()``, rounds. The model asked for that, so it stays.

Graphs with in-place ops are left alone, since there a cast's copy may be written to.
"""

import torch
from torch import fx

from ...compat.operators import ASSERT_METADATA
from ...formats.keys import REASON_KEY
from ...rules.lattice import is_lossless
from ...rules.schemas import CASTS
from ..draft import Draft
from ..nodes import annotate, dtype_of, label_of, value_of
from ..rewriter import Rewriter


def simplify_casts(draft: Draft) -> None:
    if draft.has_mutation:
        return
    for module in draft.modules():
        rewriter = Rewriter(draft, module.graph)
        seen: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}
        for cast in filter(_only_converts, list(module.graph.nodes)):
            dtype = value_of(cast).dtype
            source = _lossless_source(cast.all_input_nodes[0])
            twin = source if dtype_of(source) == dtype else seen.setdefault((source, dtype), cast)
            # An output must not become another name for an input.
            if twin is not cast and all(user.op != "output" for user in cast.users):
                if label_of(cast) == "model" and twin is not source:
                    annotate(twin, REASON_KEY, "model")
                rewriter.replace(cast, twin)
            elif twin is cast or (
                twin is source and source.op != "placeholder" and len(source.users) == 1
            ):
                _read_from(cast, source, rewriter)
        for check in module.graph.find_nodes(op="call_function", target=ASSERT_METADATA):
            if label_of(check.args[0]) and len(check.args[0].users) == 1:
                module.graph.erase_node(check)
        rewriter.erase_unused()


def _read_from(cast: fx.Node, source: fx.Node, rewriter: Rewriter) -> None:
    if dtype_of(source) == dtype_of(cast):
        rewriter.replace(cast, source)
    elif source is not cast.args[0]:
        cast.update_arg(0, source)


def _only_converts(node: fx.Node) -> bool:
    if node.target not in CASTS or node.kwargs.get("memory_format") not in (
        None,
        torch.preserve_format,
    ):
        return False
    return bool(value_of(node).device == value_of(node.args[0]).device)


def _lossless_source(node: fx.Node) -> fx.Node:
    """Returns the earliest value of which ``node`` is an exact copy."""
    while _only_converts(node):
        source = node.all_input_nodes[0]
        if not is_lossless(value_of(source).dtype, value_of(node).dtype):
            break
        node = source
    return node
