"""Makes an in-place op functional where nothing else can see the write.

    y = conv(x)                         y = conv(x)
    z = relu_(y)                ->      z = relu(y)

That is so if an op made the tensor, and no view of it was taken before the write. The functional
op must also give the dtype that was written, as it always does in a promoted graph.
"""

import torch
from torch import fx

from ...compat.fakes import recorded_like, run_fake
from ...rules.schemas import functional_form, parameters, unbind, written_arguments
from ..aliasing import may_return_a_view
from ..draft import Draft
from ..nodes import all_nodes, arguments_of, dtype_of, mutates, op_of, values_of
from ..rewriter import Rewriter

# These change a shape, or have a functional form that means something else.
_SPECIAL = {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}


def remove_simple_writes(draft: Draft) -> None:
    if not draft.has_mutation:
        return
    graph = draft.root.graph
    rewriter, position = Rewriter(draft, graph), {node: i for i, node in enumerate(graph.nodes)}
    for node in filter(mutates, list(graph.nodes)):
        op, arguments = op_of(node), arguments_of(node)
        assert op is not None
        functional, (name, *others) = functional_form(op), written_arguments(op)
        tensor = arguments[name]
        is_plain = not (others or parameters(op)[name].is_out or _SPECIAL.intersection(op.tags))
        if functional is None or not is_plain or not isinstance(tensor, fx.Node):
            continue
        earlier = [user for user in tensor.users if position[user] < position[node]]
        if tensor.op != "call_function" or any(map(_may_share_memory, (tensor, *earlier))):
            continue
        if run_fake(functional, *unbind(functional, values_of(arguments))).dtype != dtype_of(node):
            continue
        rewriter.set_arguments(node, functional, arguments)
        node.meta["val"] = recorded_like(value := node.meta["val"], value.dtype)  # Not a view now.
        for user in [user for user in tensor.users if position[user] > position[node]]:
            user.replace_input_with(tensor, node)
    draft.has_mutation = any(map(mutates, all_nodes(draft.root)))


def _may_share_memory(node: fx.Node) -> bool:
    returns_a_tensor = isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
    return returns_a_tensor and may_return_a_view(node)
