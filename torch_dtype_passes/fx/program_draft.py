"""A copy of an ExportedProgram that passes may edit."""

import copy
import dataclasses
import functools
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind

from ..compat.graph_modules import copy_modules
from ..compat.programs import copy_guards, generating_code_lazily
from ..compat.tracing_lock import TRACING_LOCK
from .draft import Draft, copy_graph


class ProgramDraft(Draft):
    """A draft of a program. Its weights are placeholders, and its signature follows the edits."""

    def __init__(self, exported: ExportedProgram) -> None:
        super().__init__(_Root(exported.graph_module))
        self._original = exported
        self.state_dict = dict(exported.state_dict)
        self.constants = dict(exported.constants)
        self.example_inputs = exported.example_inputs
        self._names = {node: node.name for node in self.root.graph.nodes}
        placeholders = self.root.graph.find_nodes(op="placeholder")
        self.inputs = dict(zip(placeholders, exported.graph_signature.input_specs, strict=True))
        self.output_specs = exported.graph_signature.output_specs

    def weight(self, node: fx.Node) -> torch.Tensor | None:
        spec = self.inputs.get(node)
        if spec is None or spec.kind == InputKind.USER_INPUT or spec.target is None:
            return None
        tensor = self.state_dict.get(spec.target, self.constants.get(spec.target))
        return tensor if isinstance(tensor, torch.Tensor) else None

    def is_replaceable(self, node: fx.Node) -> bool:
        spec = self.inputs[node]
        return spec.kind == InputKind.PARAMETER or bool(spec.persistent)

    @functools.cached_property
    def written(self) -> set[fx.Node]:
        # A functional program returns a buffer's new value instead of writing it.
        returned = {spec.target for spec in self.output_specs if spec.target}
        return super().written | {n for n, spec in self.inputs.items() if spec.target in returned}

    def set_weight(self, node: fx.Node, tensor: torch.Tensor) -> None:
        target = str(self.inputs[node].target)
        (self.state_dict if target in self.state_dict else self.constants)[target] = tensor

    def finish(self) -> ExportedProgram:
        self.compile()
        with TRACING_LOCK, generating_code_lazily():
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
            while node in self.successors:
                node = self.successors[node]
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

    def __init__(self, source: fx.GraphModule) -> None:
        super().__init__()
        self.graph = copy_graph(source.graph)
        for name in (str(node.target) for node in self.graph.find_nodes(op="get_attr")):
            attribute = getattr(source, name)
            is_graph = isinstance(attribute, fx.GraphModule)
            setattr(self, name, copy_modules(attribute, copy_graph) if is_graph else attribute)
