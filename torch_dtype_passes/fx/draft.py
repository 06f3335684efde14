"""A copy of an ExportedProgram that passes may edit."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind

from ..compat.fakes import is_fake
from ..compat.programs import copy_guards
from ..compat.tracing_lock import TRACING_LOCK
from ..rules.schemas import aten
from .aliasing import Aliases
from .nodes import mutates


class Draft:
    """The graphs are copied and the weights shared, so the original is never touched."""

    def __init__(self, exported: ExportedProgram) -> None:
        self._original = exported
        self.root = _copy_module(exported.graph_module)
        self.state_dict = dict(exported.state_dict)
        self.constants = dict(exported.constants)
        self.example_inputs = exported.example_inputs
        self._names = {node: node.name for node in self.root.graph.nodes}
        self._successors: dict[fx.Node, fx.Node] = {}
        placeholders = self.root.graph.find_nodes(op="placeholder")
        self.inputs = dict(zip(placeholders, exported.graph_signature.input_specs, strict=True))
        self.output_specs = exported.graph_signature.output_specs
        self.has_mutation = any(mutates(n) for m in self.modules() for n in m.graph.nodes)
        self.layouts_changed = False

    def modules(self) -> Iterator[Any]:
        """Every module that holds a graph, the root first."""
        return (module for module in self.root.modules() if hasattr(module, "graph"))

    def record_replacement(self, old: fx.Node, new: fx.Node) -> None:
        self._successors[old] = new

    def weight(self, node: fx.Node) -> torch.Tensor | None:
        """The stored tensor behind a placeholder."""
        spec = self.inputs.get(node)
        if spec is None or spec.kind == InputKind.USER_INPUT or spec.target is None:
            return None
        tensor = self.state_dict.get(spec.target, self.constants.get(spec.target))
        return tensor if isinstance(tensor, torch.Tensor) else None

    def constant(self, node: fx.Node) -> torch.Tensor | None:
        """The stored tensor behind a placeholder, if it has data that the program cannot change."""
        tensor = self.weight(node)
        if tensor is None or tensor.is_meta or is_fake(tensor) or node in self._written:
            return None
        return tensor

    @functools.cached_property
    def _written(self) -> set[fx.Node]:
        targets = {spec.target for spec in self.output_specs if spec.target}
        written = {node for node, spec in self.inputs.items() if spec.target in targets}
        aliases = Aliases()
        for node in filter(mutates, self.root.graph.nodes):
            for operand in (
                node.all_input_nodes[:1] if "out" not in node.kwargs else node.all_input_nodes
            ):
                written |= aliases.bases(operand)
        return written

    def set_weight(self, node: fx.Node, tensor: torch.Tensor) -> None:
        target = str(self.inputs[node].target)
        (self.state_dict if target in self.state_dict else self.constants)[target] = tensor

    def finish(self) -> ExportedProgram:
        for module in self.modules():
            if self.layouts_changed:  # `view` depends on strides; `reshape` views where it can.
                for view in module.graph.find_nodes(op="call_function", target=aten.view.default):
                    view.target = aten.reshape.default
            if isinstance(module, fx.GraphModule):
                module.recompile()
        with TRACING_LOCK:
            program = ExportedProgram(
                root=self.root,
                graph=self.root.graph,
                graph_signature=self._signature(),
                state_dict=self.state_dict,
                range_constraints=dict(self._original.range_constraints),
                module_call_graph=self._module_call_graph(),
                example_inputs=self.example_inputs,
                constants=self.constants,
                verifiers=self._original.verifiers,
            )
        program.graph_module.meta.update(self._original.graph_module.meta)
        copy_guards(self._original, program)
        return program

    def _signature(self) -> ExportGraphSignature:
        outputs = self.root.graph.output_node().args[0]
        return ExportGraphSignature(
            [dataclasses.replace(spec, arg=copy.copy(spec.arg)) for spec in self.inputs.values()],
            [
                dataclasses.replace(spec, arg=_named(spec.arg, getattr(output, "name", None)))
                for spec, output in zip(self.output_specs, outputs, strict=True)
            ],
        )

    def _module_call_graph(self) -> list[Any]:
        names = {}
        for node, name in self._names.items():
            while node in self._successors:
                node = self._successors[node]
            names[name] = node.name
        entries = [copy.copy(entry) for entry in self._original.module_call_graph]
        for entry in entries:
            if entry.signature is not None:
                entry.signature = dataclasses.replace(
                    entry.signature,
                    inputs=[_named(arg, names.get(arg.name)) for arg in entry.signature.inputs],
                    outputs=[_named(arg, names.get(arg.name)) for arg in entry.signature.outputs],
                )
        return entries


def _named(argument: Any, name: str | None) -> Any:
    return dataclasses.replace(argument, name=name or argument.name)


class _Root(torch.nn.Module):
    """Holds the top graph. A GraphModule would generate its code, only to be thrown away."""

    graph: fx.Graph


def _copy_module(source: fx.GraphModule) -> Any:
    holder = _Root()
    holder.graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in source.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = holder.graph.create_node(
            node.op, node.target, args, kwargs, node.name, node.type
        )
        copies[node].meta.update(node.meta)
        if copies[node].name != node.name:  # FX renames an input called `input`.
            copies[node].name = node.name
        if node.op == "get_attr" and not hasattr(holder, node.target):
            setattr(holder, node.target, _copy_attribute(getattr(source, node.target)))
    return holder


def _copy_attribute(attribute: Any) -> Any:
    if not isinstance(attribute, fx.GraphModule):
        return attribute
    holder = _copy_module(attribute)
    module = fx.GraphModule(holder, holder.graph)
    module.meta.update(attribute.meta)
    return module
