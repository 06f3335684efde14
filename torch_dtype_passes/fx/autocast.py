"""Telling from recorded values whether autocast changed an op's dtype."""

import torch
from torch import fx

from ..compat.fakes import run_fake
from ..compat.operators import has_autocast_kernel, is_composite
from ..compat.trees import tree_leaves
from ..rules.lattice import HALVES
from ..rules.plan import plan_call
from ..rules.schemas import CASTS, written_arguments
from ..rules.table import RULES
from .nodes import arguments_of, dtype_of, op_of, value_of, values_of

AUTOCAST_ELIGIBLE = HALVES | {torch.float32}


def autocast_dtype(node: fx.Node) -> torch.dtype | None:
    """The dtype that autocast gave the node's float operands; None if it changed nothing."""
    op = op_of(node)
    if op is None or not (has_autocast_kernel(op) or is_composite(op)):
        return None
    recorded = node.meta.get("val")
    first = recorded[0] if isinstance(recorded, list | tuple) and recorded else recorded
    dtype = getattr(first, "dtype", None)
    operands = {dtype_of(operand) for operand in node.all_input_nodes} & AUTOCAST_ELIGIBLE
    if (
        dtype not in AUTOCAST_ELIGIBLE
        or operands <= {dtype}
        or op in CASTS
        or written_arguments(op)
    ):
        return None

    arguments = values_of(arguments_of(node))
    if (rule := RULES.get(op)) is not None:
        # Without autocast a contraction refuses operands of two dtypes.
        mixed = {
            v.dtype
            for name in rule.operands
            for v in tree_leaves(arguments.get(name))
            if isinstance(v, torch.Tensor)
        }
        if rule.work == "contraction" and len(mixed) > 1:
            return dtype
        if rule.work != "contraction" and not has_autocast_kernel(op):
            return None
        plan = plan_call(rule, arguments)
        if plan is None or plan.results[0] is not None:
            return dtype if plan is not None and plan.results[0] != dtype else None
    try:
        plain = tree_leaves(run_fake(op, value_of(node.args), values_of(dict(node.kwargs))))[0]
    except (RuntimeError, AssertionError, ValueError):
        return dtype
    return dtype if plain.dtype != dtype else None
