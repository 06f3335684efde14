"""A model's float32 graph, with what the samples showed of it and what follows from that."""

import functools
from collections.abc import Collection, Iterable, Iterator

import onnx_ir as ir
import torch

from ..formats.lowering_record import Scale
from ..formats.plan import OpId, PlannedScale, PrecisionPlan
from .hazards.facts import Facts
from .measurements import Measurements
from .scale_regions import find_regions
from .search import FOR_THE_TOLERANCE
from .sources.source import Source
from .view.groups import GroupedView
from .view.kinds import Kind
from .view.ops import Op

_PER_OP = 2e6  # What running any op costs, in multiplications.


class Analysis:
    """The facts and the groups of one source.

    Add all samples to ``measurements`` first, since only they show most sizes.
    """

    def __init__(self, source: Source, half: torch.dtype) -> None:
        self.source, self._half = source, half
        self.measurements = Measurements(source)

    @functools.cached_property
    def facts(self) -> Facts:
        source = self.source
        source.view.take_sizes(self.measurements.shapes)
        scaled = {op for op, name in source.ids.items() if name in source.scaled}
        block = source.backend.half_sums.get("MatMul") if self._half == torch.float16 else None
        return Facts(source.view, self.measurements.ranges, self._half, scaled, block)

    @functools.cached_property
    def groups(self) -> GroupedView:
        return GroupedView(self.facts.view, self.source.ids, self.facts.rescaled)

    @functools.cached_property
    def applying_masks(self) -> set[Op]:
        """The ops that raise a mask to its floor. An attention that is one op has its own way."""
        return self.facts.masks.applying - self.groups.self_masking

    @property
    def cost_of_a_run(self) -> float:
        """In multiplications. Budgets go by it, so that no result depends on a machine's speed."""
        return sum(op.work + _PER_OP for op in self.groups.ops)

    def units_broken_by_the_search(self, plan: PrecisionPlan) -> tuple[tuple[str, str], ...]:
        """Returns the name and the module of each unit that the tolerance put a cast into."""
        ids, lowered = self.groups.ids, set(self.groups.candidates)
        lowered -= set(self.groups_named(plan.float32))
        return tuple(
            (unit.name, unit.ops[-1].origin.module)
            for unit in self.groups.units
            if unit.is_broken(lowered)
            if any(plan.float32.get(ids[op]) == FOR_THE_TOLERANCE for op in unit.ops)
        )

    def groups_named(self, ids: Collection[OpId]) -> list[Op]:
        """Returns those of the named groups that can run in half."""
        return [group for group in self.groups.candidates if self.groups.ids[group] in ids]

    def by_group(self, reasons: Iterable[tuple[Op, str]]) -> dict[Op, str]:
        """Gives each group the first reason that one of its ops has to stay in float32."""
        found: dict[Op, str] = {}
        for op, why in reasons:
            group = self.groups.group_of[op]
            # A layer is judged by its arithmetic, and not by how it slices an operand.
            is_incidental = op.kind is Kind.MOVE and group.kind in Kind.CONTRACTION
            if op.can_be_half and not is_incidental and op not in self.groups.self_masking:
                found.setdefault(group, why)
        return found

    def find_scales(self) -> Iterator[PlannedScale]:
        for region in find_regions(self.facts):
            # The values inside a group cannot be scaled on their own.
            results = [op for op in region.members if self.groups.is_result(op)]
            if any(self.facts.largest(op) > self.facts.highest for op in results):
                ids = dict.fromkeys(filter(None, map(self.source.ids.get, results)))
                yield PlannedScale(region.exponent, tuple(ids))

    def describe(self, scales: Iterable[PlannedScale]) -> tuple[Scale, ...]:
        """Returns the scales as a report shows them. The graph must not be rescaled yet."""
        described = []
        for scale in scales:
            names = self.source.resolve(scale.ops)
            ops = [op for op, name in self.source.ids.items() if name in names]
            largest = max(map(self.facts.largest, filter(self.groups.is_result, ops)), default=0)
            modules = [module for module, _ in names]
            described.append(Scale(scale.exponent, largest, modules[0], modules[-1]))
        return tuple(described)

    def rounded_weights(self, layers: Collection[Op], lowered: Collection[Op]) -> list[ir.Value]:
        """Returns the weights that only half ops and the ``layers`` with half weights read."""
        readers = self.groups.candidates_in([*layers, *lowered])
        return [
            value
            for value, op in (self.source.view.op_at.items() if layers else ())
            if op.kind is Kind.PARAMETER and op.is_float and len(op.shape) > 1 and op.elements > 1
            if _is_only_read_by(readers, op)
        ]


def _is_only_read_by(readers: Collection[Op], weight: Op) -> bool:
    """Looks through the transposes and reshapes of the weight."""
    return all(
        _is_only_read_by(readers, user)
        if user.is_stored
        else user in readers or user.kind is Kind.SIZE or _is_read_inside(user, weight)
        for user in weight.users
    )


def _is_read_inside(user: Op, weight: Op) -> bool:
    """Whether an op in the user's subgraph reads the weight.

    That op is among the weight's users too.
    """
    return any(weight in inner.inputs for body in user.bodies for inner in body)
