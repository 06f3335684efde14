"""Chooses the nodes to run in half: all that it can, until the error is within the tolerance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from ..errors import DtypeError
from ..fx.execution import tensors_in
from ..fx.program_draft import ProgramDraft
from ..reports.progress import Progress
from ..rules.lattice import name_of
from ..verification.measure import worst_error
from .candidates import Candidate
from .regions import absorb_islands
from .simulation import Simulation, estimate_harm, rounded


@dataclass(frozen=True)
class Sample:
    inputs: Sequence[Any]  # One for each placeholder.
    outputs: Sequence[torch.Tensor]  # In float32.


class Search:
    def __init__(
        self,
        draft: ProgramDraft,
        candidates: Mapping[fx.Node, Candidate],
        kept: Mapping[fx.Node, str],
        samples: Sequence[Sample],
        half: torch.dtype,
        lower_io: bool,
        progress: Progress,
    ) -> None:
        self._draft, self._candidates, self._samples = draft, candidates, samples
        self._half, self._lower_io, self._progress = half, lower_io, progress
        self._hazards = kept
        self._ranking: list[tuple[fx.Node, float]] | None = None
        self._widened: list[fx.Node] = []
        self._best = math.inf
        self._try()

    @property
    def kept(self) -> dict[fx.Node, str]:
        """Each candidate that stays in float32, and why."""
        reasons = dict.fromkeys(self._candidates.keys() - self.lowered, "that saves casts")
        reasons |= dict.fromkeys(self._widened, "its rounding error would break the tolerance")
        return reasons | dict(self._hazards)

    def reach(self, goal: float, tolerance: float) -> None:
        """Widens the nodes that do the most harm for their cost, until the error meets ``goal``."""
        while self.error > goal:
            if self._ranking is None:
                self._ranking = self._rank()
            remaining = self._ranking[len(self._widened) :]
            if not remaining:
                if self.error <= tolerance:
                    return
                raise self.failure(self._best, tolerance)
            # Squared errors add up, so this much of the harm has to go.
            share = 0.5 if math.isinf(self.error) else 1 - 0.9 * (goal / self.error) ** 2
            to_remove = share * sum(harm for _, harm in remaining)
            at_least = len(self._widened) // 2 + 1  # Bounds the runs when the estimates are off.
            for count, (node, harm) in enumerate(remaining):
                if to_remove <= 0 and count >= at_least:
                    break
                self._widened.append(node)
                to_remove -= harm
            self._try()

    @property
    def is_exhausted(self) -> bool:
        return self._ranking is not None and len(self._widened) == len(self._ranking)

    def failure(self, best: float, tolerance: float) -> DtypeError:
        advice = "Raise the tolerance" + ", or leave out lower_io" * self._lower_io
        advice += ", or try float16" * (self._half == torch.bfloat16)
        return DtypeError(
            f"lower_precision cannot meet the tolerance {tolerance:g} in {name_of(self._half)}: "
            f"the best error reached was {best:.3g}, with nearly everything in float32. {advice}."
        )

    def _try(self) -> None:
        allowed = self._candidates.keys() - self._hazards.keys() - set(self._widened)
        self.lowered = absorb_islands(self._draft, self._candidates, allowed)
        errors = [self._simulate(sample) for sample in self._samples]
        self.error = max(errors)
        self._worst = self._samples[errors.index(self.error)]
        self._best = min(self._best, self.error)
        self._progress.step(
            f"{len(self.lowered)} of {len(self._candidates)} ops in half: error {self.error:.2g}"
        )

    def _simulate(self, sample: Sample) -> float:
        def at_interface(value: Any) -> Any:
            return rounded(value, self._half) if self._lower_io else value

        pairs = zip(sample.inputs, self._draft.inputs.values(), strict=True)
        inputs = [at_interface(v) if spec.kind == InputKind.USER_INPUT else v for v, spec in pairs]
        outputs = Simulation(self._draft, self._candidates, self.lowered).outputs(inputs)
        results = [at_interface(output) for output in tensors_in(outputs)]
        return worst_error(results, sample.outputs, self._half)

    def _rank(self) -> list[tuple[fx.Node, float]]:
        """Most harm for the cost first. One op is left out, or nothing would be lowered."""
        self._progress.step("Finding the ops whose rounding does the most harm")
        harm = estimate_harm(self._draft, self._candidates, self.lowered, self._worst.inputs)
        nodes = {node: c for node, c in self._candidates.items() if node in self.lowered}
        work = sum(c.work for c in nodes.values()) or 1
        size = sum(c.weight_size for c in nodes.values()) or 1

        def cost(candidate: Candidate) -> float:
            return candidate.work / work + candidate.weight_size / size + 0.1 / len(nodes)

        order = sorted(nodes, key=lambda node: -harm[node] / cost(nodes[node]))
        worthwhile = [node for node in order if nodes[node].is_anchor]
        worthwhile = worthwhile or [node for node in order if nodes[node].plan.rule.work != "exact"]
        last = min(worthwhile or order, key=harm.__getitem__, default=None)
        return [(node, harm[node]) for node in order if node is not last]
