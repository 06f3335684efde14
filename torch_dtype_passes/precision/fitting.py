"""Searches, converts and checks, until the exported graph is within the tolerance."""

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from ..backends.target import Target
from ..compat.programs import flat_inputs
from ..compat.tracing_lock import graph_work
from ..errors import DtypeError
from ..fx.execution import tensors_in
from ..fx.nodes import all_nodes, ancestor_ops, module_stack, op_of, origin_of
from ..fx.passes.promote import Policy
from ..fx.passes.simplify_casts import simplify_casts
from ..fx.program_draft import ProgramDraft
from ..onnx.lowering_record import LoweringRecord
from ..reports.progress import Progress
from ..rules.lattice import name_of
from ..rules.opmath import Selection
from ..rules.schemas import aten
from ..verification.measure import worst_error
from .calibration import Calibration
from .candidates import find_candidates
from .conversion import compensate_scan, narrow_masks_and_scalars, run_in_half, without_a_rule
from .final_check import FinalCheck
from .hazards import find_hazards
from .hazards.phases import arguments_of_periodic_functions
from .hazards.scene import Scene
from .interface import Interface
from .ranges import Ranges, measure
from .rescaling import rescale
from .scale_regions import Region, find_regions
from .search import Search
from .weights import share_in_half, store_weights_in_half

# The simulation rounds where the ONNX graph does, but not bit for bit, so it aims a little lower.
_AIM = 0.85
# Scaling by a power of two changes no digit, unless a value leaves the range of float32.
_SAME_IN_FLOAT32 = 1e-6


@dataclasses.dataclass(frozen=True)
class Terms:
    half: torch.dtype
    tolerance: float
    pins: Selection
    policy: Policy
    target: Target
    export_options: Mapping[str, Any]


