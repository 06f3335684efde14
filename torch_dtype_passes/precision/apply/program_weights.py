"""Stored tensors: which are tied, and which can be stored in half."""

import collections
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx

from ...compat.trees import tree_leaves
from ...fx.nodes import dtype_of, label_of, subgraphs
from ...fx.program_draft import ProgramDraft
from ...fx.rewriter import Rewriter
from ...rules.lattice import FLOATS


def identity_of(weight: torch.Tensor) -> object:
    """Returns a key that is the same for tied weights."""
    return weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


def like_weight(weight: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    if isinstance(weight, torch.nn.Parameter):
        return torch.nn.Parameter(data.detach(), requires_grad=weight.requires_grad)
    return data.detach()


def tied_groups(draft: ProgramDraft) -> list[dict[fx.Node, torch.Tensor]]:
    """Returns the float32 weights that the program only reads.

    A group is one tensor under its names.
    """
    groups: dict[object, dict[fx.Node, torch.Tensor]] = collections.defaultdict(dict)
    for node in draft.inputs:
        if dtype_of(node) == torch.float32 and (weight := draft.read_only_weight(node)) is not None:
            groups[identity_of(weight)][node] = weight
    return list(groups.values())


def replace_group(draft: ProgramDraft, group: dict[fx.Node, torch.Tensor], data: Any) -> None:
    forms = {type(weight): like_weight(weight, data) for weight in group.values()}
    for node, weight in group.items():
        draft.set_weight(node, forms[type(weight)])


def store_weights_in_half(
    draft: ProgramDraft, half: torch.dtype, if_exact: bool = False, also: Collection[fx.Node] = ()
) -> None:
    """Converts each weight that is only ever cast to half. Tied weights go all or none.

    So are those in ``also``, and with ``if_exact`` any that half holds exactly, as a half model's.
    """
    rewriters = {module.graph: Rewriter(draft, module.graph) for module in draft.modules()}
    for group in tied_groups(draft):
        names = [name for node in group for name in _names_of(draft.root, node)]
        readers = [(name, user) for name, passed in names for user in name.users.keys() - passed]
        others = [
            (name, user)
            for name, user in readers
            if label_of(user) != "precision" or dtype_of(user) != half
        ]
        weight = next(iter(group.values())).detach()
        may_round = all(node in also or not node.users for node in group)
        stays = others and not (may_round or (if_exact and torch.equal(weight.to(half), weight)))
        if not readers or stays:
            continue
        replace_group(draft, group, weight.to(half))
        for name, _ in names:
            rewriters[name.graph].retype(name, [half])
        for name, user in sorted(readers, key=lambda reader: reader[1].name):
            rewriter = rewriters[name.graph]
            if (name, user) in others:
                wide = rewriter.new_cast(name, torch.float32, "precision", user)
                user.replace_input_with(name, wide)
            else:
                rewriter.replace(user, name)


def _names_of(module: Any, node: fx.Node) -> Iterator[tuple[fx.Node, set[fx.Node]]]:
    """Yields the node and the subgraph inputs that it becomes, with the ops that pass each on."""
    passed = set()
    for user in node.users:
        bodies, fixed = subgraphs(module, user), user.args[-1] if user.args else None
        # What a loop does not carry, and all that a branch takes, is in the last argument.
        if bodies and isinstance(fixed, tuple | list) and tree_leaves(user.args).count(node) == 1:
            for position in (i - len(fixed) for i, value in enumerate(fixed) if value is node):
                passed.add(user)
                for body in bodies:
                    yield from _names_of(body, body.graph.find_nodes(op="placeholder")[position])
    yield node, passed


def share_in_half(draft: ProgramDraft, half: torch.dtype) -> float:
    """Returns the share of half among the bytes of the float weights that the graph reads."""
    read = (node for node in draft.inputs if node.users)
    weights = (weight for node in read if (weight := draft.weight(node)) is not None)
    floats = {identity_of(weight): weight for weight in weights if weight.dtype in FLOATS}.values()
    total = sum(weight.nbytes for weight in floats)
    return sum(weight.nbytes for weight in floats if weight.dtype == half) / total if total else 1.0
