"""From an ExportedProgram to its first ONNX graph, or to a clear error."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.onnx import ONNXProgram

from ...compat import onnx_exporter
from ...compat.programs import shape_env_of
from ...compat.size_assumptions import noting_size_assumptions
from ...compat.trees import tree_leaves
from ...errors import DtypeError
from ...formats.keys import PROGRAM_KEY
from ...fx.nodes import all_nodes, origin_of
from ...fx.op_ids import tag_ops
from ...fx.passes.check_sizes import assert_sizes
from ...fx.passes.drop_error_checks import drop_error_checks
from ...fx.passes.drop_open_masks import drop_open_masks
from ...fx.passes.guard_empty_means import guard_empty_means
from ...fx.passes.mend_sizes import mend_sizes
from ...fx.passes.promote import Policy
from ...fx.passes.skip_empty_results import skip_empty_results
from ...fx.passes.spell_out_views import spell_out_views
from ...fx.pipeline import promote_program, run_passes
from ...fx.program_draft import ProgramDraft
from ...fx.sizes.axes import Axes
from ...fx.sizes.guards import guards_for
from ...onnx.graph.nodes import TO_ONNX
from ...origin import Origin
from ...rules.lattice import dtype_name
from ...rules.schemas import aten
from ..state import CarriedState, carried_state, expose_state
from .decompose import decomposed
from .opaque import attach_aten_ops
from .overrides import COMPLEX_TRANSLATIONS, own_translations
from .rnn import recurrent_translations

_ConversionError: Any = onnx_exporter.conversion_error()


class _TranslationError(DtypeError, _ConversionError):
    """Code that catches the stock exporter's error catches this one too."""


class Translation(NamedTuple):
    """A fresh translation.

    After the model's own outputs, its graph has one for each state and then one for each guard.
    """

    program: ONNXProgram
    states: list[CarriedState]
    guards: list[str]  # Their messages.


def translate(
    exported: ExportedProgram,
    policy: Policy,
    opset: int,
    translations: Mapping[Any, Any],
    keeps_names: bool,
) -> Translation:
    _require_true_lstm_states(exported)
    own = own_translations(opset) | recurrent_translations(exported)
    registry = onnx_exporter.onnx_registry(opset, own | dict(translations), COMPLEX_TRANSLATIONS)
    fingerprint = tag_ops((draft := ProgramDraft(exported)).root)
    with noting_size_assumptions(bool(axes := Axes(exported))) as noted:
        draft = _ready_to_translate(draft, policy, registry, keeps_names)
    added = noted.get(shape_env_of(exported), ())
    if checks := assert_sizes(draft, guards_for(exported, axes, draft, added)):
        mend_sizes(draft, through_tensors=True)
    conditions = {str(check.args[1]): check.all_input_nodes[0] for check in checks}
    final = draft.finish()
    _require_onnx_dtypes(final)
    with _explaining_failures(final):
        program = onnx_exporter.translate_to_onnx(final, registry)
    program.model.metadata_props[PROGRAM_KEY] = fingerprint
    attach_aten_ops(program.model)
    expose_state(program.model.graph, states := carried_state(final))
    values = ir.convenience.create_value_mapping(program.model.graph) if conditions else {}
    program.model.graph.outputs.extend(values[node.name] for node in conditions.values())
    return Translation(program, states, list(conditions))


def _ready_to_translate(
    draft: ProgramDraft, policy: Policy, registry: Any, keeps_names: bool
) -> ProgramDraft:
    """Promotes on both sides of the exporter's decompositions.

    The first run sees ops as the user wrote them. The second sees what the exporter's
    decompositions made of the rest, and applies ours that would only have slowed those down.
    """
    late = {op for op, entries in policy.decompositions.items() if entries[0].whole_from}
    early = {op: entries for op, entries in policy.decompositions.items() if op not in late}
    promote_program(draft, dataclasses.replace(policy, decompositions=early))
    spell_out_views(draft)
    promoted = draft.finish()
    ours = {op for op, entries in policy.decompositions.items() if entries[0].covers_floats}
    # A call that is still there was declined, say for being complex, and needs the stock one.
    ours -= {node.target for node in all_nodes(promoted.graph_module)} - late
    with _explaining_failures(promoted):
        whole = onnx_exporter.translated_ops(registry) | ours
        draft = ProgramDraft(decomposed(promoted, whole, keeps_names))
    drop_error_checks(draft)
    drop_open_masks(draft)
    skip_empty_results(draft, whole)
    guard_empty_means(draft)
    mend_sizes(draft, through_tensors=True)
    run_passes(draft, policy)
    return draft


def _require_true_lstm_states(program: ExportedProgram) -> None:
    """Raises if torch captured an LSTM's states with a wrong shape.

    That size may be a constant in later ops by now, so it cannot be mended.
    """
    for node in all_nodes(program.graph_module):
        is_lstm = node.target is aten.lstm.input and node.meta["val"][1].dim() != 3
        if is_lstm and any(part.args[1] != 0 and part.users for part in node.users):
            raise DtypeError.at(
                origin_of(node),
                f"torch {torch.__version__} captured its final states with a wrong shape",
                "Capture it with a newer torch, or with a batch of one",
            )


def _require_onnx_dtypes(program: ExportedProgram) -> None:
    for node in all_nodes(program.graph_module):
        for value in tree_leaves(node.meta.get("val")):
            if isinstance(value, torch.Tensor) and value.dtype not in TO_ONNX:
                raise DtypeError.at(
                    origin_of(node),
                    f"ONNX has no dtype for {dtype_name(value.dtype)}",
                    "Convert the operands to a wider dtype first, such as float32",
                )


@contextlib.contextmanager
def _explaining_failures(program: ExportedProgram) -> Iterator[None]:
    """Turns the exporter's errors into ours.

    torch names the node only in its message, and the reason only in the last cause.
    """
    try:
        yield
    except ImportError:  # This torch lacks a private API, and the message says so.
        raise
    except Exception as error:
        named = re.search(r"(?:translating node|While executing) %(\w+)", str(error))
        nodes = (n for n in all_nodes(program.graph_module) if named and n.name == named[1])
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
        raise _TranslationError.at(
            next(map(origin_of, nodes), Origin("An op")),
            f"torch {torch.__version__} cannot translate it to ONNX ({reason})",
            "Write it with other ops, or define it in decompositions= or custom_translation_table=",
        ) from error
