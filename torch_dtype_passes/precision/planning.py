"""Makes a plan: hazards, scales and the search, until the exported graph meets the tolerance."""

import math
import warnings
from collections.abc import Collection
from typing import Any

import torch

from ..errors import DtypeError
from ..origin import Origin
from ..precision_plan import PlannedScale
from ..rules.lattice import name_of
from .hazards import find_hazards
from .options import Options
from .scale_regions import find_regions
from .search import Search
from .view.ops import Op
from .workspace import Workspace

# The simulation rounds where the ONNX graph does, but not bit for bit, so it aims a little lower.
_AIM = 0.85
_SHARE_OF_WEIGHTS = 0.9  # Of that aim, what the rounding of the weights alone may take.


def lower_by_search(space: Workspace, may_rescale: bool) -> Any:
    options, keys = space.options, space.facts.view.keys
    found = find_regions(space.facts)
    scales = [
        PlannedScale(region.exponent, tuple(map(keys.__getitem__, region.members)))
        for region in found
    ]
    would_scale = () if may_rescale else space.describe(scales)
    if not may_rescale:
        scales = []
    elif scales and not space.rescale(scales):
        warnings.warn("Rescaling would change the outputs, and is left out.", stacklevel=3)
        scales = []

    facts, tolerance = space.facts, options.tolerance
    pinned = space.pinned()
    fixed, sums = find_hazards(facts) | pinned, space.long_running_sums()
    goal = _AIM * tolerance
    half_weights = _layers_with_half_weights(space, pinned, goal)
    # Half weights are a gain even if nothing runs in half.
    may_give_up = options.is_repair or bool(half_weights)
    search = Search(facts.view, fixed, space.predictor(half_weights), options.progress, may_give_up)
    checked = None
    if not options.backend.half_sums and options.runner is None:
        # Most models need no search, and then the check is the only run in half.
        attempt = space.attempt(space.plan_of(search.kept, scales, sums, half_weights))
        if attempt.error is not None and attempt.error <= goal:
            return space.finish(attempt, attempt.error, would_scale)
        checked = search.lowered
    _reach(search, goal, options)
    while True:
        if search.lowered != checked:
            attempt = space.attempt(space.plan_of(search.kept, scales, sums, half_weights))
            checked = search.lowered
        error = search.error if attempt.error is None else attempt.error
        if attempt.check is None or error <= tolerance:
            return space.finish(attempt, error, would_scale)
        if error > 2 * search.error and (blamed := _cheap_ops_at(attempt.check.culprit(), search)):
            search.keep(blamed, "its ONNX form rounds too often for the tolerance")
            _reach(search, goal, options)
        elif not search.undo_narrowing():
            if not search.widen(0.1):
                raise _failure(error, options)
            goal = min(goal, search.error) * max(_AIM * tolerance / error, 0.5)
            _reach(search, goal, options)


def _layers_with_half_weights(space: Workspace, pinned: Collection[Op], goal: float) -> set[Op]:
    """Where the target sums in half, many a layer must run in float32. Its weights need not."""
    facts, options = space.facts, space.options
    if not options.backend.half_sums or options.half != torch.float16:
        return set()

    def may_round(op: Op) -> bool:
        sizes = [facts.largest(weight) for weight in op.learned_tables]
        return op not in pinned and max(sizes, default=math.inf) < torch.finfo(options.half).max

    others = {op: "" for op in facts.view.candidates if not may_round(op)}
    search = Search(facts.view, others, space.predictor_of_weights(), options.progress, True)
    goal *= _SHARE_OF_WEIGHTS
    search.reach(goal)
    if search.error > goal:
        return set()
    search.narrow_again(goal)
    return search.lowered


def _reach(search: Search, goal: float, options: Options) -> None:
    search.reach(goal)
    if search.error > options.tolerance:
        raise _failure(search.best, options)
    if search.error <= goal:
        search.narrow_again(goal)


def _cheap_ops_at(place: Origin | None, search: Search) -> list[Op]:
    """Those in half on the line where the real graph goes wrong, and the simulation not."""
    line = place and (place.module, place.source)
    cheap = (op for op in search.lowered if not op.is_layer)
    return [op for op in cheap if (op.origin.module, op.origin.source) == line]


def _failure(best: float, options: Options) -> DtypeError:
    ends = "make the inputs and outputs float32" if options.is_repair else "leave out lower_io"
    advice = "Raise the tolerance" + f", or {ends}" * options.has_half_ends
    advice += ", or try float16" * (options.half == torch.bfloat16)
    return DtypeError(
        f"lower_precision cannot meet the tolerance {options.tolerance:g} in "
        f"{name_of(options.half)}: the best error reached was {best:.3g}, with nearly everything "
        f"in float32. {advice}."
    )
