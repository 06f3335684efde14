"""Grows the float32 regions wherever that saves casts."""

import operator
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import fx

from ...nodes import dtype_of
from ..draft import Draft
from .candidates import Candidate


def absorb_islands(
    draft: Draft, candidates: Mapping[fx.Node, Candidate], lowered: set[fx.Node]
) -> set[fx.Node]:
    """``lowered`` without the cheap nodes whose casts would cost more than half saves."""
    lowered = set(lowered)
    if not any(candidates[node].is_anchor for node in lowered):
        return lowered

    def absorb_if_cheaper(group: Collection[fx.Node]) -> None:
        values = {value for node in group for value in (*_results(node), *node.all_input_nodes)}
        before = sum(_needs_cast(draft, value, lowered) for value in values)
        lowered.difference_update(group)
        if sum(_needs_cast(draft, value, lowered) for value in values) >= before:
            lowered.update(group)

    for island in list(_islands([node for node in candidates if node in lowered], lowered)):
        if not any(candidates[node].is_anchor for node in island):
            absorb_if_cheaper(island)
    for node in (*candidates, *reversed(list(candidates))):
        if node in lowered and not candidates[node].is_anchor:
            absorb_if_cheaper([node])
    return lowered


def _producer(value: fx.Node) -> fx.Node:
    return value.all_input_nodes[0] if value.target is operator.getitem else value


def _results(node: fx.Node) -> list[fx.Node]:
    return [node] if dtype_of(node) else list(node.users)


def _needs_cast(draft: Draft, value: fx.Node, lowered: set[fx.Node]) -> bool:
    if dtype_of(value) != torch.float32:
        return False
    # A size is read in any dtype, and a weight is stored in the one its users want.
    wanted = {user in lowered for user in value.users if "sym_size" not in str(user.target)}
    return (
        len(wanted if draft.weight(value) is not None else wanted | {_producer(value) in lowered})
        > 1
    )


def _islands(nodes: list[fx.Node], lowered: set[fx.Node]) -> Iterator[set[fx.Node]]:
    """The groups of half nodes that float values connect."""
    seen: set[fx.Node] = set()
    for start in nodes:
        island, pending = set(), [start]
        while pending:
            node = pending.pop()
            if node in lowered and node not in seen:
                seen.add(node)
                island.add(node)
                pending += (
                    _producer(v) for v in node.all_input_nodes if dtype_of(v) == torch.float32
                )
                pending += (
                    u for v in _results(node) if dtype_of(v) == torch.float32 for u in v.users
                )
        if island:
            yield island
