"""Carries out a plan on a program. Nothing here decides anything."""

import difflib
from collections.abc import Collection, Iterable, Mapping

from torch import fx
from torch.export import ExportedProgram

from ..compat.tracing_lock import graph_work
from ..errors import InputError
from ..fx.nodes import all_nodes
from ..fx.passes.simplify_casts import simplify_casts
from ..fx.program_draft import ProgramDraft
from ..precision_plan import EVERY_OP, Key, PlannedScale, PrecisionPlan
from .conversion import compensate_scan, narrow_masks_and_scalars, run_in_half, without_a_rule
from .options import ProgramOptions
from .rescaling import rescale
from .view.kinds import Kind
from .view.of_program import ProgramView
from .view.ops import Op, View
from .weights import share_in_half, store_weights_in_half


def ops_named(view: View, keys: Iterable[Key]) -> dict[Key, list[Op]]:
    """The ops that each key of a plan stands for."""
    ops = (op for op in view.ops if op.kind not in Kind.STORED | Kind.INPUT | Kind.OUTPUT)
    by_key, found = {view.keys[op]: [op] for op in ops}, {}
    for module, name in keys:
        if name == EVERY_OP:
            inside = (
                op for op in view.candidates if f"{op.origin.module}.".startswith(f"{module}.")
            )
            found[module, name] = list(inside) if module else view.candidates
        else:
            found[module, name] = by_key.get((module, name), [])
        if not found[module, name]:
            own = [view.keys[op][1] for op in view.candidates if op.origin.module == module]
            near = difflib.get_close_matches(module, {op.origin.module for op in view.candidates})
            choices = f"ops {own}" if own else f"modules {near or 'of the model'}"
            raise InputError(
                f"The plan names {name!r} in the module {module!r}, and the model has no such op. "
                f"Use one of the {choices}."
            )
    return found


def kept_by(plan: PrecisionPlan, view: View) -> dict[Op, str]:
    named = ops_named(view, plan.float32)
    return {op: why for key, why in plan.float32.items() for op in named[key]}


@graph_work()
def apply_scales(
    program: ExportedProgram, view: ProgramView, scales: Iterable[PlannedScale]
) -> tuple[ExportedProgram, set[str]]:
    """The rescaled program, and the names of its nodes that make or read a scaled value."""
    draft, nodes = _fresh_draft(program, view)
    exponents = {
        nodes[op]: scale.exponent
        for scale in scales
        for ops in ops_named(view, scale.ops).values()
        for op in ops
    }
    names = {node.name for node in rescale(draft, exponents)}
    return draft.finish(), names


@graph_work()
def apply_dtypes(
    program: ExportedProgram, view: ProgramView, plan: PrecisionPlan, options: ProgramOptions
) -> tuple[ExportedProgram, float]:
    """The lowered program, and its share of weight bytes in half. The scales are in already."""
    draft, nodes = _fresh_draft(program, view)
    kept, policy, interface = kept_by(plan, view), options.policy, options.interface
    halves = {
        nodes[op]: view.half_plans[view.nodes[op]] for op in view.candidates if op not in kept
    }
    reasons = without_a_rule(draft, policy) | {nodes[op]: why for op, why in kept.items()}
    run_in_half(draft, halves, reasons)
    for scans in ops_named(view, plan.compensated_sums).values():
        for scan in scans:
            compensate_scan(draft, nodes[scan])
    interface.apply(draft)
    if draft.example_inputs is not None:
        draft.example_inputs = tuple(interface.narrowed(program, draft.example_inputs))
    narrow_masks_and_scalars(draft, policy)
    simplify_casts(draft)
    layers = {op for ops in ops_named(view, plan.half_weights).values() for op in ops}
    readers = layers | (set(view.candidates) - kept.keys())
    stored = (op for op in view.main if op.kind is Kind.PARAMETER and len(op.shape) > 1)
    also = {nodes[op] for op in stored if layers and is_only_read_by(readers, op)}
    store_weights_in_half(draft, options.half, options.is_repair, also)
    simplify_casts(draft)
    interface.restore_names(draft)
    return draft.finish(), share_in_half(draft, options.half)


def is_only_read_by(readers: Collection[Op], weight: Op) -> bool:
    """A transpose or the like passes it on."""
    return all(
        is_only_read_by(readers, user)
        if user.is_stored
        else user in readers or user.kind is Kind.SIZE or _is_read_inside(user, weight)
        for user in weight.users
    )


def _is_read_inside(user: Op, weight: Op) -> bool:
    """A body in ONNX reads it by itself, and so is among its users too."""
    return any(weight in inner.inputs for body in user.bodies for inner in body)


def _fresh_draft(
    program: ExportedProgram, view: ProgramView
) -> tuple[ProgramDraft, Mapping[Op, fx.Node]]:
    """Each attempt edits a copy of its own, with the node of each op in that copy."""
    draft = ProgramDraft(program)
    twins = dict(zip(all_nodes(view.draft.root), all_nodes(draft.root), strict=True))
    return draft, {op: twins[node] for op, node in view.nodes.items()}
