"""Makes a plan: hazards, scales and the search, until the exported graph meets the tolerance."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..errors import DtypeError, warn
from ..formats.plan import OpId, PrecisionPlan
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
        warn("Rescaling would change the outputs, and is left out.")
    planner = _Planner(engine, engine.pinned())
    attempt = planner.without_a_search() or planner.by_search()
    return engine.finish(attempt, would_scale=would_scale, **planner.findings)


class _Planner:
    """Widens ops until a plan holds on the samples, on made inputs and over a stream."""

    def __init__(self, engine: Engine, pins: dict[OpId, str]) -> None:
        analysis, calibration, options = engine.analysis, engine.calibration, engine.options
        self._engine, self._options, self._pins = engine, options, pins
        self._goal = _AIM * options.tolerance
        self._limit = _UNDER_A_METRIC if options.metric else options.tolerance
        analysis.measurements.add_other_branches(calibration[0].feeds)
        pinned = {group: pins[analysis.groups.ids[group]] for group in analysis.groups_named(pins)}
        self._half_weights: set[Op] = set()
        if engine.source.backend.half_sums and options.half == torch.float16:
            # Where the target accumulates in half, many layers need float32, but not their weights.
            goal = _SHARE_OF_WEIGHTS * self._goal
            self._half_weights = _layers_with_half_weights(engine, pinned, goal)
        self._predictor = SimulatedPredictor(analysis, calibration, half_weights=self._half_weights)
        self._stream = Stream(analysis, calibration, self._predictor.simulation, self._limit)
        # The trials come before the hazards, since a longer input shows which sums grow.
        self._trials = MadeInputTrials(
            analysis, calibration, self._predictor, _UNSEEN * self._limit, self._stream.state
        )
        self._fixed = analysis.by_group(find_hazards(analysis.facts)) | pinned
        self._search = self._new_search(self._fixed)
        # A file's right answer is the one that its own float32 sums give.
        self._sums = list(long_running_sums(analysis.facts)) if engine.source.has_eager else []
        self._latest: tuple[set[Op], Attempt] | None = None

    @property
    def findings(self) -> dict[str, Any]:
        """The fields of the lowering's record that only a search has."""
        trials = *self._trials.results, *self._stream.results
        return {"trials": trials, "tried": tuple(sorted(self._search.tried))}

    def without_a_search(self) -> Attempt | None:
        """Most models need no search, and then the check is the only run in half."""
        if self._engine.source.backend.half_sums or self._options.runner is not None:
            return None
        return self._accepted(self._goal)

    def by_search(self) -> Attempt:
        analysis, tolerance = self._engine.analysis, self._options.tolerance
        if analysis.facts.ranges.fully_masked & analysis.applying_masks:
            # In half such a row attends otherwise, and the samples count that as an error.
            masking = analysis.by_group((op, FOR_THE_TOLERANCE) for op in analysis.applying_masks)
            self._search = self._new_search(masking | self._fixed)
        search, goal = self._search, self._goal
        _reach(search, goal, self._engine)
        # Where a few elements decide the error, a search can end on a choice that suits just these.
        may_overfit = FOR_THE_TOLERANCE in search.kept.values() and not self._options.metric
        for _ in range(_MOST_TIGHTENINGS if may_overfit else 0):
            if not self._trials.fits_only_the_samples(search.lowered, self._limit):
                break
            search.reach(goal := goal / 2)
        while True:
            error = self._attempt().error
            if accepted := self._accepted(tolerance):
                return accepted
            if not error <= tolerance and not search.undo_narrowing():
                if not search.widen(0.1):
                    raise _failure(error, self._engine)
                goal = min(goal, search.error) * max(_AIM * tolerance / error, 0.5)
                _reach(search, goal, self._engine)

    def _accepted(self, limit: float) -> Attempt | None:
        attempt = self._attempt()
        return attempt if attempt.error <= limit and self._holds_beyond(attempt) else None

    def _new_search(self, fixed: Mapping[Op, str]) -> Search:
        # Half weights are a gain even if nothing runs in half.
        may_give_up = self._engine.source.is_repair or bool(self._half_weights)
        groups = self._engine.analysis.groups
        return Search(groups, fixed, self._predictor, self._options.progress, may_give_up)

    def _attempt(self) -> Attempt:
        """Carries out the search's present choice, unless that was the last one."""
        if self._latest is None or self._latest[0] != self._search.lowered:
            self._latest = None  # Its weights go before the next attempt's are made.
            attempt = self._engine.attempt(self._plan(), is_searched=True)
            self._latest = self._search.lowered, attempt
        return self._latest[1]

    def _plan(self) -> PrecisionPlan:
        engine, source, ids = self._engine, self._engine.source, self._engine.analysis.groups.ids
        kept = {ids[group]: why for group, why in self._search.kept.items()} | self._pins
        return engine.plan_of(
            source.with_nodeless_ops(kept),
            dict.fromkeys(source.ids[op] for op in self._sums),
            {ids[group] for group in self._half_weights},
        )

    def _holds_beyond(self, attempt: Attempt) -> bool:
        """Tries made inputs and a stream. What breaks down there is widened for the next plan."""
        self._options.progress.step("Trying inputs that are unlike the samples")
        lowered, usual_error = self._search.lowered, 0.0 if self._options.metric else attempt.error
        if faults := self._trials.faults(lowered, usual_error) or self._stream.faults(lowered):
            self._search.keep_in_float32(faults)
            self._fixed |= faults
        return not faults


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
