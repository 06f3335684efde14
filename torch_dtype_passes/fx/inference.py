"""Propagates dtypes from a program's inputs by rule, without running anything."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from ..compat.operators import OpOverload
from ..compat.trees import tree_leaves
from ..rules.plan import plan_call
from ..rules.rule import Rule
from ..rules.schemas import written_arguments
from ..rules.table import rules_with
from .autocast import recorded_autocast
from .nodes import arguments_of, op_of, require_program, subgraph_operands, subgraphs, value_of

Dtypes = dict[fx.Node, Any]


def infer_dtypes(
    exported: ExportedProgram, *, rules: Mapping[OpOverload, Rule] | None = None
) -> dict[fx.Node, torch.dtype | tuple[torch.dtype | None, ...]]:
    """Returns the dtype of every node that makes a tensor, in the graph and in its subgraphs.

    A node with several outputs maps to a tuple. Only an op without a rule takes its dtype from the
    value that export recorded.
    """
    require_program(exported, "infer_dtypes")
    dtypes: Dtypes = {}
    _infer_graph(exported.graph_module, (), rules_with(rules), dtypes)
    return {node: dtype for node, dtype in dtypes.items() if dtype is not None}


def _infer_graph(
    module: fx.GraphModule, inputs: Sequence[Any], rules: Mapping[OpOverload, Rule], dtypes: Dtypes
) -> tuple[Any, ...]:
    given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
    for node in module.graph.nodes:
        if node.op == "placeholder":
            dtypes[node] = given.get(node) or _recorded(node)
        elif node.target is operator.getitem and isinstance(dtypes.get(node.args[0]), tuple):
            dtypes[node] = dtypes[node.args[0]][node.args[1]]
        elif op := op_of(node):
            dtypes[node] = _infer_op(node, op, rules.get(op), dtypes)
        elif node.op == "call_function":
            dtypes[node] = _infer_higher_order(module, node, rules, dtypes)
    return tuple(dtypes.get(output) for output in tree_leaves(module.graph.output_node().args[0]))


def _recorded(node: fx.Node) -> Any:
    value = value_of(node)
    if isinstance(value, list | tuple):
        return tuple(getattr(item, "dtype", None) for item in value)
    return getattr(value, "dtype", None)


def _infer_op(node: fx.Node, op: OpOverload, rule: Rule | None, dtypes: Dtypes) -> Any:
    if rule is None:
        # Assertions have no value at all.
        return _recorded(node) if node.users or "val" in node.meta else None
    arguments = arguments_of(node)
    if written := written_arguments(op):
        return dtypes[arguments[written[0]]]

    def stand_in(operand: fx.Node) -> Any:
        if not isinstance(dtypes.get(operand), torch.dtype):
            return operand.meta.get("val")
        rank = getattr(operand.meta.get("val"), "ndim", 1)
        return torch.empty((2,) * min(rank, 1), dtype=dtypes[operand], device="meta")

    recorded: Any = node.meta.get("val")
    is_tuple = isinstance(recorded, list | tuple)
    plan = plan_call(rule, fx.node.map_arg(arguments, stand_in), len(recorded) if is_tuple else 1)
    # Autocast leaves no trace in the graph but the dtype that was recorded.
    if plan is None or recorded_autocast(node) is not None:
        return _recorded(node)
    if not is_tuple:
        return plan.results[0] or _recorded(node)
    return tuple(dtype or _recorded(node)[i] for i, dtype in enumerate(plan.results))


def _infer_higher_order(
    module: fx.GraphModule, node: fx.Node, rules: Mapping[OpOverload, Rule], dtypes: Dtypes
) -> Any:
    bodies = subgraphs(module, node)
    operands = [dtypes.get(operand) for operand in subgraph_operands(node)]
    outputs: tuple[Any, ...] = ()
    for body in bodies:
        matches = len(operands) == len(body.graph.find_nodes(op="placeholder"))
        outputs = _infer_graph(body, operands if matches else (), rules, dtypes)
    recorded = _recorded(node) if "val" in node.meta else None
    return outputs if isinstance(recorded, tuple) and len(recorded) == len(outputs) else recorded
