"""Drops the checks by which linear algebra raises, with the token that orders them.

token, _ = with_effects(token, _linalg_check_errors, info)      ->      nothing
"""

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ...compat.operators import CHECK_ERRORS
from ..program_draft import ProgramDraft


def without_error_checks(program: ExportedProgram) -> ExportedProgram:
    if all(spec.kind != InputKind.TOKEN for spec in program.graph_signature.input_specs):
        return program
    drop_error_checks(draft := ProgramDraft(program))
    return draft.finish()


def drop_error_checks(draft: ProgramDraft) -> None:
    graph = draft.root.graph
    effects = graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects)
    if not effects or any(e.args[1] is not CHECK_ERRORS for e in effects):
        return
    output = graph.output_node()
    results = zip(draft.output_specs, output.args[0], strict=True)
    kept = [(spec, result) for spec, result in results if spec.kind != OutputKind.TOKEN]
    draft.output_specs, output.args = [spec for spec, _ in kept], (tuple(r for _, r in kept),)
    for effect in reversed(effects):
        for node in (*effect.users, effect):
            graph.erase_node(node)
    for token in [node for node, spec in draft.inputs.items() if spec.kind == InputKind.TOKEN]:
        del draft.inputs[token]
        graph.erase_node(token)
    graph.eliminate_dead_code()
