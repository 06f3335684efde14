"""The decompositions as a table for ``ExportedProgram.run_decompositions``.

Each function puts its call into a graph of one node, promotes that graph as any other, and replays
the result. So the table has no promotion logic of its own that could drift.
"""

import contextlib
import contextvars
import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx import traceback

from ..compat.fakes import run_fake
from ..compat.onnx_exporter import default_opset
from ..compat.operators import OpOverload
from ..compat.tracing import fake_stand_in, noting, untraced
from ..compat.trees import tree_map
from ..formats.keys import REASON_KEY
from ..rules.opmath import Opmath
from ..rules.rule import Rule
from ..rules.schemas import aten
from .draft import Draft
from .nodes import SYMBOLIC, label_of, value_of, values_of
from .passes.promote import Policy, promote

# The ops that a function calls come back through the table, and need nothing more.
_is_inside = contextvars.ContextVar("is_inside", default=False)


def decomposition_table(
    opmath: bool | Opmath = False,
    *,
    rules: Mapping[OpOverload, Rule] | None = None,
    decompositions: Mapping[OpOverload, Callable[..., Any]] | None = None,
) -> dict[OpOverload, Callable[..., Any]]:
    """Returns a new table of dtype-faithful decompositions, one function per aten overload.

    Each function promotes its operands, computes in the dtype that ``opmath`` asks for, and returns
    eager's dtype. Where an op translates well as it is, it returns ``NotImplemented``, which makes
    ``run_decompositions`` keep the op.
    """
    policy = Policy.of(opmath, rules, decompositions, default_opset(), for_onnx=False)
    # Backends fuse attention, so it stays whole until the opset is known.
    entries = {
        op: found
        for op, found in policy.decompositions.items()
        if op is not aten.scaled_dot_product_attention.default or not found[0].whole_from
    }
    policy = dataclasses.replace(policy, decompositions=entries)
    return {op: functools.partial(_decompose, op, policy) for op in policy.decompositions}


def _decompose(op: OpOverload, policy: Policy, /, *args: Any, **kwargs: Any) -> Any:
    if _is_inside.get():
        return NotImplemented
    token = _is_inside.set(True)
    try:
        with untraced():
            call, inputs = _single_call(op, args, kwargs)
            holder: Any = torch.nn.Module()
            holder.graph = call.graph
            promote(Draft(holder), policy)
        is_kept = call in set(call.graph.nodes)
        return NotImplemented if is_kept else _replay(call.graph, inputs)
    finally:
        _is_inside.reset(token)


def _single_call(op: OpOverload, args: Any, kwargs: Any) -> tuple[fx.Node, dict[fx.Node, Any]]:
    """Builds a graph of the one call. Returns it with the value of each placeholder."""
    graph = fx.Graph()
    inputs: dict[fx.Node, Any] = {}

    def as_input(value: Any) -> Any:
        if not isinstance(value, (torch.Tensor, *SYMBOLIC)):
            return value
        node = graph.placeholder(f"input_{len(inputs)}")
        node.meta["val"] = fake_stand_in(value) if isinstance(value, torch.Tensor) else value
        inputs[node] = value
        return node

    call = graph.call_function(op, *tree_map(as_input, (args, kwargs)))
    call.meta["val"] = run_fake(op, value_of(call.args), values_of(dict(call.kwargs)))
    call.meta["nn_module_stack"] = traceback.get_current_meta().get("nn_module_stack")
    result = call.meta["val"]
    if not isinstance(result, list | tuple):
        graph.output(call)
        return call, inputs
    items = [graph.call_function(operator.getitem, (call, index)) for index in range(len(result))]
    for item, value in zip(items, result, strict=True):
        item.meta["val"] = value
    graph.output(tuple(items))
    return call, inputs


def _replay(graph: fx.Graph, values: dict[fx.Node, Any]) -> Any:
    for node in graph.nodes:
        if node.op == "call_function":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            reason = label_of(node)
            with noting({REASON_KEY: reason}) if reason else contextlib.nullcontext():
                values[node] = node.target(*args, **kwargs)
    return fx.node.map_arg(graph.output_node().args[0], values.__getitem__)
