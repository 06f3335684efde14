"""Finds the regions through which a factor passes unchanged, and that outgrow half."""

import collections
import math
from dataclasses import dataclass

from ..rules.mask_values import LARGEST_REAL
from .hazards.facts import Facts
from .hazards.masks import attention_masks
from .view.kinds import Kind, Role
from .view.ops import Op, reachable


@dataclass(frozen=True)
class Region:
    """Ops whose results are all to be multiplied by ``2 ** exponent``."""

    members: list[Op]
    exponent: int


def find_regions(facts: Facts) -> list[Region]:
    """Finds the regions that are worth scaling.

    Several layers feed one, as they do a residual stream, or it keeps a layer in float32.
    """
    ops = [op for op in facts.view.main if _is_computed(op)]
    large = [op for op in ops if facts.largest(op) > facts.highest]
    if not large:
        return []
    neighbours = collections.defaultdict(list)
    for op in ops:
        for operand in filter(_is_computed, _with_the_same_factor(facts, op)):
            neighbours[op].append(operand)
            neighbours[operand].append(op)

    order = {op: position for position, op in enumerate(ops)}
    masks = {op for op, _ in attention_masks(facts)}
    regions, seen = [], set[Op]()
    for start in (op for op in large if op not in seen):
        members = sorted(reachable([start], neighbours.__getitem__), key=order.__getitem__)
        seen.update(members)
        largest = max(map(facts.largest, members))
        layers = list(filter(_is_layer, members))
        is_worth_it = len(layers) > 1 or (layers and _pins_a_layer(facts, members))
        # Scaling a mask into range would leave nothing of the rest.
        if is_worth_it and largest < LARGEST_REAL and masks.isdisjoint(members):
            weights = (weight for layer in layers for weight in layer.weights)
            exposure = max(largest, *map(facts.exposure, weights), 0)
            regions.append(Region(members, -math.ceil(math.log2(exposure / facts.highest))))
    return regions


def _is_computed(op: Op) -> bool:
    return op.is_float and op.kind not in Kind.SOURCE and not op.is_stored


def _is_layer(op: Op) -> bool:
    return op.can_be_half and op.is_layer


def _pins_a_layer(facts: Facts, members: list[Op]) -> bool:
    large = (op for op in members if facts.largest(op) > facts.highest)
    return any(_is_layer(near) for op in large for near in (op, *op.users))


def _with_the_same_factor(facts: Facts, op: Op) -> list[Op]:
    if op.kind in Kind.KEEPS_A_FACTOR or op.power == 1:
        return op.data
    if op.kind not in Kind.MULTIPLY | Kind.DIVIDE | Kind.PRODUCT:
        return []
    factors = op.given_as(Role.DATA, Role.WEIGHT)
    if not factors or any(factor.source.kind in Kind.STORED for factor in factors):
        return []  # Its weight takes any factor.
    # Of two activations the larger carries it, and only if the product needs that.
    is_needed = len(factors) == 1 or facts.largest(op) > facts.highest
    is_distinct = len(set(factors)) == len(factors)
    return [max(factors, key=facts.largest)] if is_needed and is_distinct else []
