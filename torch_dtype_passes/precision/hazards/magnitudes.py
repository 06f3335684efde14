"""Values and constants that are outside the range of half, or near its ends."""

import math
from collections.abc import Iterator

import torch
from torch import fx

from ..ranges import ATTENTION
from .scene import HEADROOM, Scene


def _values_of(node: fx.Node) -> list[fx.Node]:
    return [node, *(node.all_input_nodes[:3] if node.target is ATTENTION else node.all_input_nodes)]


def too_large(scene: Scene) -> Iterator[tuple[fx.Node, str]]:
    for node in scene.candidates:
        large = [value for value in _values_of(node) if scene.largest(value) > scene.highest]
        if any(scene.exposure(value) > scene.highest for value in large):
            size = max(map(scene.largest, large))
            yield node, f"values reach {size:.2g}, too near the limit of {scene.name}"
        elif (size := scene.ranges.scores.get(node, 0.0)) > scene.highest:
            yield node, f"attention scores reach {size:.2g}, too near the limit of {scene.name}"


def too_small(scene: Scene) -> Iterator[tuple[fx.Node, str]]:
    for node in (node for node in scene.candidates if node not in scene.rescaled):
        if any(0 < size < scene.lowest * HEADROOM for size in map(scene.largest, _values_of(node))):
            yield node, f"values are too small for {scene.name}"


def unsafe_inside(scene: Scene) -> Iterator[tuple[fx.Node, str]]:
    for node, candidate in scene.candidates.items():
        hazard = candidate.plan.rule.hazard
        if hazard and (hazard != "overflow" or scene.half == torch.float16):
            yield node, f"its intermediates are not safe in {scene.name}"


def extreme_constants(scene: Scene) -> Iterator[tuple[fx.Node, str]]:
    for node in scene.candidates:
        for number in scene.constants_of(node):
            if scene.highest < number < math.inf:
                yield node, f"a constant is too large for {scene.name}"
            elif 0 < number < scene.lowest:
                yield node, f"a constant is too small for {scene.name}"
