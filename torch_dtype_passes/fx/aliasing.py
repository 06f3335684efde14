"""Which values may share memory, in graphs that still have in-place ops."""

import operator
from typing import Any

import torch
from torch import fx

from ..compat.operators import OpOverload, is_composite, schema
from ..compat.trees import tree_leaves
from ..rules.schemas import aten
from ..rules.table import RULES
from .nodes import all_nodes, mutates, op_of, subgraphs, written_by

_MAY_DO_NOTHING = {aten.sum_to_size.default, aten.conj_physical.default}


def declares_a_view(op: OpOverload) -> bool:
    return any(result.alias_info is not None for result in schema(op).returns)


def share_memory(results: Any, operands: Any) -> bool:
    """Whether any tensors in the two structures, real or fake, share memory."""
    return not _memory_of(results).isdisjoint(_memory_of(operands))


def _memory_of(values: Any) -> set[Any]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided}


def may_return_a_view(node: fx.Node) -> bool:
    op = op_of(node)
    if op is None:
        return node.op == "call_function" and (node.target is operator.getitem or bool(node.args))
    operands = [source.meta.get("val") for source in node.all_input_nodes]
    return (
        declares_a_view(op) or share_memory(node.meta.get("val"), operands) or _in_doubt(node, op)
    )


def _in_doubt(node: fx.Node, op: OpOverload) -> bool:
    """Whether the op may return a view although its records share no memory.

    A loaded program's never do, and some ops view only at some sizes.
    """
    if op is aten.einsum.default:
        return len(node.all_input_nodes) == 1
    if op in _MAY_DO_NOTHING or "unsafe" in op.__name__:
        return True
    return is_composite(op) and (op not in RULES or RULES[op].work == "exact")


class Aliases:
    """Finds the nodes that may share memory.

    Pass the graph if it is a subgraph, since any two of its inputs may be views of each other.
    """

    def __init__(self, subgraph: fx.Graph | None = None) -> None:
        inputs = subgraph.find_nodes(op="placeholder") if subgraph else []
        self._bases = dict.fromkeys(inputs, frozenset[fx.Node](inputs[:1]))

    def bases(self, node: fx.Node) -> frozenset[fx.Node]:
        """Returns the nodes whose memory ``node`` may view. Computed without recursion."""
        pending = [] if node in self._bases else [node]
        while pending:
            current = pending[-1]
            sources = _viewed(current)
            if missing := [source for source in sources if source not in self._bases]:
                pending.extend(missing)
                continue
            found = [self._bases[source] for source in sources]
            self._bases[pending.pop()] = frozenset().union(*found) or frozenset({current})
        return self._bases[node]


def _viewed(node: fx.Node) -> list[fx.Node]:
    if not may_return_a_view(node):
        return []
    op = op_of(node)
    if op is not None and (written := written_by(node)):
        return written
    views_first = op is not None and declares_a_view(op) and not is_composite(op)
    return node.all_input_nodes[:1] if views_first else node.all_input_nodes


def written_bases(module: fx.GraphModule) -> set[fx.Node]:
    """Returns the nodes of a graph whose memory it may write to, in its subgraphs too."""

    def writes(node: fx.Node) -> bool:
        inner = (other for body in subgraphs(module, node) for other in all_nodes(body))
        return mutates(node) or any(map(mutates, inner))

    aliases = Aliases()
    written = (
        operand for node in filter(writes, module.graph.nodes) for operand in written_by(node)
    )
    return {base for operand in written for base in aliases.bases(operand)}
