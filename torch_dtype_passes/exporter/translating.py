"""From an ExportedProgram to its first ONNX graph, or to a clear error."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.onnx import ONNXProgram

from ..compat import onnx_exporter
from ..compat.trees import tree_leaves
from ..errors import DtypeError
from ..fx.nodes import all_nodes, origin_of
from ..fx.passes.promote import Policy
from ..fx.promoting import promoted_draft
from ..onnx.graphs import TO_ONNX
from ..origin import Origin
from ..rules.lattice import name_of
from .translations import TRANSLATIONS

_ConversionError: Any = onnx_exporter.conversion_error()


class _TranslationError(DtypeError, _ConversionError):
    """Code that catches the stock exporter's error catches this one too."""


def translate(
    exported: ExportedProgram, policy: Policy, opset: int, translations: Mapping[Any, Any]
) -> ONNXProgram:
    """Promotes on both sides of the one retrace.

    The first run sees ops as the user wrote them. The second sees what the exporter's
    decompositions made of the rest, and applies ours that would only have slowed the retrace down.
    """
    registry = onnx_exporter.onnx_registry(opset, TRANSLATIONS | dict(translations))
    late = {op for op, entries in policy.decompositions.items() if entries[0].whole_from}
    early = {op: entries for op, entries in policy.decompositions.items() if op not in late}
    promoted = promoted_draft(exported, dataclasses.replace(policy, decompositions=early)).finish()
    ours = {op for op, entries in policy.decompositions.items() if entries[0].covers_floats}
    # A call that is still there was declined, say for being complex, and needs the stock one.
    ours -= {node.target for node in all_nodes(promoted.graph_module)} - late
    decomposed = onnx_exporter.decompose_for_onnx(promoted, registry, keep=ours)
    final = promoted_draft(decomposed, policy).finish()
    _require_onnx_dtypes(final)
    try:
        return onnx_exporter.translate_to_onnx(final, registry)
    except _ConversionError as error:
        raise _explained(error, final) from error


def _require_onnx_dtypes(program: ExportedProgram) -> None:
    for node in all_nodes(program.graph_module):
        for value in tree_leaves(node.meta.get("val")):
            if isinstance(value, torch.Tensor) and value.dtype not in TO_ONNX:
                raise DtypeError.at(
                    origin_of(node),
                    f"ONNX has no dtype for {name_of(value.dtype)}",
                    "Convert the operands to a wider dtype first, such as float32",
                )


def _explained(error: BaseException, program: ExportedProgram) -> DtypeError:
    """The exporter names the node only in its message, and the reason only in the last cause."""
    name = re.search(r"translating node %(\w+)", str(error))
    while error.__cause__ is not None:
        error = error.__cause__
    reason = " ".join(str(error).split()).rstrip(".")
    problem = f"torch {torch.__version__} cannot translate it to ONNX ({reason})"
    nodes = (node for node in all_nodes(program.graph_module) if name and node.name == name[1])
    origin = next(map(origin_of, nodes), Origin("A graph's output"))
    remedy = "Write it with other ops, or define it in decompositions= or custom_translation_table="
    return _TranslationError.at(origin, problem, remedy)
