"""The nodes that could run in half, and what keeping each in float32 would cost."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ..compat.operators import OpOverload
from ..compat.symbols import example_size
from ..compat.trees import tree_leaves
from ..fx.nodes import all_nodes, arguments_of, op_of, packet_of, value_of, values_of
from ..fx.program_draft import ProgramDraft
from ..rules.plan import Plan, plan_call
from ..rules.rule import Rule
from ..rules.schemas import aten
from ..rules.table import RULES

# These sum over the last axis of their last operand but one.
PRODUCTS = {aten.matmul, aten.linalg_matmul, aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm}


@dataclass(frozen=True)
class Candidate:
    plan: Plan  # Runs the node in half.
    # A matmul, a convolution or a table lookup: what lowering is for.
    is_anchor: bool
    work: float
    weight_size: int


def find_candidates(
    draft: ProgramDraft, half: torch.dtype, rules: Mapping[OpOverload, Rule] = RULES
) -> dict[fx.Node, Candidate]:
    candidates = {}
    for node in all_nodes(draft.root):
        op = op_of(node)
        if op is None or op not in rules:
            continue
        outputs = tree_leaves(value_of(node))
        plan = plan_call(rules[op], values_of(arguments_of(node)), len(outputs))
        if plan is None or plan.promoted != torch.float32 or not plan.converted:
            continue
        weights = [
            w for operand in node.all_input_nodes if (w := draft.weight(operand)) is not None
        ]
        is_contraction = plan.rule.work == "contraction"
        candidates[node] = Candidate(
            replace(plan, compute=half, reason="precision"),
            is_anchor=is_contraction or any(weight.ndim > 1 for weight in weights),
            work=_multiplications(node) if is_contraction else 0.0,
            weight_size=sum(weight.numel() for weight in weights),
        )
    return candidates


def _product(sizes: Iterable[Any]) -> int:
    return math.prod(example_size(size) or 1 for size in sizes)


def _multiplications(node: fx.Node) -> float:
    """At the example sizes."""
    given, result = values_of(arguments_of(node)), tree_leaves(value_of(node))[0]
    packet, name = packet_of(node), str(node.target)
    if packet is aten.scaled_dot_product_attention:
        query, key, value = (given[part].shape for part in ("query", "key", "value"))
        return _product([*query[:-1], key[-2], query[-1] + value[-1]])
    if "params" in given:
        weights = sum(_product(weight.shape) for weight in given["params"] if weight.ndim == 2)
        return _product(given["input"].shape[:-1]) * weights
    if "weight" in given:  # A linear layer or a convolution.
        is_transposed = given.get("transposed") or "transpose" in name
        sites = given["input"] if is_transposed else result
        return _product([*sites.shape, *given["weight"].shape[1:]])
    operands = [value for value in tree_leaves(given) if isinstance(value, torch.Tensor)]
    if packet in PRODUCTS:
        return _product([*result.shape, operands[-2].shape[-1]])
    # For any other, an estimate that gives m * k * n for [m, k] @ [k, n].
    largest = sorted(_product(operand.shape) for operand in operands)[-2:]
    return math.sqrt(math.prod(largest) * _product(result.shape))
