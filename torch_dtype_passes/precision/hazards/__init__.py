"""The nodes that must stay in float32 whatever the error on the samples says, and why."""

from collections.abc import Callable, Iterable

from torch import fx

from . import epsilons, magnitudes, masks, phases, positions, unsampled
from .scene import Scene

Hazard = Callable[[Scene], Iterable[tuple[fx.Node, str]]]

# A node gets the reason of the first that names it.
HAZARDS: tuple[Hazard, ...] = (
    magnitudes.too_large,
    magnitudes.too_small,
    magnitudes.unsafe_inside,
    magnitudes.extreme_constants,
    masks.attention_masks,
    epsilons.epsilon_formulas,
    positions.positions_and_sizes,
    phases.arguments_of_periodic_functions,
    unsampled.sums_over_dynamic_axes,
    unsampled.branches_not_taken,
)


def find_hazards(scene: Scene) -> dict[fx.Node, str]:
    kept: dict[fx.Node, str] = {}
    for node, why in (found for hazard in HAZARDS for found in hazard(scene)):
        if node in scene.candidates:
            kept.setdefault(node, why)
    return kept
