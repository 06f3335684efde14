"""The nodes that could run in half, and what keeping each in float32 would cost."""

import math
from dataclasses import dataclass, replace

import torch
from torch import fx

from ..compat.symbols import example_size
from ..compat.trees import tree_leaves
from ..fx.nodes import arguments_of, op_of, value_of, values_of
from ..fx.program_draft import ProgramDraft
from ..rules.plan import Plan, plan_call
from ..rules.table import RULES


@dataclass(frozen=True)
class Candidate:
    plan: Plan  # Runs the node in half.
    # A matmul, a convolution or a table lookup: what lowering is for.
    is_anchor: bool
    work: float
    weight_size: int


def find_candidates(draft: ProgramDraft, half: torch.dtype) -> dict[fx.Node, Candidate]:
    candidates = {}
    for node in draft.root.graph.nodes:
        op = op_of(node)
        if op is None or op not in RULES:
            continue
        outputs = tree_leaves(value_of(node))
        plan = plan_call(RULES[op], values_of(arguments_of(node)), len(outputs))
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


def _elements(tensor: torch.Tensor) -> int:
    return math.prod(example_size(size) or 1 for size in tensor.shape)


def _multiplications(node: fx.Node) -> float:
    """An estimate that needs no formula per op: ``[m, k] @ [k, n]`` gives ``m * k * n``."""
    operands = [
        v for v in tree_leaves(value_of(node.all_input_nodes)) if isinstance(v, torch.Tensor)
    ]
    largest = sorted(map(_elements, operands))[-2:]
    return math.sqrt(math.prod(largest) * _elements(value_of(node)))
