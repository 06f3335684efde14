"""The FX passes in their order. Every public function that promotes runs these."""

import torch

from ..rules.table import RULES
from .autocast import current_state
from .draft import Draft
from .nodes import all_nodes, dtype_of, op_of, origin_of
from .passes.declare_writes import declare_writes
from .passes.promote import Policy, promote
from .passes.resolve_autocast import resolve_autocast
from .passes.simplify_casts import simplify_casts
from .passes.state_fixed_sizes import state_fixed_sizes
from .program_draft import ProgramDraft


def run_passes(draft: Draft, policy: Policy) -> None:
    resolve_autocast(draft)
    declare_writes(draft)
    promote(draft, policy)
    simplify_casts(draft)


def promote_program(draft: ProgramDraft, policy: Policy) -> None:
    state_fixed_sizes(draft)
    run_passes(draft, policy)


def autocast_again(promoted: torch.nn.Module) -> str | None:
    """Returns a message, if the autocast that is on now would change the promoted graph."""
    for node in all_nodes(promoted) if current_state() else ():
        rule = RULES.get(op) if (op := op_of(node)) else None
        if rule and rule.work == "contraction" and dtype_of(node) == torch.float32:
            return (
                f"{origin_of(node)} runs in float32, but exporting or running it here would "
                "autocast it again. Leave torch.autocast first, or use torch_dtype_passes.export."
            )
    return None
