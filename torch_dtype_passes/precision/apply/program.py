"""Edits a float32 program so that the chosen ops run in half, and the others say why not."""

import dataclasses
import math
import operator
from collections.abc import Collection, Mapping

import torch
from torch import fx

from ...compat.operators import OpOverload
from ...compat.trees import tree_leaves, tree_map
from ...formats.keys import FLOAT32_KEY, REASON_KEY
from ...fx.nodes import (
    all_nodes,
    annotate,
    arguments_of,
    dtype_of,
    label_of,
    op_of,
    value_of,
    values_of,
)
from ...fx.passes.promote import Policy, promote
from ...fx.program_draft import ProgramDraft
from ...fx.rewriter import Rewriter
from ...rules.plan import Plan, plan_call
from ...rules.schemas import aten
from ..view.kinds import Kind
from .aten_kinds import aten_kind


def half_plan(node: fx.Node, half: torch.dtype, policy: Policy) -> Plan | None:
    """Returns how to run a float32 op in half, or None if no rule tells."""
    if (op := op_of(node)) is None or op not in policy.rules:
        return None
    results = len(tree_leaves(node.meta.get("val")))
    plan = plan_call(policy.rules[op], values_of(arguments_of(node)), results)
    if plan is None or plan.promoted != torch.float32 or not plan.converted:
        return None
    return dataclasses.replace(plan, compute=half, reason="precision")


def run_in_half(
    draft: ProgramDraft, plans: Mapping[fx.Node, Plan], kept: Mapping[fx.Node, str]
) -> None:
    for module in draft.modules():
        rewriter = Rewriter(draft, module.graph)
        for node in list(module.graph.nodes):
            if node in plans:
                rewriter.run_in(node, plans[node])
            elif node in kept:
                annotate(node, FLOAT32_KEY, kept[node])
            elif node.target is aten.sym_size.int and label_of(node.args[0]) == "precision":
                node.update_arg(0, node.args[0].args[0])


def compensate_scan(draft: ProgramDraft, scan: fx.Node) -> None:
    """Adds back what a running float32 sum loses at each step.

    Eager keeps its total in float64 or adds in a tree. A backend may add one term after another,
    and over a second of audio that moves a phase by a tenth of a turn.
    """
    arguments, shape = arguments_of(scan), value_of(scan).shape
    x, dim = arguments["self"], arguments["dim"]
    rewriter, after, readers = Rewriter(draft, scan.graph), scan.next, set(scan.users)

    def call(op: OpOverload, *args: object) -> fx.Node:
        return rewriter.insert(after, op, args, {}, value_of(scan), serves=scan)

    shift = [0, 0] * (len(shape) - 1 - dim % len(shape)) + [1, -1]
    added = call(aten.sub.Tensor, scan, call(aten.constant_pad_nd.default, scan, shift))
    lost = call(aten.cumsum.default, call(aten.sub.Tensor, x, added), dim)
    scan.replace_all_uses_with(call(aten.add.Tensor, scan, lost), readers.__contains__)


def without_a_rule(draft: ProgramDraft, policy: Policy) -> dict[fx.Node, str]:
    """Returns the ops that compute in float32 because nothing says how they would in half."""
    return {
        node: f"{op} has no rule; give it one in rules="
        for node in all_nodes(draft.root)
        if (op := op_of(node)) is not None and op not in policy.rules
        if any(dtype_of(operand) == torch.float32 for operand in node.all_input_nodes)
        if dtype_of(node) or any(user.target is operator.getitem for user in node.users)
    }


def narrow_masks_and_scalars(draft: ProgramDraft, policy: Policy) -> None:
    """Promotes again, which narrows the masks and the scalars of the ops that are now half."""
    before = set(all_nodes(draft.root))
    promote(draft, policy)
    for node in all_nodes(draft.root):
        if node not in before and label_of(node):
            annotate(node, REASON_KEY, "precision")


def raise_masks(
    draft: ProgramDraft, floors: Mapping[fx.Node, float], halves: Collection[fx.Node]
) -> None:
    """Raises the float32 operands and the numbers of these ops to their floor, each mask once."""
    raised: dict[fx.Node, fx.Node] = {}
    for node, floor in floors.items():
        rewriter = Rewriter(draft, node.graph)
        for mask in node.all_input_nodes:
            if dtype_of(mask) == torch.float32 and mask not in halves:
                raised[mask] = raised.get(mask) or _raised(rewriter, mask, floor, node)
                node.replace_input_with(mask, raised[mask])
        if aten_kind(node) is not Kind.MOVE:  # Its numbers are sizes.
            node.args, node.kwargs = tree_map(
                lambda x, floor=floor: max(x, floor) if _is_finite_number(x) else x,
                (tuple(node.args), dict(node.kwargs)),
            )


def _is_finite_number(argument: object) -> bool:
    return isinstance(argument, int | float) and math.isfinite(argument)


def _raised(rewriter: Rewriter, mask: fx.Node, floor: float, reader: fx.Node) -> fx.Node:
    """Keeps -inf, since a row of that may stand for zeros."""
    before = next(node for node in reader.graph.nodes if node in mask.users)
    is_infinite = rewriter.call(before, aten.eq.Scalar, mask, -math.inf)
    clamped = rewriter.call(before, aten.clamp_min.default, mask, floor)
    return rewriter.call(before, aten.where.self, is_infinite, mask, clamped)
