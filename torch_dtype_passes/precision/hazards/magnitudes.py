"""Values and constants that are outside the range of half, or near its limits."""

import math
from collections.abc import Iterator

import torch

from ..view.formulas import feeds_a_softmax
from ..view.kinds import Kind, Role
from ..view.ops import Op
from . import hazard
from .facts import HEADROOM, Facts


def _values_of(op: Op) -> list[Op]:
    masks = op.given_as(Role.MASK)  # Attention narrows its mask by itself.
    return [op, *(operand for operand in op.inputs if operand not in masks)]


def _biases_of_a_product(op: Op) -> list[Op]:
    if op.kind is Kind.PRODUCT:
        return [bias for bias in op.given_as(Role.BIAS) if bias.is_stored]
    follows_one = op.kind is Kind.ADD and any(x.kind is Kind.PRODUCT for x in op.data)
    return op.weights if follows_one else []


@hazard(rank=10)
def too_large(facts: Facts) -> Iterator[tuple[Op, str]]:
    for op in facts.view.candidates:
        values = (value for value in _values_of(op) if value not in facts.unmeasured)
        large = [value for value in values if facts.largest(value) > facts.highest]
        if op in facts.masks.applying:
            large = [value for value in large if value not in facts.masks.carriers]
        if any(facts.exposure(value) > facts.highest for value in large):
            size = max(map(facts.largest, large))
            are_scores = op.kind is Kind.PRODUCT and not op.weights and feeds_a_softmax(op)
            what = "attention scores" if are_scores and large == [op] else "values"
            yield op, f"{what} reach {size:.2g}, too near the limit of {facts.name}"
        elif (size := facts.ranges.scores.get(op, 0.0)) > facts.highest:
            yield op, f"attention scores reach {size:.2g}, too near the limit of {facts.name}"


@hazard(rank=11)
def too_small(facts: Facts) -> Iterator[tuple[Op, str]]:
    for op in (op for op in facts.view.candidates if op not in facts.rescaled):
        # A product has rounded away more than such a bias adds.
        biases = _biases_of_a_product(op)
        values = (value for value in _values_of(op) if value not in biases)
        if any(0 < size < facts.lowest * HEADROOM for size in map(facts.largest, values)):
            yield op, f"values are too small for {facts.name}"


@hazard(rank=12)
def unsafe_inside(facts: Facts) -> Iterator[tuple[Op, str]]:
    for op in facts.view.candidates:
        if op.unsafe and (op.unsafe != "overflow" or facts.half == torch.float16):
            yield op, f"its intermediates are not safe in {facts.name}"


@hazard(rank=13)
def extreme_constants(facts: Facts) -> Iterator[tuple[Op, str]]:
    for op in facts.view.candidates:
        for number in op.constants:
            if facts.highest < number < math.inf and op not in facts.masks.applying:
                yield op, f"a constant is too large for {facts.name}"
            elif 0 < number < facts.lowest:
                yield op, f"a constant is too small for {facts.name}"
