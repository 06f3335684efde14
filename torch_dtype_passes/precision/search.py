"""Chooses the ops to run in half: all that it can, until the error is within the goal."""

import collections
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Protocol, TypeVar

from ..reports.progress import Progress
from .cast_costs import with_few_casts
from .view.kinds import Kind
from .view.ops import Op, View

_Item = TypeVar("_Item")

FOR_THE_TOLERANCE = "its rounding error would break the tolerance"
# Breaking every unit costs as much as running this share of the work in float32.
_COST_OF_UNITS = 0.2


class Predictor(Protocol):
    """Says what would happen on the samples if some ops ran in half."""

    retries: int  # How often widened layers may be tried in half again, and as often the cheap ops.

    def error(self, lowered: Collection[Op], goal: float) -> float:
        """Returns the worst error. It may stop at the first sample that is beyond ``goal``."""

    def harm(self, lowered: Collection[Op]) -> Mapping[Op, float]:
        """Returns each op's share of the squared error."""


class Search:
    """Widens ops to float32 in the order of their harm, and then narrows those that it can again.

    The ops in ``fixed`` stay in float32. Unless it ``may_give_up``, one op stays in half.

    Attributes:
        lowered: The ops that are in half now, at the ``error`` that is predicted for them.
        best: The least error of any choice so far.
        tried: The share of the work in half and the error of each choice, in round figures.
    """

    def __init__(
        self,
        view: View,
        fixed: Mapping[Op, str],
        predictor: Predictor,
        progress: Progress,
        may_give_up: bool,
    ) -> None:
        self._view, self._fixed, self._predictor = view, dict(fixed), predictor
        self._progress, self._may_give_up = progress, may_give_up
        self._ranking: list[tuple[Op, float]] | None = None
        self._count = 0  # How many of the ranking are widened.
        self._narrowed: set[Op] = set()  # These widened ops are half after all.
        self._retried: set[Op] = set()
        self._undos = 0
        self.lowered = with_few_casts(view, self._allowed).lowered
        self.error = self.best = math.inf
        self.tried: set[tuple[float, float]] = set()
        candidates = view.candidates
        self._all_work = sum(op.work for op in candidates) or 1
        self._all_weights = sum(map(_weight_size, candidates)) or 1
        self._all_elements = sum(op.elements for op in candidates if not op.is_stored) or 1
        self._cost_of_a_unit = _COST_OF_UNITS / max(sum(u.has_layer for u in view.units), 1)

    @property
    def _widened(self) -> set[Op]:
        return {op for op, _ in (self._ranking or [])[: self._count]} - self._narrowed

    @property
    def kept(self) -> dict[Op, str]:
        """Returns each candidate that stays in float32, and why."""
        reasons = dict.fromkeys(set(self._view.candidates) - self.lowered, "that saves casts")
        reasons |= dict.fromkeys(self._widened, FOR_THE_TOLERANCE)
        return reasons | self._fixed

    def keep_in_float32(self, reasons: Mapping[Op, str]) -> None:
        self._fixed |= reasons
        self.lowered = with_few_casts(self._view, self._allowed).lowered

    def reach(self, goal: float) -> None:
        """Widens the ops that do the most harm for their cost, until the error meets ``goal``."""
        self._try(goal)
        while self.error > goal:
            # Squared errors add up, so this much of the harm has to go.
            share = 0.5 if math.isinf(self.error) else 1 - 0.9 * (goal / self.error) ** 2
            if not (self.widen(min(share, 0.95)) or self.undo_narrowing()):
                self._try(math.inf)  # This measures the error on all samples.
                return
            self._try(goal)

    def widen(self, share: float) -> bool:
        """Takes that share of the remaining harm away. False if nothing is left to widen."""
        if self._ranking is None:
            self._ranking = self._rank()
        remaining = self._ranking[self._count :]
        to_remove = share * sum(harm for _, harm in remaining)
        at_least = self._count // 2 + 1  # Bounds the runs when the estimates are off.
        for taken, (_, harm) in enumerate(remaining):
            if to_remove <= 0 and taken >= at_least:
                break
            self._count, to_remove = self._count + 1, to_remove - harm
        return bool(remaining)

    def narrow_again(self, goal: float) -> None:
        """Tries widened ops in half again, since their harm was only an estimate of the L2 error.

        The layers and the cheap ops go as a group each, first the one that would save more.
        """
        widened = self._widened - self._retried
        self._retried |= widened
        ranked = [op for op, _ in reversed(self._ranking or []) if op in widened]
        groups = [op for op in ranked if op.is_layer], [op for op in ranked if not op.is_layer]
        narrow = functools.partial(self._narrow, goal=goal)
        for group in sorted(filter(None, groups), key=self._cost_with):
            try_by_halves([group], narrow, self._predictor.retries)

    def _narrow(self, ops: list[Op], goal: float) -> bool:
        """Returns False, and leaves the ops widened, if they would break the goal."""
        if not ops[0].is_layer and self._cost_with(ops) > self._cost_with([]):
            return True  # They would only add casts, and so would any part of them.
        before = self.lowered, self.error
        self._narrowed.update(ops)
        if self._try(goal) <= goal:
            return True
        self._narrowed.difference_update(ops)
        self.lowered, self.error = before
        return False

    def undo_narrowing(self) -> bool:
        """Widens the most harmful few again, and more each time. False if there are none."""
        narrowed = [op for op, _ in self._ranking or [] if op in self._narrowed]
        if narrowed:
            self._narrowed.difference_update(narrowed[: math.ceil(1.5**self._undos / 2)])
            self._undos += 1
            self._try(math.inf)
        return bool(narrowed)

    @property
    def _allowed(self) -> set[Op]:
        return set(self._view.candidates) - self._fixed.keys() - self._widened

    def _try(self, goal: float) -> float:
        self.lowered = with_few_casts(self._view, self._allowed).lowered
        self.error = self._predictor.error(self.lowered, goal)
        self.best = min(self.best, self.error)
        share = round(sum(op.work for op in self.lowered) / self._all_work, 2)
        if math.isfinite(self.error):
            self.tried.add((share, float(f"{self.error:.2g}")))
        count = f"{len(self.lowered)} of {len(self._view.candidates)}"
        self._progress.step(f"{count} ops in half: error {self.error:.2g}")
        return self.error

    def _cost_with(self, narrowed: Collection[Op]) -> float:
        """Adds up the shares of float32 work and weights, of cast values, and of broken units."""
        casts = with_few_casts(self._view, self._allowed | set(narrowed))
        wide = (op for op in self._view.candidates if op not in casts.lowered)
        broken = sum(unit.is_broken(casts.lowered) for unit in self._view.units)
        overhead = casts.elements / self._all_elements + broken * self._cost_of_a_unit
        return sum(map(self._cost_of, wide)) + overhead

    def _cost_of(self, op: Op) -> float:
        return op.work / self._all_work + _weight_size(op) / self._all_weights

    def _rank(self) -> list[tuple[Op, float]]:
        """Orders the half ops by their harm for their cost, the highest first."""
        ops = [op for op in self._view.candidates if op in self.lowered]
        self._progress.step("Finding the ops whose rounding does the most harm")
        harm = self._predictor.harm(self.lowered)

        whole = (unit for unit in self._view.units if not unit.is_broken(self.lowered))
        in_a_unit = {op for unit in whole if unit.has_layer for op in unit.ops}

        def cost(op: Op) -> float:
            """Counts a cast of each operand and of the result, as if it were alone in float32."""
            cast = (value for value in (op, *op.float_inputs) if not value.is_stored)
            casts = sum(value.elements for value in cast) / self._all_elements
            unit = self._cost_of_a_unit * (op in in_a_unit)
            return self._cost_of(op) + unit + (casts + 1 / len(ops)) / 20

        order = sorted(ops, key=lambda op: -harm[op] / cost(op))
        worthwhile = [op for op in order if op.is_layer]
        worthwhile = worthwhile or [op for op in order if op.kind not in Kind.EXACT]
        last = min(worthwhile or order, key=harm.__getitem__, default=None)
        ranking = [(op, harm[op]) for op in order if op is not last]
        if self._may_give_up:  # Then the ops that were float32 only to save casts rank too.
            rest = (op for op in self._view.candidates if op is last or op not in self.lowered)
            ranking += [(op, 0.0) for op in rest]
        return ranking


def try_by_halves(
    groups: Iterable[list[_Item]], succeeds: Callable[[list[_Item]], bool], most_tries: int
) -> None:
    """Tries each group, and then the halves of each that failed."""
    pending = collections.deque(groups)
    for _ in range(most_tries):
        if pending and not succeeds(group := pending.popleft()):
            pending += halves_of(group)


def halves_of(group: list[_Item]) -> list[list[_Item]]:
    middle = len(group) // 2
    return [group[:middle], group[middle:]] if middle else []


def _weight_size(op: Op) -> int:
    return sum(weight.elements for weight in op.weights)
