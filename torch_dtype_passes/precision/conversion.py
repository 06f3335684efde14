"""Edits the draft: the chosen nodes, the weights that only they read, and the interface."""

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from ..compat.operators import ASSERT_METADATA
from ..compat.trees import tree_map
from ..fx.nodes import annotate, dtype_of, label_of
from ..fx.program_draft import ProgramDraft
from ..fx.rewriter import Rewriter
from ..reasons import FLOAT32_KEY
from ..rules.plan import Plan
from ..rules.schemas import aten

_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled


def open_up(draft: ProgramDraft) -> None:
    """Dissolves ``no_grad`` regions, and erases the assertions that pin values to float32."""
    graph = draft.root.graph
    rewriter = Rewriter(draft, graph)
    while regions := graph.find_nodes(op="call_function", target=_GRAD_MODE):
        for region in regions:
            rewriter.inline_subgraph(draft.root, region, region.args[1], region.args[2:])
    for check in graph.find_nodes(op="call_function", target=ASSERT_METADATA):
        graph.erase_node(check)


def run_in_half(draft: ProgramDraft, plans: Mapping[str, Plan], kept: Mapping[str, str]) -> None:
    """Nodes are given by name, so that each attempt can start from a fresh draft."""
    graph = draft.root.graph
    rewriter = Rewriter(draft, graph)
    for node in list(graph.nodes):
        if node.name in plans:
            rewriter.run_in(node, plans[node.name])
        elif node.name in kept:
            annotate(node, FLOAT32_KEY, kept[node.name])
        elif node.target is aten.sym_size.int and label_of(node.args[0]) == "precision":
            node.update_arg(0, node.args[0].args[0])


def lower_interface(draft: ProgramDraft, half: torch.dtype) -> None:
    graph = draft.root.graph
    rewriter = Rewriter(draft, graph)
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node, spec in draft.inputs.items():
        if spec.kind == InputKind.USER_INPUT and dtype_of(node) == torch.float32:
            rewriter.retype(node, [half])
            cast = rewriter.new_cast(node, torch.float32, "precision", first)
            node.replace_all_uses_with(cast, lambda user: user is not cast)  # noqa: B023

    output = graph.output_node()
    lowered = (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION)
    output.args = (
        tuple(
            rewriter.new_cast(value, half, "precision", output, value)
            if spec.kind in lowered and dtype_of(value) == torch.float32
            else value
            for value, spec in zip(output.args[0], draft.output_specs, strict=True)
        ),
    )

    def to_half(value: Any) -> Any:
        return value.to(half) if getattr(value, "dtype", None) == torch.float32 else value

    draft.example_inputs = tree_map(to_half, draft.example_inputs)


def store_weights_in_half(draft: ProgramDraft, half: torch.dtype) -> None:
    """Converts each weight that is only ever cast to half. Tied weights go all or none."""
    tied = collections.defaultdict(list)
    for node in draft.inputs:
        if dtype_of(node) == torch.float32 and (weight := draft.read_only_weight(node)) is not None:
            tied[weight.data_ptr(), weight.shape, weight.stride()].append((node, weight))

    rewriter = Rewriter(draft, draft.root.graph)
    for group in tied.values():
        casts = [user for node, _ in group for user in node.users]
        if not casts or any(
            label_of(cast) != "precision" or dtype_of(cast) != half for cast in casts
        ):
            continue
        data = group[0][1].detach().to(half)
        parameter = torch.nn.Parameter(data, requires_grad=group[0][1].requires_grad)
        for node, weight in group:
            draft.set_weight(node, parameter if isinstance(weight, torch.nn.Parameter) else data)
            rewriter.retype(node, [half])
            for cast in list(node.users):
                rewriter.replace(cast, node)
