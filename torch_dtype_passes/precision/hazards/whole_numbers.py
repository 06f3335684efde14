"""Class numbers, ids and offsets that are held in a float, and what they are joined with.

float16 counts to 2,048 and bfloat16 to 256. Beyond that a label is off by one, which no relative
error shows.
"""

from collections.abc import Iterator

import torch

from ..view.kinds import Holds, Kind
from ..view.ops import Op, reachable
from . import hazard
from .facts import HEADROOM, Facts

_CARRIERS = Kind.MOVE | Kind.JOIN | Kind.CAST
_OFFSETS = Kind.ADD | Kind.MULTIPLY | Kind.CLAMP | Kind.ROUND | Kind.SIGN


@hazard(rank=45)
def whole_numbers(facts: Facts) -> Iterator[tuple[Op, str]]:
    limit, ops = 2 / torch.finfo(facts.half).eps, facts.view.ops
    ranks = (op for op in ops if op.kind is Kind.RANK)
    long = [op for op in ranks if any(isinstance(n, str) or n > limit for n in op.reduced)]
    positions = set(reachable(long, lambda op: [u for u in op.users if u.holds is Holds.INTEGER]))
    masks = set(
        reachable(facts.masks.applying, lambda op: facts.masks.carriers.intersection(op.inputs))
    )

    def is_uncountable(op: Op) -> bool:
        if op.kind is Kind.CAST and op.is_float and not positions.isdisjoint(op.data):
            return op.data[0].holds is Holds.INTEGER or op.data[0].kind is Kind.RANK
        is_a_start = op.kind in Kind.INPUT | Kind.CAST | Kind.ROUND | Kind.CONSTANT
        is_large = facts.largest(op) > limit / (1 if op.kind is Kind.CONSTANT else HEADROOM)
        return is_a_start and is_large and op in facts.ranges.whole and op not in masks

    # Once a number is mixed into what a layer reads, it is an activation like any other.
    for_layers = set(reachable((op for op in ops if op.is_layer), lambda op: op.inputs))

    def carriers(op: Op) -> list[Op]:
        readers = (user for user in op.users if user.is_float and op in user.data)
        return [
            u
            for u in readers
            if u.kind in _CARRIERS or (u.kind in _OFFSETS and u not in for_layers)
        ]

    for op in reachable(filter(is_uncountable, ops), carriers):
        joined = op.data if op.kind is Kind.JOIN else []
        for near in (op, *op.users, *joined):
            if near.kind not in Kind.CONTRACTION:
                yield near, f"it holds or joins whole numbers that {facts.name} cannot count"
