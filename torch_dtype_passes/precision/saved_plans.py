"""Lowers by a saved plan: no search, and an error if the plan no longer holds."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from ..errors import DtypeError, InputError, warn
from ..formats.keys import PROGRAM_KEY
from ..formats.plan import EVERY_OP, OpId, PlannedScale, PrecisionPlan
from ..fx.op_ids import tagged_id
from .analysis import Analysis
from .engine import Engine
from .hazards import find_hazards
from .hazards.magnitudes import too_large
from .sensitivity import SimulatedPredictor
from .sources.source import Source
from .view.kinds import Kind
from .view.ops import Op, reachable

_REMEDY = "Keep that in float32 in the plan, or make a new plan by lowering without plan="


def require_same_model(source: Source, plan: PrecisionPlan) -> None:
    if plan.model != source.fingerprint and not _is_for_its_program(source, plan):
        raise InputError(
            "The plan was made for another model: its ops or the shapes of its weights are not "
            "these. Capture the model as it was for the plan, with the same dynamic shapes, "
            "opset and fuse=, or make a new plan by lowering without plan=."
        )


def lower_by_plan(engine: Engine, plan: PrecisionPlan) -> Any:
    is_for_its_program = plan.model != engine.source.fingerprint
    scales = _scales_in_export(engine.analysis, plan) if is_for_its_program else plan.scales
    if scales and not engine.rescale(scales):
        starts = ", ".join(repr(scale.first_module) for scale in engine.analysis.describe(scales))
        raise DtypeError(
            f"The plan no longer holds: its scales from {starts} on would change the outputs. "
            "Make a new plan by lowering without plan=."
        )
    analysis, source, tolerance = engine.analysis, engine.source, engine.options.tolerance
    plan = _dtypes_in_export(analysis, plan) if is_for_its_program else plan
    pins = engine.pinned()
    kept = {op: plan.float32[entry] for op, entry in source.resolve(plan.float32).items()} | pins
    half_weights = source.resolve(plan.half_weights).keys() - pins.keys()
    named = source.resolve(plan.compensated_sums)
    sums = {name: None for op, name in source.ids.items() if op.kind is Kind.SCAN and name in named}
    lowered = analysis.groups_named(set(source.candidates) - kept.keys())
    reasons = analysis.by_group(too_large(analysis.facts))
    large = next((f"In {op.origin}, {reasons[op]}" for op in lowered if op in reasons), None)

    attempt = engine.attempt(engine.plan_of(kept, sums, half_weights))
    if attempt.error <= tolerance:
        if large:
            warn(f"{large}. {_REMEDY}.")
        return engine.finish(attempt)
    failure = (
        f"The plan no longer holds: the error is {attempt.error:.2g} for a tolerance of "
        f"{tolerance:g}"
    )
    if large:
        raise DtypeError(f"{failure}. {large}. {_REMEDY}.")
    if not lowered:
        advice = ", or take layers out of its half_weights" * bool(half_weights)
        raise DtypeError(f"{failure}, with every op in float32. Raise the tolerance{advice}.")
    harm = SimulatedPredictor(analysis, engine.calibration).harm(lowered)
    worst = max(lowered, key=harm.__getitem__)
    raise DtypeError(f"{failure}. Most of it comes from {worst.origin}. {_REMEDY}.")


def _is_for_its_program(source: Source, plan: PrecisionPlan) -> bool:
    """Whether the source is a file that `export` wrote from the plan's program."""
    exported_from = source.reference.model.metadata_props.get(PROGRAM_KEY)
    return not source.has_eager and bool(plan.export and plan.export.program == exported_from)


def _nodes_by_program_op(analysis: Analysis) -> dict[OpId | None, list[Op]]:
    found: dict[OpId | None, list[Op]] = {}
    for op in analysis.source.view.candidates:
        found.setdefault(tagged_id(analysis.source.view.nodes[op].metadata_props), []).append(op)
    return found


def _scales_in_export(analysis: Analysis, plan: PrecisionPlan) -> list[PlannedScale]:
    assert plan.export is not None
    nodes = _nodes_by_program_op(analysis)

    def scaled(members: list[Op]) -> list[Op]:
        """Returns the op's result, and the steps back to the product that can take the factor."""
        return reachable(
            members[-1:],
            lambda op: [o for o in op.data if o in members and op.kind in Kind.KEEPS_A_FACTOR],
        )

    scales = []
    for scale in plan.export.scales:
        ops = {op for name in scale.ops for op in scaled(nodes.get(name, []))}
        if ids := tuple(name for op, name in analysis.source.ids.items() if op in ops):
            scales.append(PlannedScale(scale.exponent, ids))
    return scales


def _dtypes_in_export(analysis: Analysis, plan: PrecisionPlan) -> PrecisionPlan:
    """Names the file's nodes in the place of the program's ops. Those folded away drop out."""
    assert plan.export is not None
    source, nodes, renamed = analysis.source, _nodes_by_program_op(analysis), plan.export.renamed

    def in_file(names: Iterable[OpId]) -> dict[OpId, OpId]:
        found: dict[OpId, OpId] = {}
        for name in names:
            ids = (source.ids[op] for op in nodes.get(renamed.get(name, name), ()))
            found |= dict.fromkeys([name] if name[1] == EVERY_OP else ids, name)
        return found

    # A program's op has a half form that is safe inside. Its nodes in a file get no such care.
    alone = {ops[0] for name, ops in nodes.items() if name and len(ops) == 1}
    hazards = analysis.by_group(
        item for item in find_hazards(analysis.facts) if item[0] not in alone
    )
    kept = {analysis.groups.ids[group]: why for group, why in hazards.items()}
    kept |= {op: plan.float32[entry] for op, entry in in_file(plan.float32).items()}
    layers = tuple(in_file(plan.half_weights))
    return dataclasses.replace(plan, float32=kept, half_weights=layers, compensated_sums=())
