"""Makes a plan: hazards, scales and the search, until the exported graph meets the tolerance."""

import math
import warnings
from collections.abc import Collection
from typing import Any

import torch

from ..errors import DtypeError
from ..rules.lattice import dtype_name
from .engine import Attempt, Engine
from .hazards import find_hazards
from .hazards.phases import long_running_sums
from .search import FOR_THE_TOLERANCE, Search
from .sensitivity import SimulatedPredictor
from .unseen.streams import Stream
from .unseen.trials import MadeInputTrials
from .view.ops import Op

# The simulation rounds where the ONNX graph does, but not bit for bit, so it aims a little lower.
_AIM = 0.85
_SHARE_OF_WEIGHTS = 0.9  # Of that aim, what the rounding of the weights alone may take.
_MOST_TIGHTENINGS = 2
_UNSEEN = 2  # An input unlike the samples may have this many times the tolerance.
# A metric's tolerance says nothing of the default error, by which made inputs are judged.
_UNDER_A_METRIC = 5e-2


def lower_by_search(engine: Engine, may_rescale: bool) -> Any:
    scales = list(engine.analysis.find_scales())
    would_scale = () if may_rescale else engine.analysis.describe(scales)
    if may_rescale and scales and not engine.rescale(scales):
        warnings.warn("Rescaling would change the outputs, and is left out.", stacklevel=3)

    analysis, source, options = engine.analysis, engine.source, engine.options
    groups, goal, pins = analysis.groups, _AIM * options.tolerance, engine.pinned()
    analysis.measurements.add_other_branches(engine.calibration[0].feeds)
    limit = _UNDER_A_METRIC if options.metric else options.tolerance
    stream = Stream(analysis, engine.calibration, limit)
    trials = MadeInputTrials(analysis, engine.calibration, _UNSEEN * limit, stream.state)
    pinned = {group: pins[groups.ids[group]] for group in analysis.groups_named(pins)}
    fixed = analysis.by_group(find_hazards(analysis.facts)) | pinned
    # A file's right answer is the one that its own float32 sums give.
    sums = {source.ids[op]: None for op in long_running_sums(analysis.facts) if source.has_eager}
    half_weights: set[Op] = set()
    if source.backend.half_sums and options.half == torch.float16:
        # Where the target accumulates in half, many layers need float32 but their weights do not.
        half_weights = _layers_with_half_weights(engine, pinned, _SHARE_OF_WEIGHTS * goal)
    predictor = SimulatedPredictor(analysis, engine.calibration, half_weights=half_weights)
    # Half weights are a gain even if nothing runs in half.
    may_give_up = source.is_repair or bool(half_weights)
    search = Search(groups, fixed, predictor, options.progress, may_give_up)

    def attempt() -> Attempt:
        kept = {groups.ids[group]: why for group, why in search.kept.items()} | pins
        layers = {groups.ids[group] for group in half_weights}
        return engine.attempt(engine.plan_of(source.with_nodeless_ops(kept), sums, layers))

    def holds_beyond_the_samples(attempt: Attempt) -> bool:
        trials.usual_error = 0.0 if options.metric else attempt.error
        options.progress.step("Trying inputs that are unlike the samples")
        for judge in (trials, stream):
            if faults := judge.faults(predictor, search.lowered):
                search.keep_in_float32(faults)
                fixed.update(faults)
                return False
        return True

    def finish(attempt: Attempt) -> Any:
        results, tried = (*trials.results, *stream.results), tuple(sorted(search.tried))
        return engine.finish(attempt, would_scale=would_scale, trials=results, tried=tried)

    latest, checked = None, None
    if not source.backend.half_sums and options.runner is None:
        # Most models need no search, and then the check is the only run in half.
        latest, checked = attempt(), search.lowered
        if latest.error <= goal and holds_beyond_the_samples(latest):
            return finish(latest)
    if analysis.facts.ranges.fully_masked & analysis.applying_masks:
        # In half such a row attends otherwise, and the samples count that as an error.
        masking = analysis.by_group((op, FOR_THE_TOLERANCE) for op in analysis.applying_masks)
        search = Search(groups, masking | fixed, predictor, options.progress, may_give_up)
    _reach(search, goal, engine)
    # Where a few elements decide the error, a search can end on a choice that suits just these.
    for _ in range(_MOST_TIGHTENINGS if FOR_THE_TOLERANCE in search.kept.values() else 0):
        if options.metric or not trials.fits_only_the_samples(predictor, search.lowered, limit):
            break
        search.reach(goal := goal / 2)
    while True:
        if latest is None or search.lowered != checked:
            latest = None  # Its weights go before the next attempt's are made.
            latest, checked = attempt(), search.lowered
        if latest.error <= options.tolerance:
            if holds_beyond_the_samples(latest):
                return finish(latest)
        elif not search.undo_narrowing():
            if not search.widen(0.1):
                raise _failure(latest.error, engine)
            goal = min(goal, search.error) * max(_AIM * options.tolerance / latest.error, 0.5)
            _reach(search, goal, engine)


def lower_only_the_weights(engine: Engine) -> Any:
    analysis, pins = engine.analysis, engine.pinned()
    goal, pinned = _AIM * engine.options.tolerance, analysis.groups_named(pins)
    layers = {analysis.groups.ids[op] for op in _layers_with_half_weights(engine, pinned, goal)}
    kept = dict.fromkeys(engine.source.candidates, "only the weights were to be lowered") | pins
    attempt = engine.attempt(engine.plan_of(kept, (), layers))
    if attempt.error > engine.options.tolerance:
        raise _failure(attempt.error, engine)
    return engine.finish(attempt)


def _layers_with_half_weights(engine: Engine, pinned: Collection[Op], goal: float) -> set[Op]:
    """Chooses the layers whose weights are stored in half, whatever dtype they run in."""
    analysis, options = engine.analysis, engine.options

    def may_round(group: Op) -> bool:
        tables = (table for op in analysis.groups.members[group] for table in op.learned_tables)
        largest = max(map(analysis.facts.largest, tables), default=math.inf)
        return group not in pinned and largest < torch.finfo(options.half).max

    others = {group: "" for group in analysis.groups.candidates if not may_round(group)}
    predictor = SimulatedPredictor(analysis, engine.calibration, only_weights=True)
    search = Search(analysis.groups, others, predictor, options.progress, True)
    search.reach(goal)
    if search.error > goal:
        return set()
    search.narrow_again(goal)
    return search.lowered


def _reach(search: Search, goal: float, engine: Engine) -> None:
    search.reach(goal)
    if search.error > engine.options.tolerance:
        raise _failure(search.best, engine)
    if search.error <= goal:
        search.narrow_again(goal)


def _failure(best: float, engine: Engine) -> DtypeError:
    options, source = engine.options, engine.source
    wider = "make the inputs and outputs float32" if source.is_repair else "leave out lower_io"
    advice = "Raise the tolerance" + f", or {wider}" * any(map(any, source.half_io))
    advice += ", or try float16" * (options.half == torch.bfloat16)
    return DtypeError(
        f"lower_precision cannot meet the tolerance {options.tolerance:g} in "
        f"{dtype_name(options.half)}: the best error reached was {best:.3g}, with nearly "
        f"everything in float32. {advice}."
    )
