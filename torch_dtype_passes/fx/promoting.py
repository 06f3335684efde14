"""The FX passes, composed."""

import warnings

import torch
from torch.export import ExportedProgram

from ..rules.table import RULES
from .draft import Draft
from .nodes import all_nodes, dtype_of, op_of, origin_of
from .passes.promote import Policy, promote
from .passes.resolve_autocast import resolve_autocast
from .passes.simplify_casts import remove_redundant_casts


def warn_about_ambient_autocast(promoted: torch.nn.Module) -> None:
    if not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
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
                f"{origin_of(node)} runs in float32, but torch.onnx.export would autocast it "
                "again. Leave torch.autocast first, or use torch_dtype_passes.export.",
                stacklevel=3,
            )
            return


def promoted_draft(exported: ExportedProgram, policy: Policy) -> Draft:
    draft = Draft(exported)
    resolve_autocast(draft)
    promote(draft, policy)
    remove_redundant_casts(draft)
    return draft
