"""The casts that a choice of half ops needs, and growing the float32 regions to need fewer."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from .view.kinds import Kind
from .view.ops import Op, View, reachable


class Casts:
    """Counts once and keeps up to date, since one value can have thousands of users."""

    def __init__(self, view: View, lowered: Iterable[Op]) -> None:
        self.view, self.lowered = view, set(lowered)
        self._readers: Counter[Op] = Counter()
        self._in_half: Counter[Op] = Counter()
        for op in view.ops:
            if op.kind is not Kind.SIZE:  # A size is read in any dtype.
                self._readers.update(op.inputs)
                self._in_half.update(op.inputs if op in self.lowered else ())

    def is_needed_for(self, value: Op) -> bool:
        if not value.is_float:
            return False
        if value.kind in Kind.STORED:  # It is stored in the dtype that its readers want.
            return 0 < self._in_half[value] < self._readers[value]
        is_half = value in self.lowered
        return self._in_half[value] != (self._readers[value] if is_half else 0)

    @property
    def elements(self) -> int:
        """Returns how many numbers the casts convert in one run."""
        return sum(op.elements for op in self.view.ops if self.is_needed_for(op))

    def widen_if_cheaper(self, group: Collection[Op]) -> None:
        if any(op.scales_a_norm_of in self.lowered for op in group):
            return  # The casts in front of it go when the norm becomes one op.
        operands = [value for op in group for value in op.inputs]
        values = {*operands, *group}
        before = sum(map(self.is_needed_for, values))
        self.lowered.difference_update(group)
        self._in_half.subtract(operands)
        if sum(map(self.is_needed_for, values)) >= before:
            self.lowered.update(group)
            self._in_half.update(operands)


def with_few_casts(view: View, allowed: Iterable[Op]) -> Casts:
    """Lowers the ``allowed`` ops, but for cheap ones whose casts cost more than half saves.

    A unit of cheap ops has one dtype, and no unit is broken only to save a cast.
    """
    allowed, cheap = set(allowed), [unit for unit in view.units if not unit.has_layer]
    allowed -= {op for unit in cheap if unit.is_broken(allowed) for op in unit.ops}
    whole = {op for unit in view.units if not unit.is_broken(allowed) for op in unit.ops}
    casts = Casts(view, allowed)
    if any(op.is_layer for op in casts.lowered):
        for region in list(connected_regions(view, casts.lowered)):
            if not any(op.is_layer for op in region):
                casts.widen_if_cheaper(region)
        for unit in (unit for unit in cheap if casts.lowered.issuperset(unit.ops)):
            casts.widen_if_cheaper(unit.ops)
        for op in (*view.candidates, *reversed(view.candidates)):
            if op in casts.lowered and not op.is_layer and op not in whole:
                casts.widen_if_cheaper([op])
    return casts


def connected_regions(view: View, ops: set[Op]) -> Iterator[list[Op]]:
    """Yields the groups of these ops that float values connect."""

    def neighbours(op: Op) -> list[Op]:
        users = op.users if op.is_float else ()
        return [near for near in (*op.float_inputs, *users) if near in ops]

    seen: set[Op] = set()
    for start in view.candidates:
        if start in ops and start not in seen:
            seen.update(region := reachable([start], neighbours))
            yield region
