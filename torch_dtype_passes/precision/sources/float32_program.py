"""Makes of any program the one that is lowered: float32, functional, flat and promoted."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from ...compat.operators import ASSERT_METADATA, autocast_disabled
from ...compat.programs import run_decompositions
from ...compat.trees import tree_leaves, tree_map
from ...decompositions.registry import decompositions_with
from ...formats.keys import FLOAT32_KEY, LOWERING_KEY
from ...fx.grad_regions import dissolve_grad_regions
from ...fx.nodes import all_nodes, dtype_of, op_of, value_of
from ...fx.op_ids import tag_ops
from ...fx.passes.declare_writes import declare_writes
from ...fx.passes.promote import Policy, promote
from ...fx.passes.remove_simple_writes import remove_simple_writes
from ...fx.passes.resolve_autocast import resolve_autocast
from ...fx.passes.simplify_casts import simplify_casts
from ...fx.passes.spell_out_views import spell_out_views
from ...fx.program_draft import ProgramDraft
from ...fx.rewriter import Rewriter
from ...rules.lattice import HALVES
from ...rules.opmath import Selection
from ...rules.rule import Rule
from ...rules.schemas import as_aten, aten, overloads
from ...rules.table import rules_with
from ..apply.program_weights import identity_of, like_weight
from .batch_norms import fold_batch_norms
from .size_checks import drop_size_checks, size_checks_in

# Their operands never promote, so only lowering needs a rule for them.
_RECURRENT = {
    op.input: Rule(("input", "hx", "params"), work="contraction")
    for op in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)
}


def promotion_only(rules: Mapping[Any, Rule] | None) -> Policy:
    return Policy(Selection(False), {**_RECURRENT, **rules_with(rules)}, decompositions={})


def _baddbmm(bias: Any, left: Any, right: Any, *, beta: Any, alpha: Any) -> torch.Tensor:
    """Splits the op, so that the product can be half while its mask stays float32."""
    product = left @ right if alpha == 1 else (left * alpha) @ right
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def prepared(
    exported: ExportedProgram, policy: Policy, custom: Mapping[Any, Callable[..., Any]] | None
) -> tuple[ExportedProgram, bool, str]:
    """Returns the program, whether it had anything in half, and the fingerprint of its tags."""
    tags = tag_ops((draft := ProgramDraft(exported)).root)
    resolve_autocast(draft)
    declare_writes(draft)
    spell_out_views(draft)
    remove_simple_writes(draft)
    if draft.has_mutation:
        with autocast_disabled():
            draft = ProgramDraft(run_decompositions(draft.finish(), {}))
        if not size_checks_in(exported.graph):  # A retrace brings back those that were dropped.
            drop_size_checks(draft.root.graph)
    remove_regions_and_notes(draft)
    if not (had_half := widen(draft)):  # Half weights are exact as they are.
        fold_batch_norms(draft)
    custom = {aten.baddbmm.default: _baddbmm, **(custom or {})}
    table = decompositions_with(custom)
    wanted = {op: table[op] for key in custom for op in overloads(key)}
    promote(draft, dataclasses.replace(policy, decompositions=wanted))
    simplify_casts(draft)
    return draft.finish(), had_half, tags


def remove_regions_and_notes(draft: ProgramDraft) -> None:
    """Dissolves ``no_grad`` regions, and erases dtype assertions and earlier lowering notes."""
    dissolve_grad_regions(draft)
    for module in draft.modules():
        for check in module.graph.find_nodes(op="call_function", target=ASSERT_METADATA):
            module.graph.erase_node(check)
    remove_notes(draft, FLOAT32_KEY, LOWERING_KEY)


def remove_notes(draft: ProgramDraft, *keys: str) -> None:
    for node in (node for node in all_nodes(draft.root) if "custom" in node.meta):
        node.meta["custom"] = {k: v for k, v in node.meta["custom"].items() if k not in keys}


def widen(draft: ProgramDraft) -> bool:
    """Turns every half value, weight and dtype argument into float32. False if there is none."""
    had_half, copies = False, dict[Any, torch.Tensor]()
    for node in draft.inputs:
        weight = draft.weight(node)
        if weight is not None and weight.dtype in HALVES:
            key = identity_of(weight)
            copies[key] = copies[key] if key in copies else like_weight(weight, weight.float())
            draft.set_weight(node, copies[key])
    draft.example_inputs = tree_map(widened, draft.example_inputs)

    for module in draft.modules():
        rewriter, nodes = Rewriter(draft, module.graph), list(module.graph.nodes)
        recorded = {node: dtype_of(node) for node in nodes}
        # An assertion has no value.
        for node in (
            n for n in nodes if n.op in ("placeholder", "call_function") and "val" in n.meta
        ):
            dtypes = [getattr(value, "dtype", None) for value in tree_leaves(value_of(node))]
            had_half |= not HALVES.isdisjoint(dtypes)
            if _needs_its_own_dtypes(node):
                _keep_dtypes(node, recorded, rewriter)
            elif not _is_part_of_a_kept_result(node):
                node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), widened)
                rewriter.retype(node, list(map(widened, dtypes)) or [None])
            elif recorded[node] in HALVES:
                _follow_with_float32(node, rewriter)
    return had_half


def widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value


def _needs_its_own_dtypes(node: fx.Node) -> bool:
    if (op := op_of(node)) is None:
        return False
    return op is aten.view.dtype or as_aten(op).namespace not in ("aten", "prims")


def _is_part_of_a_kept_result(node: fx.Node) -> bool:
    return node.target is operator.getitem and _needs_its_own_dtypes(node.all_input_nodes[0])


def _keep_dtypes(node: fx.Node, recorded: Mapping[fx.Node, Any], rewriter: Rewriter) -> None:
    for operand in node.all_input_nodes:
        own = recorded[operand] if operand in recorded else dtype_of(operand.args[0])
        if own in HALVES:
            node.replace_input_with(operand, rewriter.cast(operand, own, "model", node))
    if dtype_of(node) in HALVES:
        _follow_with_float32(node, rewriter)


def _follow_with_float32(node: fx.Node, rewriter: Rewriter) -> None:
    rewriter.redirect(node, rewriter.new_cast(node, torch.float32, "precision", node.next, node))
