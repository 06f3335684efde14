"""Grows the float32 regions wherever that saves casts."""

import operator
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import fx

from ..fx.nodes import all_nodes, dtype_of
from ..fx.program_draft import ProgramDraft
from ..rules.schemas import aten
from .candidates import Candidate


def absorb_islands(
    draft: ProgramDraft, candidates: Mapping[fx.Node, Candidate], lowered: set[fx.Node]
) -> set[fx.Node]:
    """``lowered`` without the cheap nodes whose casts would cost more than half saves."""
    lowered = set(lowered)
    if not any(candidates[node].is_anchor for node in lowered):
        return lowered

    # Counted once and kept up to date, since one value can have thousands of users.
    readers: Counter[fx.Node] = Counter()
    in_half: Counter[fx.Node] = Counter()
    for node in all_nodes(draft.root):
        if node.target is not aten.sym_size.int:  # A size is read in any dtype.
            readers.update(node.all_input_nodes)
            in_half.update(node.all_input_nodes if node in lowered else ())

    def needs_cast(value: fx.Node) -> bool:
        if dtype_of(value) != torch.float32:
            return False
        if draft.weight(value) is not None:  # It is stored in the dtype that its readers want.
            return 0 < in_half[value] < readers[value]
        return in_half[value] != (readers[value] if _producer(value) in lowered else 0)

    def absorb_if_cheaper(group: Collection[fx.Node]) -> None:
        operands = [value for node in group for value in node.all_input_nodes]
        values = {*operands, *(value for node in group for value in _results(node))}
        before = sum(map(needs_cast, values))
        lowered.difference_update(group)
        in_half.subtract(operands)
        if sum(map(needs_cast, values)) >= before:
            lowered.update(group)
            in_half.update(operands)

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
