"""`promote_types`: the FX passes, composed."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from .decompositions.registry import decompositions_with
from .exclusive import graph_work
from .nodes import all_nodes, dtype_of, op_of, origin_of, require_program
from .passes.autocast import resolve_autocast
from .passes.cleanup import remove_redundant_casts
from .passes.draft import Draft
from .passes.promotion import Policy, promote
from .passes.stock_exporter import shield_from_stock_exporter
from .rules.opmath import Opmath, Selection
from .rules.rule import Rule
from .rules.table import RULES, rules_with
from .torch_internals import OpOverload


def promote_types(
    exported: ExportedProgram,
    opmath: bool | Opmath = False,
    *,
    rules: Mapping[OpOverload, Rule] | None = None,
    decompositions: Mapping[OpOverload, Callable[..., Any]] | None = None,
) -> ExportedProgram:
    """A new program in which no op promotes implicitly, ready for ``torch.onnx.export``.

    Args:
        exported: What ``torch.export.export`` returns, decomposed or not. It is left untouched, and
            the result shares its weights.
        opmath: Which half ops compute in float32: none, all, or those that an `Opmath` selects.
        rules: A `Rule` for each custom op that promotes.
        decompositions: A function for each custom op that should be replaced by other ops.

    Raises:
        DtypeError: If the program cannot be given eager's dtypes.
    """
    require_program(exported, "promote_types")
    policy = Policy(Selection(opmath), rules_with(rules), decompositions_with(decompositions))
    with graph_work():
        draft = promoted_draft(exported, policy)
        shield_from_stock_exporter(draft)
        promoted = draft.finish()
    policy.selection.warn_about_unmatched()
    _warn_about_ambient_autocast(promoted)
    return promoted


def _warn_about_ambient_autocast(promoted: ExportedProgram) -> None:
    if not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        return
    for node in all_nodes(promoted.graph_module):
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
