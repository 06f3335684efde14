"""Which values may share memory, in graphs that still have in-place ops."""

import operator

from torch import fx

from ..compat.operators import is_composite, schema
from ..rules.schemas import aten
from ..rules.table import RULES
from .nodes import all_nodes, mutates, op_of, subgraphs, written_by


def may_return_a_view(node: fx.Node) -> bool:
    op = op_of(node)
    if op is None:
        return node.op == "call_function" and (node.target is operator.getitem or bool(node.args))
    if any(result.alias_info is not None for result in schema(op).returns):
        return True
    # Composite ops such as `dropout` and `type_as` can return their input without saying so.
    rule = RULES.get(op)
    return is_composite(op) and (rule is None or rule.work == "exact" or op is aten.einsum.default)


class Aliases:
    def __init__(self) -> None:
        self._bases: dict[fx.Node, frozenset[fx.Node]] = {}

    def bases(self, node: fx.Node) -> frozenset[fx.Node]:
        """The nodes whose memory ``node`` may view. Computed without recursion."""
        pending = [node]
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
    views_first = op is not None and not is_composite(op)
    return node.all_input_nodes[:1] if views_first else node.all_input_nodes


def written_bases(module: fx.GraphModule) -> set[fx.Node]:
    """The nodes of a graph whose memory it may write to, in its subgraphs too."""

    def writes(node: fx.Node) -> bool:
        inner = (other for body in subgraphs(module, node) for other in all_nodes(body))
        return mutates(node) or any(map(mutates, inner))

    aliases = Aliases()
    written = (
        operand for node in filter(writes, module.graph.nodes) for operand in written_by(node)
    )
    return {base for operand in written for base in aliases.bases(operand)}
