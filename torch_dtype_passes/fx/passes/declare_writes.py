"""Spells out the updates of a norm's running statistics, which its schema does not declare.

    y = instance_norm(x, mean, var)     ->      y = instance_norm(x, None, None)
                                                mean.copy_(0.9 * mean + 0.1 * ...)
                                                var.copy_(0.9 * var + 0.1 * ...)

A cast of the statistics, or a translation of the whole op, would lose the write.
"""

import functools
from typing import Any

import torch

from ...compat.operators import LEGIT_BATCH_NORM, OpOverload
from ...decompositions.registry import is_static
from ...rules.schemas import aten, call_by_name
from ..draft import Draft
from ..expansion import Expander
from ..nodes import arguments_of, value_of
from ..rewriter import Rewriter

# Each with the argument that makes it write.
_NORMS = {
    aten.instance_norm.default: "use_input_stats",
    aten.batch_norm.default: "training",
    aten.native_batch_norm.default: "training",
    LEGIT_BATCH_NORM: "training",  # It does declare them, and so cannot take their casts either.
}


def declare_writes(draft: Draft) -> None:
    for module in draft.modules():
        for op, flag in _NORMS.items():
            for node in module.graph.find_nodes(op="call_function", target=op):
                arguments = arguments_of(node)
                writes = arguments[flag] and (arguments["running_mean"] or arguments["running_var"])
                if writes and not is_static(value_of(arguments["input"]).numel(), 0):
                    rewriter, update = Rewriter(draft, module.graph), functools.partial(_update, op)
                    result, _ = Expander().expand(rewriter, node, op, update, arguments)
                    rewriter.replace(node, result)


def _update(op: OpOverload, arguments: dict[str, Any]) -> Any:
    x, momentum, is_instance = arguments["input"], arguments["momentum"], "instance" in str(op)
    axes = [*([] if is_instance else [0]), *range(2, x.ndim)]
    variance, mean = torch.var_mean(x.to(torch.promote_types(x.dtype, torch.float32)), axes)
    for name, seen in (("running_mean", mean), ("running_var", variance)):
        if (running := arguments[name]) is not None:
            seen = seen.mean(0) if is_instance else seen
            running.copy_(running.to(seen.dtype) * (1 - momentum) + seen * momentum)
    op = aten.native_batch_norm.default if op is LEGIT_BATCH_NORM else op
    return call_by_name(op, arguments | {"running_mean": None, "running_var": None})
