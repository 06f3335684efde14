"""Opens the composite ops that have no rule, if they are made of ops that are decomposed here.

    y = linalg_norm(x, keepdim=True)        ->      y = linalg_vector_norm(x, 2, None, True)

The stock exporter would open them only after our passes, and so leave their parts as they are.
"""

import functools
from collections.abc import Collection
from typing import Any

from ...compat.fake_kernels import RECURRENT_LAYERS
from ...compat.fakes import trace_kernels
from ...compat.operators import is_composite
from ...rules.schemas import call_by_name
from ..aliasing import declares_a_view
from ..draft import Draft
from ..expansion import Expander
from ..nodes import arguments_of, mutates, op_of
from ..rewriter import Rewriter


def expand_composites(draft: Draft, known: Collection[Any], decomposed: Collection[Any]) -> bool:
    """Opens the composite ops that are not ``known`` to have a rule.

    Returns whether there were any.
    """
    expander, has_changed = Expander(trace_kernels), False
    for module in draft.modules():
        rewriter = Rewriter(draft, module.graph)
        for node in list(module.graph.nodes):
            op = op_of(node)
            if op is None or op in known or op in decomposed or op in RECURRENT_LAYERS:
                continue
            if (
                op.namespace != "aten"
                or not is_composite(op)
                or declares_a_view(op)
                or mutates(node)
            ):
                continue
            call, arguments = functools.partial(call_by_name, op), arguments_of(node)
            try:
                kernels = expander.template(node, op, call, arguments)
            except (AssertionError, RuntimeError):  # Stock's own trace may do better.
                continue
            if kernels and any(kernel.target in decomposed for kernel in kernels.nodes):
                rewriter.replace(node, expander.expand(rewriter, node, op, call, arguments)[0])
                has_changed = True
    return has_changed
