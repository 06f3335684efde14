"""`promote_types`: a program made ready for plain ``torch.onnx.export``."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from ..compat.fake_kernels import RECURRENT_LAYERS
from ..compat.operators import OpOverload
from ..compat.tracing_lock import graph_work
from ..fx.nodes import all_nodes, arguments_of, origin_of, require_program, values_of
from ..fx.passes.promote import Policy
from ..fx.promoting import promoted_draft, warn_about_ambient_autocast
from ..fx.size_warnings import warn_about_guards
from ..rules.opmath import Opmath
from ..rules.rule import Rule
from .stock_guards import guard_against_stock_exporter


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
    policy = Policy.of(opmath, rules, decompositions)
    with graph_work():
        warn_about_guards(exported)
        draft = promoted_draft(exported, policy)
        guard_against_stock_exporter(draft)
        promoted = draft.finish()
    policy.selection.warn_about_unmatched()
    warn_about_ambient_autocast(promoted.graph_module)
    if node := next(filter(_has_a_dynamic_length, all_nodes(promoted.graph_module)), None):
        warnings.warn(
            f"{origin_of(node)}: plain torch.onnx.export fixes the length of its output at the "
            "example's. For a dynamic length, use torch_dtype_passes.export.",
            stacklevel=2,
        )
    return promoted


def _has_a_dynamic_length(node: fx.Node) -> bool:
    if node.target not in RECURRENT_LAYERS:
        return False
    arguments = values_of(arguments_of(node))
    return isinstance(arguments["input"].shape[int(arguments["batch_first"])], torch.SymInt)
