"""Inlining a Python function into a graph, without retracing the graph."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx

from ..compat.fakes import fake_like, trace_function
from ..compat.operators import ASSERT_METADATA, TO_COPY
from ..compat.size_assumptions import tracing_for
from ..compat.symbols import expression
from ..errors import DtypeError
from ..formats.keys import REASON_KEY, Reason
from ..rules.schemas import CASTS
from .nodes import annotate, dtype_of, mutates, origin_of, value_of
from .rewriter import Rewriter


class Expander:
    """Traces a function once for each distinct call; a model's layers repeat their calls."""

    def __init__(
        self, tracer: Callable[..., fx.Graph] = trace_function, reason: Reason = "lowering"
    ) -> None:
        self._tracer, self._reason = tracer, reason
        self._templates: dict[Hashable, fx.Graph | None] = {}

    def template(
        self,
        node: fx.Node,
        name: Hashable,
        function: Callable[[dict[str, Any]], Any],
        arguments: dict[str, Any],
    ) -> fx.Graph | None:
        """Returns the graph that `expand` would insert."""
        if (key := (name, describe_call(arguments))) not in self._templates:
            inputs = _nodes_in(arguments)
            self._templates[key] = _trace(self._tracer, function, arguments, inputs, node)
        return self._templates[key]

    def expand(
        self,
        rewriter: Rewriter,
        before: fx.Node,
        name: Hashable,
        function: Callable[[dict[str, Any]], Any],
        arguments: dict[str, Any],
    ) -> tuple[Any, list[fx.Node]]:
        """Inserts ``function(arguments)``. Returns its result, or None, and the new nodes."""
        template = self.template(before, name, function, arguments)
        if template is None:
            return None, []

        copies: dict[fx.Node, Any] = dict(
            zip(template.find_nodes(op="placeholder"), _nodes_in(arguments), strict=True)
        )
        created = []
        for node in template.nodes:
            if node.op != "call_function" or node.target is ASSERT_METADATA:
                continue
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            target = node.target
            if target in CASTS:
                if target is not TO_COPY and dtype_of(args[0]) == dtype_of(node):
                    copies[node] = args[0]
                    continue
                target, args, kwargs = TO_COPY, args[:1], {"dtype": dtype_of(node)}
            copies[node] = rewriter.insert(before, target, args, kwargs, node.meta.get("val"))
            if target is TO_COPY:
                annotate(copies[node], REASON_KEY, self._reason)
            created.append(copies[node])
            rewriter.draft.has_mutation |= mutates(copies[node])
        return fx.node.map_arg(template.output_node().args[0], copies.__getitem__), created


def _nodes_in(arguments: dict[str, Any]) -> list[fx.Node]:
    nodes: list[fx.Node] = []
    fx.node.map_arg(arguments, nodes.append)
    return nodes


def describe_call(arguments: dict[str, Any]) -> str:
    """Returns a key that is the same for two calls that no op can tell apart on fake tensors."""
    return repr(fx.node.map_arg(arguments, _describe))


def _describe(node: fx.Node) -> Any:
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        return (value.dtype, value.device, *map(expression, (*value.shape, *value.stride())))
    return (type(value), expression(value))


def _trace(
    tracer: Callable[..., fx.Graph],
    function: Callable[[dict[str, Any]], Any],
    arguments: dict[str, Any],
    inputs: list[fx.Node],
    node: fx.Node,
) -> fx.Graph | None:
    def flat(*values: Any) -> Any:
        remaining = iter(values)
        result = function(dict(fx.node.map_arg(arguments, lambda _: next(remaining))))
        return None if result is NotImplemented else result

    # Fresh tensors, because the tracer takes one tensor given twice for one input.
    values = [fake_like(v, v.dtype) if isinstance(v, torch.Tensor) else v for v in value_of(inputs)]
    with tracing_for(node):
        graph = tracer(flat, values, [values, node.meta.get("val")])
    if graph.find_nodes(op="get_attr", sort=False):
        raise DtypeError.at(
            origin_of(node),
            "its decomposition holds a tensor constant",
            "Build it with torch.full, torch.arange or torch.scalar_tensor instead",
        )
    if not graph.output_node().all_input_nodes:
        return None
    graph.eliminate_dead_code()
    for item in graph.find_nodes(op="call_function", target=operator.getitem):
        item.meta.setdefault("val", item.all_input_nodes[0].meta["val"][item.args[1]])
    return graph