@dataclasses.dataclass
class Fitting:
    program: ExportedProgram  # In float32.
    draft: ProgramDraft  # Of that program. Its nodes are those that are analysed.
    ranges: Ranges
    calibration: Calibration
    interface: Interface
    terms: Terms
    is_repair: bool
    steps: Progress

    def run(self, may_rescale: bool) -> ExportedProgram:
        terms, scene = self.terms, self._scene()
        regions = find_regions(scene)
        scales, is_scaled = tuple(region.scale for region in regions), False
        if regions and may_rescale and (rescaled := self._rescaled(regions)):
            scene, is_scaled = rescaled, True
        pinned = [node for node in scene.candidates if _is_pinned(node, terms.pins)]
        terms.pins.warn_about_unmatched()
        hazards = find_hazards(scene) | dict.fromkeys(pinned, "keep_float32 selects it")
        given = self.program, self.draft, scene.candidates, hazards, self.calibration
        search = Search(*given, self.interface, self.steps, may_give_up=self.is_repair)
        lowered, weight_share, error = self._converge(search, scene)

        work = {node: candidate.work for node, candidate in scene.candidates.items()}
        in_half, metric = sum(work[node] for node in search.lowered), self.calibration.metric
        LoweringRecord(
            name_of(terms.half),
            terms.tolerance,
            metric and getattr(metric, "__name__", type(metric).__name__),
            error=search.error if error is None else error,
            was_run=error is not None,
            matmul_share=in_half / total if (total := sum(work.values())) else 1.0,
            weight_share=weight_share,
            scales=scales if is_scaled else (),
            would_scale=() if may_rescale else scales,
        ).store_in(lowered)
        if not search.lowered:
            warnings.warn(
                f"lower_precision runs nothing in {name_of(terms.half)}. "
                "explain(program).kept_float32 says why.",
                stacklevel=3,
            )
        return lowered

    def _scene(self, rescaled: Collection[fx.Node] = ()) -> Scene:
        candidates = find_candidates(self.draft, self.terms.half, self.terms.policy.rules)
        return Scene(self.draft, candidates, self.ranges, self.terms.half, rescaled)

    def _rescaled(self, regions: list[Region]) -> Scene | None:
        """Goes on with the rescaled program, if that gives the same outputs."""
        self.steps.step("Rescaling, and checking that the outputs stay the same")
        with graph_work():
            scaled = ProgramDraft(self.program)
            twins = _twins(self.draft, scaled)
            exponents = {twins[n]: r.scale.exponent for r in regions for n in r.members}
            names = {node.name for node in rescale(scaled, exponents)}
            program = scaled.finish()
        draft, ranges = ProgramDraft(program), Ranges()
        for number, call, want in self.calibration:
            got = measure(draft, flat_inputs(program, *call), ranges, f"sample {number}")
            if worst_error(tensors_in(got), tensors_in(want), torch.float32) > _SAME_IN_FLOAT32:
                warnings.warn("Rescaling would change the outputs, and is left out.", stacklevel=4)
                return None
        self.program, self.draft, self.ranges = program, draft, ranges
        return self._scene({node for node in draft.root.graph.nodes if node.name in names})

    def _converge(
        self, search: Search, scene: Scene
    ) -> tuple[ExportedProgram, float, float | None]:
        """The program, its share of half weights, and its graph's error if that could be run."""
        tolerance = self.terms.tolerance
        goal = _AIM * tolerance
        self._reach(search, goal)
        while True:
            with graph_work():
                lowered, weight_share = self._converted(search, scene)
            self.steps.step("Checking the exported ONNX graph")
            try:
                check = FinalCheck(
                    lowered,
                    self.program,
                    self.calibration,
                    tolerance,
                    self.terms.target,
                    self.terms.export_options,
                )
                error = check.error()
            except (DtypeError, ImportError) as cause:
                warnings.warn(
                    "The tolerance holds in a simulation only. The exported graph could not be "
                    f"checked: {cause}",
                    stacklevel=4,
                )
                return lowered, weight_share, None
            if error <= tolerance:
                return lowered, weight_share, error
            if error > 2 * search.error and (blamed := _blamed(check, search, scene)):
                search.keep(blamed, "its ONNX form rounds too often for the tolerance")
                self._reach(search, goal)
            elif not search.take_back_second_chances():
                if not search.widen(0.1):
                    raise self._failure(error)
                goal = min(goal, search.error) * max(_AIM * tolerance / error, 0.5)
                self._reach(search, goal)

    def _reach(self, search: Search, goal: float) -> None:
        search.reach(goal)
        if search.error > self.terms.tolerance:
            raise self._failure(search.best)
        if search.error <= goal:
            search.give_second_chances(goal)

    def _converted(self, search: Search, scene: Scene) -> tuple[ExportedProgram, float]:
        half, policy, draft = self.terms.half, self.terms.policy, ProgramDraft(self.program)
        twins = _twins(self.draft, draft)
        plans = {twins[node]: scene.candidates[node].plan for node in search.lowered}
        kept = without_a_rule(draft, policy) | {twins[n]: why for n, why in search.kept.items()}
        run_in_half(draft, plans, kept)
        for node, _ in arguments_of_periodic_functions(scene):
            if node.target is aten.cumsum.default:
                compensate_scan(draft, twins[node])
        self.interface.apply(draft)
        if draft.example_inputs is not None:
            draft.example_inputs = tuple(
                self.interface.narrowed(self.program, draft.example_inputs)
            )
        narrow_masks_and_scalars(draft, policy)
        simplify_casts(draft)
        store_weights_in_half(draft, half, if_exact=self.is_repair)
        simplify_casts(draft)
        self.interface.restore_names(draft)
        return draft.finish(), share_in_half(draft, half)

    def _failure(self, best: float) -> DtypeError:
        half = self.terms.half
        ends = "make the inputs and outputs float32" if self.is_repair else "leave out lower_io"
        advice = "Raise the tolerance" + f", or {ends}" * self.interface.has_half
        advice += ", or try float16" * (half == torch.bfloat16)
        return DtypeError(
            f"lower_precision cannot meet the tolerance {self.terms.tolerance:g} in "
            f"{name_of(half)}: the best error reached was {best:.3g}, with nearly everything in "
            f"float32. {advice}."
        )


def _twins(draft: ProgramDraft, copy: ProgramDraft) -> dict[fx.Node, fx.Node]:
    """Each attempt edits a fresh draft of the same program."""
    return dict(zip(all_nodes(draft.root), all_nodes(copy.root), strict=True))


def _is_pinned(node: fx.Node, pins: Selection) -> bool:
    op = op_of(node)
    is_named = op is not None and pins.names_op(op, ancestor_ops(node))
    return pins.covers(module_stack(node)) or is_named


def _blamed(check: FinalCheck, search: Search, scene: Scene) -> list[fx.Node]:
    """The cheap half ops on the line where the real graph goes wrong, and the simulation not."""
    place = check.culprit()
    origins = {n: origin_of(n) for n in search.lowered if not scene.candidates[n].is_anchor}
    return [
        node
        for node, origin in origins.items()
        if place and (origin.module, origin.source) == (place.module, place.source)
    ]
