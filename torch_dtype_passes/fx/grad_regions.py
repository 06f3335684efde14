"""``no_grad`` regions, which mean nothing in an exported graph."""

import torch

from .draft import Draft
from .editor import Editor

GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled


def dissolve_grad_regions(draft: Draft) -> None:
    graph = draft.root.graph
    editor = Editor(draft, graph)
    while regions := graph.find_nodes(op="call_function", target=GRAD_MODE):
        for region in regions:
            editor.inline_subgraph(draft.root, region, region.args[1], region.args[2:])
