"""The FX passes, composed: the one engine behind every way to promote."""

import warnings

import torch
from torch.export import ExportedProgram

from ..rules.table import RULES
from .autocast import current_state
from .draft import Draft
from .nodes import all_nodes, dtype_of, op_of, origin_of
from .passes.promote import Policy, promote
from .passes.resolve_autocast import resolve_autocast
from .passes.simplify_casts import simplify_casts
from .program_draft import ProgramDraft


def run_passes(draft: Draft, policy: Policy) -> None:
    resolve_autocast(draft)
    promote(draft, policy)
    simplify_casts(draft)


def promoted_draft(exported: ExportedProgram, policy: Policy) -> ProgramDraft:
    draft = ProgramDraft(exported)
    run_passes(draft, policy)
    return draft


def warn_about_ambient_autocast(promoted: torch.nn.Module) -> None:
    if not current_state():
        return
    for node in all_nodes(promoted):
        op = op_of(node)
        if (
            op
            and op in RULES
            and RULES[op].work == "contraction"
            and dtype_of(node) == torch.float32
        ):
            warnings.warn(
                f"{origin_of(node)} runs in float32, but exporting or running it here would "
                "autocast it again. Leave torch.autocast first, or use torch_dtype_passes.export.",
                stacklevel=3,
            )
            return
