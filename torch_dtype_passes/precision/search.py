"""Chooses the nodes to run in half: all that it can, until the error is within the goal."""

import collections
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from ..compat.programs import flat_inputs
from ..compat.trees import tree_map
from ..fx.program_draft import ProgramDraft
from ..reports.progress import Progress
from ..verification.samples import Call
from .calibration import Calibration
from .candidates import Candidate
from .interface import Interface
from .preparing import widened
from .regions import absorb_islands
from .simulation import Simulation, estimate_harm, rounded

_MOST_SECOND_CHANCES = 24


class Search:
    """Unless it ``may_give_up``, one op stays in half to the end."""

    def __init__(
        self,
        program: ExportedProgram,
        draft: ProgramDraft,
        candidates: Mapping[fx.Node, Candidate],
        hazards: Mapping[fx.Node, str],
        calibration: Calibration,
        interface: Interface,
        progress: Progress,
        may_give_up: bool,
    ) -> None:
        self._program, self._draft, self._candidates = program, draft, candidates
        self._calibration, self._interface, self._progress = calibration, interface, progress
        self._fixed, self._may_give_up = dict(hazards), may_give_up
        self._ranking: list[tuple[fx.Node, float]] | None = None
        self._count = 0  # How many of the ranking are widened.
        self._restored: set[fx.Node] = set()  # And which of those are half after all.
        self._had_a_chance: set[fx.Node] = set()
        self._take_backs = 0
        self.lowered: set[fx.Node] = set()
        self.error = self.best = math.inf

    @property
    def _widened(self) -> set[fx.Node]:
        return {node for node, _ in (self._ranking or [])[: self._count]} - self._restored

    @property
    def kept(self) -> dict[fx.Node, str]:
        """Each candidate that stays in float32, and why."""
        reasons = dict.fromkeys(self._candidates.keys() - self.lowered, "that saves casts")
        reasons |= dict.fromkeys(self._widened, "its rounding error would break the tolerance")
        return reasons | self._fixed

    def keep(self, nodes: Collection[fx.Node], why: str) -> None:
        self._fixed |= dict.fromkeys(nodes, why)

    def reach(self, goal: float) -> None:
        """Widens the nodes that do the most harm for their cost, until the error meets ``goal``."""
        self._try(goal)
        while self.error > goal:
            # Squared errors add up, so this much of the harm has to go.
            share = 0.5 if math.isinf(self.error) else 1 - 0.9 * (goal / self.error) ** 2
            if not (self.widen(min(share, 0.95)) or self.take_back_second_chances()):
                self._try(math.inf)  # For the error on all samples.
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

    def give_second_chances(self, goal: float) -> None:
        """Harm is only an estimate of the L2 error, so widened matmuls are tried in half again."""
        widened = self._widened - self._had_a_chance
        ranked = [node for node, _ in reversed(self._ranking or []) if node in widened]
        self._had_a_chance |= widened
        groups = collections.deque([[node for node in ranked if self._candidates[node].is_anchor]])
        for _ in range(_MOST_SECOND_CHANCES):
            if not groups or not (group := groups.popleft()):
                return
            before = self.lowered, self.error
            self._restored.update(group)
            if self._try(goal) > goal:
                self._restored.difference_update(group)
                self.lowered, self.error = before
                middle = len(group) // 2
                groups += [group[:middle], group[middle:]] if middle else []

    def take_back_second_chances(self) -> bool:
        """The most harmful few, and more each time. False if there are none."""
        restored = [node for node, _ in self._ranking or [] if node in self._restored]
        if restored:
            self._restored.difference_update(restored[: math.ceil(1.5**self._take_backs / 2)])
            self._take_backs += 1
            self._try(math.inf)
        return bool(restored)

    def _try(self, goal: float) -> float:
        """It stops at the first sample beyond the goal."""
        allowed = self._candidates.keys() - self._fixed.keys() - self._widened
        self.lowered, self.error = absorb_islands(self._draft, self._candidates, allowed), -math.inf
        simulation = Simulation(self._draft, self._candidates, self.lowered)
        for number, call, want in self._calibration:
            pairs = zip(
                simulation.outputs(self._inputs(call)), self._interface.outputs, strict=True
            )
            got = [rounded(value, dtype) if dtype else value for value, dtype in pairs]
            if (error := self._calibration.error(got, want)) > self.error:
                self.error = error
                self._calibration.put_first(number)
            if error > goal:
                break
        self.best = min(self.best, self.error)
        count = f"{len(self.lowered)} of {len(self._candidates)}"
        self._progress.step(f"{count} ops in half: error {self.error:.2g}")
        return self.error

    def _inputs(self, call: Call) -> Sequence[Any]:
        as_taken = tuple(self._interface.narrowed(self._program, call))
        return flat_inputs(self._program, *tree_map(widened, as_taken))

    def _rank(self) -> list[tuple[fx.Node, float]]:
        """Most harm for the cost first."""
        nodes = {node: c for node, c in self._candidates.items() if node in self.lowered}
        self._progress.step("Finding the ops whose rounding does the most harm")
        _, hardest, _ = next(iter(self._calibration))
        harm = estimate_harm(self._draft, self._candidates, self.lowered, self._inputs(hardest))
        work = sum(c.work for c in nodes.values()) or 1
        size = sum(c.weight_size for c in nodes.values()) or 1

        def cost(candidate: Candidate) -> float:
            return candidate.work / work + candidate.weight_size / size + 0.1 / len(nodes)

        order = sorted(nodes, key=lambda node: -harm[node] / cost(nodes[node]))
        worthwhile = [node for node in order if nodes[node].is_anchor]
        worthwhile = worthwhile or [node for node in order if nodes[node].plan.rule.work != "exact"]
        last = min(worthwhile or order, key=harm.__getitem__, default=None)
        ranking = [(node, harm[node]) for node in order if node is not last]
        if self._may_give_up:  # Also those that were float32 only to save casts.
            ranking += [
                (node, 0.0) for node in self._candidates if node is last or node not in nodes
            ]
        return ranking
