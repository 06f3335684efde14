"""Lowers by a saved plan: no search, and an error if the plan no longer holds."""

import math
import warnings
from typing import Any

from ..errors import DtypeError, InputError
from ..precision_plan import PrecisionPlan
from .applying import kept_by, ops_named
from .hazards.magnitudes import too_large
from .view.kinds import Kind
from .workspace import Workspace

_REMEDY = "Keep that in float32 in the plan, or make a new plan by lowering without plan="


def require_same_model(space: Workspace, plan: PrecisionPlan) -> None:
    if plan.model != space.fingerprint:
        raise InputError(
            "The plan was made for another model: its ops or the shapes of its weights are not "
            "these. Capture the model as it was for the plan, with the same dynamic shapes, or "
            "make a new plan by lowering without plan=."
        )


def lower_by_plan(space: Workspace, plan: PrecisionPlan) -> Any:
    if plan.scales and not space.rescale(plan.scales):
        ends = ", ".join(repr(scale.first_module) for scale in space.describe(plan.scales))
        raise DtypeError(
            f"The plan no longer holds: its scales from {ends} on would change the outputs. "
            "Make a new plan by lowering without plan=."
        )
    view, tolerance = space.facts.view, space.options.tolerance
    pinned = space.pinned()
    kept = kept_by(plan, view) | pinned
    layers = (op for ops in ops_named(view, plan.half_weights).values() for op in ops)
    half_weights = {op for op in layers if op.can_be_half and op not in pinned}
    predictor = space.predictor(half_weights)
    named = ops_named(view, plan.compensated_sums).values()
    sums = [op for ops in named for op in ops if op.kind is Kind.SCAN]
    lowered = [op for op in view.candidates if op not in kept]
    large = next(((op, why) for op, why in too_large(space.facts) if op not in kept), None)

    attempt = space.attempt(space.plan_of(kept, plan.scales, sums, half_weights))
    error = predictor.error(lowered, math.inf) if attempt.error is None else attempt.error
    if error <= tolerance:
        if large:
            warnings.warn(f"In {large[0].origin}, {large[1]}. {_REMEDY}.", stacklevel=3)
        return space.finish(attempt, error)
    failure = f"The plan no longer holds: the error is {error:.2g} for a tolerance of {tolerance:g}"
    if large:
        raise DtypeError(f"{failure}. In {large[0].origin}, {large[1]}. {_REMEDY}.")
    if not lowered:
        advice = ", or take layers out of its half_weights" * bool(half_weights)
        raise DtypeError(f"{failure}, with every op in float32. Raise the tolerance{advice}.")
    worst = max(lowered, key=predictor.harm(lowered).__getitem__)
    raise DtypeError(f"{failure}. Most of it comes from {worst.origin}. {_REMEDY}.")
