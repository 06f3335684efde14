"""Tries a choice of half ops on made inputs, and finds the ops at fault where it breaks down."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import onnx_ir as ir
import torch

from ...errors import DtypeError, InputError
from ...formats.lowering_record import Trial
from ...metrics.error import is_an_answer, share_of
from ...metrics.sketches import subsample
from ...onnx.graph.nodes import tensor_view
from ...runtime.interpreter import is_float32
from ...runtime.single_nodes import Run
from ..analysis import Analysis
from ..calibration import Calibration
from ..cast_costs import connected_regions
from ..measurements import Measurements
from ..ranges import largest_of
from ..search import halves_of, try_by_halves
from ..sensitivity import SimulatedPredictor
from ..view.kinds import Kind
from ..view.ops import Op
from .made_inputs import MadeInput, at_other_levels, longer, shifted, signals_in

_MOST_ELEMENTS = 1 << 26  # A sample with a larger value is not made longer, to bound the memory.
_ROUNDINGS_OF_A_FAULT = 8  # An op whose own error is this many roundings is at fault.
_GROSS = 5  # Beyond this many times the limit, any op but a layer may be at fault.
_MOST_RUNS = 12
_MANY = 0.01  # Of a value's elements. Any tensor has a few near zero.


class MadeInputTrials:
    """Holds the inputs that are made from the loudest sample, with their float32 answers.

    Args:
        limit: The error beyond which half has broken down.
        state: The positions of the inputs that the model feeds back, which stay as they are.
    """

    def __init__(
        self,
        analysis: Analysis,
        calibration: Calibration,
        predictor: SimulatedPredictor,
        limit: float,
        state: Collection[int],
    ) -> None:
        self._analysis, self._calibration, self._limit = analysis, calibration, limit
        self._reference, self._predictor = analysis.source.reference, predictor
        inputs = list(self._reference.model.graph.inputs)

        def signals(feeds: list[torch.Tensor]) -> set[int]:
            return signals_in(feeds, inputs).difference(state)

        self._feeds = max(
            (calibration[number].feeds for number in range(len(calibration))),
            key=lambda feeds: max((largest_of(feeds[i]) for i in signals(feeds)), default=0),
        )
        self._series = at_other_levels(self._feeds, signals(self._feeds))
        self._similar = list(shifted(self._feeds, inputs, signals(self._feeds)))
        self._value_of = {op: value for value, op in analysis.source.view.op_at.items()}
        self._answers: dict[str, list[torch.Tensor] | None] = {}
        self._out_of_range: dict[str, set[Op]] = collections.defaultdict(set)
        self._in_units = {op for unit in analysis.source.view.units for op in unit.ops}
        shapes = (s for v, s in analysis.measurements.shapes.items() if not v.is_initializer())
        if max(map(math.prod, shapes), default=0) <= _MOST_ELEMENTS:
            self._add_longer(list(longer(self._feeds, inputs)))
        self.results: list[Trial] = []

    def _add_longer(self, inputs: list[MadeInput]) -> None:
        """Also notes the sums that grow with the length, for the hazards."""
        source, short = self._analysis.source, self._analysis.measurements
        if inputs and len(self._calibration) > 1:
            (short := Measurements(source)).add(self._feeds, "a sample")
        for made in inputs:
            long = Measurements(source)
            if self._answer(made, functools.partial(long.add, what="a longer sample")):
                self._series.append([made])
                self._analysis.measurements.ranges.growing.update(short.sums_that_grow(long))

    def _answer(
        self, made: MadeInput, run: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None = None
    ) -> list[torch.Tensor] | None:
        """Returns None if the float32 graph refuses the input, or is not finite on it."""
        if made.description not in self._answers:
            self._answers[made.description] = None
            with contextlib.suppress(DtypeError, InputError):
                step = functools.partial(self._note_range, self._out_of_range[made.description])
                outputs = run(made.feeds) if run else self._reference.run(made.feeds, step)
                self._answers[made.description] = outputs if is_an_answer(outputs) else None
        return self._answers[made.description]

    def _error(self, made: MadeInput, lowered: set[Op]) -> float:
        got, want = self._predictor.simulation.outputs(lowered, made.feeds), self._answer(made)
        return self._calibration.error_between(got, want) if got and want else math.inf

    def fits_only_the_samples(self, lowered: set[Op], tolerance: float) -> bool:
        """Whether an input that resembles the samples misses the tolerance, by a finite error."""
        errors = (self._error(made, lowered) for made in filter(self._answer, self._similar))
        return any(tolerance < error < math.inf for error in errors)

    def faults(self, lowered: set[Op], usual_error: float) -> dict[Op, str]:
        """Returns the groups to widen, and why. If there are none, ``results`` are final.

        No layer is among them: half is for the layers, and such an input may never occur.
        About the ``usual_error``, which is that on the samples, is no sign of a fault.
        """
        found: dict[Op, str] = {}
        self.results = []
        # A fault may show only faintly on one input, and fully on one like it or in a stream.
        faint = min(max(self._limit / 4, 2 * usual_error), self._limit)
        for series in self._series:
            for made in filter(self._answer, series):
                error, widened = self._try(made, lowered - found.keys(), faint)
                why = f"half breaks down on an input that is {made.description}"
                found |= dict.fromkeys(widened, why)
                self.results.append(trial_of(made.description, error, self._limit))
                if error <= self._limit:
                    break
        return found

    def _try(self, made: MadeInput, lowered: set[Op], faint: float) -> tuple[float, set[Op]]:
        """Returns the error once the ops at fault are widened, and those ops."""

        def error_without(ops: Collection[Op]) -> float:
            return self._error(made, lowered.difference(ops))

        if (error := error_without(())) <= faint:
            return error, set()
        cheap = {op for op in lowered if not op.is_layer or self._is_a_filter_bank(op)}
        suspects = {near for op in self._out_of_range[made.description] for near in (op, *op.users)}
        suspects |= self._inexact(made, lowered) if error > self._limit else set()
        guesses = [cheap & suspects]
        guesses += [cheap] if error > _GROSS * self._limit else []
        cures = ((error_without(ops), ops) for ops in guesses if ops)
        for cured, ops in (cure for cure in cures if is_a_cure(error, cure[0], self._limit)):
            return self._fewest(ops, cured, error_without)
        return error, set()

    def _fewest(
        self, ops: set[Op], error: float, error_without: Callable[[Collection[Op]], float]
    ) -> tuple[float, set[Op]]:
        """Gives connected regions back to half, by halves, while the cure lasts."""
        regions, goal = list(connected_regions(self._analysis.groups, ops)), 1.5 * error

        def give_back(part: list[list[Op]]) -> bool:
            nonlocal ops, error
            if not (rest := ops.difference(*part)) or (without := error_without(rest)) > goal:
                return False
            ops, error = rest, without
            return True

        try_by_halves(halves_of(regions), give_back, _MOST_RUNS)
        return error, ops

    def _inexact(self, made: MadeInput, lowered: set[Op]) -> set[Op]:
        """Returns the ops that lose their digits on exact operands, and those that feed them."""
        own, _ = self._predictor.own_errors(made.feeds, lowered)
        most = _ROUNDINGS_OF_A_FAULT * torch.finfo(self._analysis.facts.half).eps
        return {near for op in lowered if own[op] > most**2 for near in (op, *op.float_inputs)}

    def _note_range(
        self, found: set[Op], node: ir.Node, operands: list[Any], run: Run
    ) -> list[Any]:
        """Adds the node's group if its result overflows in half, or loses many small values."""
        facts, results = self._analysis.facts, run(operands)
        op, half = self._analysis.source.view.op_at[node.outputs[0]], torch.finfo(facts.half)
        if op in facts.unmeasured or op in facts.masks.carriers:
            return results
        has_a_tail = op in self._in_units or op.kind in Kind.BOUNDED or op.name == "Gelu"
        for result in map(tensor_view, filter(is_float32, results)):
            sizes = subsample(result).abs()
            lost = share_of((sizes > 0) & (sizes < half.tiny / _ROUNDINGS_OF_A_FAULT))
            if largest_of(result) > half.max or (lost > _MANY and not has_a_tail):
                found.add(self._analysis.groups.group_of[op])
        return results

    def _is_a_filter_bank(self, group: Op) -> bool:
        """Whether it is a product with no negative weight, as mel filters are and no layer is."""
        weights = (w for op in self._analysis.groups.members[group] for w in op.weights)
        stored = [
            self._reference.stored(self._value_of[w.source]) for w in weights if len(w.shape) > 1
        ]
        return group.kind is Kind.PRODUCT and bool(stored) and all(w.min() >= 0 for w in stored)


def is_a_cure(before: float, after: float, limit: float) -> bool:
    return after <= limit < before or after < before / 2


def trial_of(inputs: str, error: float, limit: float) -> Trial:
    return Trial(inputs, float(f"{error:.2g}") if math.isfinite(error) else None, error <= limit)
