"""Replaces the ops that return a view without saying so, which a trace would turn into copies.

    y = dropout(x, train=False)
    z = einsum("ij->ji", [y])   ->      z = permute(x, [1, 0])
    z.neg_()                            z.neg_()
    return x                            return x

Such an op stays if nothing writes to its memory after it.
"""

import functools
from typing import Any

from torch import fx

from ...compat.fakes import run_fake, trace_kernels
from ...compat.operators import OpOverload, is_composite
from ...rules.schemas import aten, call_by_name, unbind
from ..aliasing import Aliases, declares_a_view, may_return_a_view, share_memory
from ..draft import Draft
from ..expansion import Expander
from ..grad_regions import GRAD_MODE
from ..nodes import arguments_of, op_of, subgraphs, values_of, written_by
from ..rewriter import Rewriter

_DROPOUTS = {aten.dropout.default, aten.alpha_dropout.default}
_DROPOUTS |= {aten.feature_dropout.default, aten.feature_alpha_dropout.default}
_SAFE_FORMS = {
    aten.unsafe_chunk.default: aten.chunk.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}


def spell_out_views(draft: Draft) -> None:
    if draft.has_mutation:
        _spell_out(draft, draft.root, result_is_written=False)


def _spell_out(draft: Draft, module: Any, result_is_written: bool) -> None:
    rewriter = Rewriter(draft, module.graph)
    aliases = Aliases(None if module is draft.root else module.graph)
    results = module.graph.output_node().all_input_nodes if result_is_written else ()
    written_later = set[fx.Node]().union(*map(aliases.bases, results))
    for node in reversed(list(module.graph.nodes)):
        is_written = not written_later.isdisjoint(aliases.bases(node))
        for body in subgraphs(module, node):
            _spell_out(draft, body, is_written and node.target is GRAD_MODE)
        written_later.update(*map(aliases.bases, written_by(node)))
        if is_written and node.target in _SAFE_FORMS:
            node.target = _SAFE_FORMS[node.target]
        elif is_written and (op := op_of(node)) and (view := _plain_view(node, op, rewriter)):
            rewriter.replace(node, view)


def _plain_view(node: fx.Node, op: OpOverload, rewriter: Rewriter) -> Any:
    arguments = arguments_of(node)
    if op in _DROPOUTS:  # On fake tensors it always copies.
        return None if arguments["train"] and arguments["p"] else arguments["input"]
    if declares_a_view(op) or not (is_composite(op) and may_return_a_view(node)):
        return None
    values = values_of(arguments)
    if not share_memory(run_fake(op, *unbind(op, values)), values):
        return None
    call = functools.partial(call_by_name, op)
    return Expander(trace_kernels).expand(rewriter, node, op, call, arguments)[0]
