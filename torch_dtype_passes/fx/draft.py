"""A copy of a graph module that passes may edit."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ..compat.fakes import fake_mode_of, is_fake, run_fake
from ..compat.graph_modules import copy_modules, empty_graph_like, is_in_state_dict
from ..rules.schemas import aten
from .aliasing import written_bases
from .nodes import mutates, value_of


class Draft:
    """A module that passes may edit.

    Its graphs are copied and its weights shared, so the original is never touched.
    """

    def __init__(self, root: Any) -> None:
        """Edits ``root`` itself. `of_module` and `ProgramDraft` make the copy."""
        self.root = root
        for module in self.modules():
            _record_missing_values(module.graph)
        self.has_mutation = any(mutates(n) for m in self.modules() for n in m.graph.nodes)
        self.layouts_changed = False
        self.successors: dict[fx.Node, fx.Node] = {}  # What took the place of a replaced node.

    @staticmethod
    def of_module(module: fx.GraphModule) -> "Draft":
        return Draft(copy_modules(module, copy_graph))

    def modules(self) -> Iterator[Any]:
        """Yields every module that holds a graph, the root first."""
        modules = self.root.modules()
        return (m for m in modules if isinstance(getattr(m, "graph", None), fx.Graph))

    def weight(self, node: fx.Node) -> torch.Tensor | None:
        """Returns the stored tensor that a node stands for."""
        if node.op != "get_attr" or node.graph is not self.root.graph:
            return None
        tensor = operator.attrgetter(str(node.target))(self.root)
        return tensor if isinstance(tensor, torch.Tensor) else None

    def is_replaceable(self, node: fx.Node) -> bool:
        """Whether ``load_state_dict`` can give a stored tensor other values."""
        return is_in_state_dict(self.root, str(node.target))

    def read_only_weight(self, node: fx.Node) -> torch.Tensor | None:
        """Returns the stored tensor, if it has data and the program never writes to it."""
        tensor = self.weight(node)
        if tensor is None or tensor.is_meta or is_fake(tensor) or node in self.written:
            return None
        return tensor

    def constant(self, node: fx.Node) -> torch.Tensor | None:
        """Returns the stored tensor, if it will hold the same values whenever the program runs."""
        tensor = self.read_only_weight(node)
        return None if tensor is None or self.is_replaceable(node) else tensor

    @functools.cached_property
    def written(self) -> set[fx.Node]:
        """Returns the nodes whose memory the program writes to."""
        graph, written = self.root.graph, written_bases(self.root) if self.has_mutation else set()
        # Several nodes may fetch one attribute.
        names = {node.target for node in written if node.op == "get_attr"}
        return written | {n for n in graph.find_nodes(op="get_attr") if n.target in names}

    def compile(self) -> None:
        """Makes the edited graphs ready to run."""
        for module in self.modules():
            if self.layouts_changed:  # `view` depends on strides; `reshape` views where it can.
                for view in module.graph.find_nodes(op="call_function", target=aten.view.default):
                    view.target = aten.reshape.default
            if isinstance(module, fx.GraphModule):
                module.recompile()


def _record_missing_values(graph: fx.Graph) -> None:
    """Fills in missing ``meta["val"]``.

    Other libraries insert nodes without it, and count on the exporter's retrace.
    """
    for node in graph.nodes:
        is_missing = node.op == "call_function" and "val" not in node.meta and node.users
        if is_missing and all("val" in source.meta for source in node.all_input_nodes):
            like = [given.meta.get("val") for given in graph.find_nodes(op="placeholder")]
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
            with fake_mode_of(like), contextlib.suppress(Exception):  # `value_of` reports it.
                node.meta["val"] = run_fake(node.target, args, kwargs)


def copy_graph(source: fx.Graph) -> fx.Graph:
    graph = empty_graph_like(source)
    copies: dict[fx.Node, fx.Node] = {}
    for node in source.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, node.name, node.type)
        copies[node].meta.update(node.meta)
        if copies[node].name != node.name:  # FX renames an input called `input`.
            copies[node].name = node.name
    return graph
