"""Multiplies chosen values by powers of two, without changing what the program returns.

    h = linear(x, w, b)                 h = linear(x, w / 32, b / 32)
    y = layer_norm(h, eps)      ->      y = layer_norm(h, eps / 1024)

Each value has an exponent. An op passes it on, folds it into a weight or a constant, or takes it
out, as a norm does. Any other op gets its operands back through one multiplication.
"""

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from ..compat.trees import tree_leaves
from ..fx.nodes import arguments_of, op_of
from ..fx.program_draft import ProgramDraft
from ..fx.rewriter import Rewriter
from ..rules.schemas import aten, with_defaults
from .homogeneity import alike_arguments, is_blind, is_norm, is_part, power_of, product_arguments
from .weights import replace_group, tied_groups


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
        if is_part(node):
            self.exponents[node] = self.exponents[node.all_input_nodes[0]]
            return
        touches = node in self.wanted or any(self.exponents[n] for n in node.all_input_nodes)
        if not touches or is_blind(node):
            return
        op = op_of(node)
        if op is None:
            node.args = fx.node.map_arg(node.args, lambda operand: self._at(operand, 0, node))
        else:
            arguments = arguments_of(node)
            factors = (
                arguments.pop("tensors")
                if product_arguments(node) and "tensors" in arguments
                else []
            )
            # Each operand of an einsum is a factor by itself.
            arguments |= {str(position): factor for position, factor in enumerate(factors)}
            asked, self.exponents[node] = self._plan(node, arguments)
            for name, value in arguments.items():
                if name in asked or any(self.exponents[n] for n in _nodes_in(value)):
                    arguments[name] = self._at(value, asked.get(name, 0), node)
            if factors:
                arguments["tensors"] = [arguments.pop(str(i)) for i in range(len(factors))]
            self.rewriter.set_arguments(node, op, arguments)
        wanted = self.wanted.get(node, self.exponents[node])
        if wanted != self.exponents[node] and isinstance(node.meta["val"], torch.Tensor):
            self.rewriter.redirect(node, self._at(node, wanted, node.next))

    def _plan(self, node: fx.Node, arguments: dict[str, Any]) -> tuple[dict[str, int], int]:
        """The exponent that each argument must have, and that the result then has."""
        wanted = self.wanted.get(node)
        if (names := alike_arguments(node)) and _is_float(node):
            given = _nodes_in([arguments.get(name) for name in names])
            if "weight" in names and not self._is_foldable(arguments["weight"]):
                return {}, 0  # The rows that are looked up are far fewer than the table's.
            own = {self.exponents[n] for n in given if not self._is_foldable(n)}
            exponent = wanted if wanted is not None else own.pop() if len(own) == 1 else 0
            return dict.fromkeys(names, exponent), exponent
        if product := product_arguments(node):
            powers = {name: 1 for name in arguments if name.isdigit()} or product[0]
            return self._plan_product(arguments, powers, product[1], wanted)
        first = self.exponents[node.args[0]] if isinstance(node.args[0], fx.Node) else 0
        if (power := power_of(node)) is not None and float(first * power).is_integer():
            return {"self": first}, int(first * power)
        if is_norm(node):
            eps = with_defaults(node.target, arguments)["eps"]  # type: ignore[arg-type]
            eps = torch.finfo(torch.float32).eps if eps is None else eps
            arguments["eps"] = eps * 4.0**first
            after = (wanted or 0) if self._is_foldable(arguments.get("weight")) else 0
            return {"input": first, "weight": after, "bias": after}, after
        return {}, 0

    def _plan_product(
        self,
        arguments: dict[str, Any],
        powers: dict[str, int],
        term: str | None,
        wanted: int | None,
    ) -> tuple[dict[str, int], int]:
        asked = {
            name: sum(self.exponents[n] for n in _nodes_in(arguments[name])) for name in powers
        }
        natural = sum(asked[name] * power for name, power in powers.items())
        weights = [name for name in powers if self._is_foldable(arguments[name])]
        numbers = [name for name in powers if isinstance(arguments[name], int | float)]
        tensors = [name for name in powers if any(map(_is_float, _nodes_in(arguments[name])))]
        result = wanted if wanted is not None else 0 if weights else natural
        # Before the product, since the product is what would overflow.
        name = (weights or numbers or tensors)[0]
        asked[name] += (result - natural) * powers[name]
        return asked | ({term: result} if term else {}), result

    def _is_foldable(self, argument: Any) -> bool:
        return isinstance(argument, fx.Node) and self._stored_source(argument) in self.foldable

    def _stored_source(self, node: fx.Node) -> fx.Node:
        """Looks through the transposes and reshapes that only one op reads."""
        while len(node.users) == 1 and node not in self.wanted and _is_view(node):
            node = node.all_input_nodes[0]
        return node

    def _at(self, value: Any, exponent: int, before: fx.Node) -> Any:
        """An argument, with that exponent."""
        if isinstance(value, list | tuple):
            return [self._at(item, exponent, before) for item in value]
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


def _nodes_in(argument: Any) -> list[fx.Node]:
    return [leaf for leaf in tree_leaves(argument) if isinstance(leaf, fx.Node)]


def _is_view(node: fx.Node) -> bool:
    op = op_of(node)
    return op is not None and op.is_view and alike_arguments(node) is not None


def _is_float(node: fx.Node) -> bool:
    """Whether its result, or the first of its results, is float32."""
    first = next(iter(tree_leaves(node.meta.get("val"))), None)
    return getattr(first, "dtype", None) == torch.float32
