"""`promote_types`: the FX passes, composed."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.export import ExportedProgram

from .decompositions.registry import decompositions_with
from .exclusive import graph_work
from .nodes import require_program
from .passes.autocast import resolve_autocast
from .passes.cleanup import remove_redundant_casts
from .passes.draft import Draft
from .passes.promotion import Policy, promote
from .passes.stock_exporter import shield_from_stock_exporter
from .rules.opmath import Opmath, Selection
from .rules.rule import Rule
from .rules.table import rules_with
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
    return promoted


def promoted_draft(exported: ExportedProgram, policy: Policy) -> Draft:
    draft = Draft(exported)
    resolve_autocast(draft)
    promote(draft, policy)
    remove_redundant_casts(draft)
    return draft
