"""Multiplies chosen values by powers of two, without changing what the program returns.

h = linear(x, w, b)                 h = linear(x, w / 32, b / 32)
y = layer_norm(h, eps)      ->      y = layer_norm(h, eps / 1024)
"""

import collections
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from ...compat.operators import OpOverload
from ...compat.trees import tree_flatten, tree_leaves
from ...fx.nodes import arguments_of, op_of
from ...fx.program_draft import ProgramDraft
from ...fx.rewriter import Rewriter
from ...rules.schemas import aten, with_defaults
from ..view.kinds import Kind
from .aten_kinds import aten_kind, power_of, roles_of
from .exponents import ScaledOperand, exponents_for
from .program_weights import replace_group, tied_groups


def rescale(draft: ProgramDraft, exponents: Mapping[fx.Node, int]) -> set[fx.Node]:
    """Gives these nodes these exponents. Returns all that make or read a scaled value."""
    rescaler = _Rescaler(draft, exponents)
    for node in list(draft.root.graph.nodes):
        if node.op != "placeholder" and node.op != "get_attr":
            rescaler.visit(node)
    rescaler.fold_into_weights()
    scaled = {node for node, exponent in rescaler.exponents.items() if exponent}
    return {n for n in draft.root.graph.nodes if n in scaled or scaled & set(n.all_input_nodes)}


class _Rescaler:
    def __init__(self, draft: ProgramDraft, wanted: Mapping[fx.Node, int]) -> None:
        self.draft, self.wanted, self.rewriter = draft, wanted, Rewriter(draft, draft.root.graph)
        self.exponents: dict[fx.Node, int] = collections.defaultdict(int)
        self.products: dict[tuple[fx.Node, int], fx.Node] = {}
        self.groups = tied_groups(draft)
        # A tied weight that ops of two kinds read, as an embedding and a head do, cannot change.
        self.foldable = {
            node
            for group in self.groups
            if len({user.target for node in group for user in node.users}) == 1
            for node in group
        }

    def visit(self, node: fx.Node) -> None:
        sources, kind = node.all_input_nodes, aten_kind(node)
        if node.target is operator.getitem and aten_kind(sources[0]) in Kind.KEEPS_A_FACTOR:
            self.exponents[node] = self.exponents[sources[0]]
            return
        touches = node in self.wanted or any(self.exponents[source] for source in sources)
        if not touches or kind in Kind.SIZE | Kind.FILL:
            return
        if (op := op_of(node)) is None:
            node.args = fx.node.map_arg(node.args, lambda operand: self._at(operand, 0, node))
        else:
            self.rewriter.set_arguments(node, op, self._scaled_arguments(node, op, kind))
        wanted = self.wanted.get(node, self.exponents[node])
        if wanted != self.exponents[node] and isinstance(node.meta["val"], torch.Tensor):
            self.rewriter.redirect(node, self._at(node, wanted, node.next))

    def _scaled_arguments(self, node: fx.Node, op: OpOverload, kind: Kind) -> dict[str, Any]:
        """Gives each argument the exponent that it needs, and notes the result's."""
        arguments = arguments_of(node)
        leaves, spec = tree_flatten(arguments)
        roles = [
            roles_of(op)[name] for name, value in arguments.items() for _ in tree_leaves(value)
        ]
        operands = {
            i: ScaledOperand(
                roles[i], self.exponents[x], self._is_foldable(x), is_float=_is_float(x)
            )
            if isinstance(x, fx.Node)
            else ScaledOperand(roles[i], 0, is_number=True)
            for i, x in enumerate(leaves)
            if isinstance(x, fx.Node | int | float)
        }
        # The rows that are looked up in a shared table are far fewer than the table's.
        is_a_shared_table = op is aten.embedding.default and not operands[0].is_weight
        kind = Kind.OTHER if is_a_shared_table or not _is_float(node) else kind
        wanted = self.wanted.get(node)
        asked, self.exponents[node] = exponents_for(kind, operands, wanted, power_of(node))
        arguments = spec.unflatten(
            [self._at(x, asked.get(i, 0), node) for i, x in enumerate(leaves)]
        )
        if kind is Kind.NORM:
            eps = with_defaults(op, arguments)["eps"]
            arguments["eps"] = (
                torch.finfo(torch.float32).eps if eps is None else eps
            ) * 4.0 ** asked[0]
        return dict(arguments)

    def _is_foldable(self, argument: Any) -> bool:
        return isinstance(argument, fx.Node) and self._stored_source(argument) in self.foldable

    def _stored_source(self, node: fx.Node) -> fx.Node:
        """Looks through the transposes and reshapes that only one op reads."""
        while len(node.users) == 1 and node not in self.wanted and _is_view(node):
            node = node.all_input_nodes[0]
        return node

    def _at(self, value: Any, exponent: int, before: fx.Node) -> Any:
        """Returns an argument, with that exponent."""
        if isinstance(value, int | float) and exponent:
            return value * 2.0**exponent
        if not isinstance(value, fx.Node) or not (change := exponent - self.exponents[value]):
            return value
        if _is_view(value) and self._is_foldable(value):
            value.update_arg(0, self._at(value.args[0], exponent, value))
            self.exponents[value] = exponent
            return value
        if (value, exponent) not in self.products:
            is_tensor = isinstance(value.meta["val"], torch.Tensor)
            if not is_tensor:  # A size, which promotion has not made a tensor.
                value = self.rewriter.scalar(value, torch.float32, "promotion", before)
            product = self.rewriter.call(before, aten.mul.Tensor, value, 2.0**change)
            self.products[value, exponent], self.exponents[product] = product, exponent
        return self.products[value, exponent]

    def fold_into_weights(self) -> None:
        """Stores a weight scaled, if all that read it want it so."""
        ours = set(self.products.values())
        for group in self.groups:
            users = [user for node in group for user in node.users]
            factors: set[Any] = {user.args[1] if user in ours else None for user in users}
            if len(factors) == 1 and None not in factors:
                weight = next(iter(group.values())).detach()
                replace_group(self.draft, group, weight * factors.pop())
                for user in users:
                    stored = user.all_input_nodes[0]
                    self.exponents[stored] = self.exponents[user]
                    self.rewriter.replace(user, stored)


def _is_view(node: fx.Node) -> bool:
    op = op_of(node)
    return op is not None and op.is_view and aten_kind(node) in Kind.KEEPS_A_FACTOR


def _is_float(node: fx.Node) -> bool:
    """Whether its result, or the first of its results, is float32."""
    first = next(iter(tree_leaves(node.meta.get("val"))), None)
    return getattr(first, "dtype", None) == torch.float32
