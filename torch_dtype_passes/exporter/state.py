"""State that a model carries from call to call becomes an input, and an output ``<name>.next``."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.nn.modules.module import register_module_buffer_registration_hook

from ..compat.fakes import is_fake
from ..compat.operators import SET_DATA
from ..compat.trees import tree_leaves, tree_map
from ..errors import DtypeError
from ..fx.aliasing import share_memory
from ..fx.nodes import input_specs, reads_only_shape, value_of
from ..fx.program_draft import ProgramDraft
from ..rules.schemas import aten


@dataclass(frozen=True)
class CarriedState:
    """A tensor that a call writes to, with the name of its next value in the functional program.

    Attributes:
        place: A buffer's name, or an argument's position among the graph's inputs.
    """

    place: str | int
    next_value: str


def carried_state(program: ExportedProgram) -> list[CarriedState]:
    """Finds the arguments that a program updates, and the buffers that a later call reads."""
    signature, graph = program.graph_signature, program.graph
    inputs = input_specs(program).items()
    nodes = {n: spec for n, spec in inputs if not isinstance(spec.arg, ConstantArgument)}
    outputs = list(zip(graph.output_node().args[0], signature.output_specs, strict=True))
    written = {spec.target: value for value, spec in outputs if spec.target}
    following = {
        node: written[name]
        for node, spec in nodes.items()
        if (name := spec.target or node.name) in written
    }
    arguments = [node for node, spec in nodes.items() if spec.kind == InputKind.USER_INPUT]
    pending = [value for value, spec in outputs if spec.kind == OutputKind.USER_OUTPUT]
    pending, read = [*pending, *arguments] if following else [], set()
    while pending:
        if isinstance(node := pending.pop(), fx.Node) and node not in read:
            read.add(node)
            pending += [following.get(node), *_read_by(node)]
    places: dict[fx.Node, str | int] = {node: position for position, node in enumerate(arguments)}
    places |= {node: spec.target for node, spec in nodes.items() if spec.target and node in read}
    names = {node: spec.target for node, spec in nodes.items()}  # A weight's value has this name.
    return [
        CarriedState(place, names.get(value) or value.name)
        for node, place in places.items()
        if (value := following.get(node))
    ]


def _read_by(node: fx.Node) -> list[fx.Node]:
    if not reads_only_shape(node):
        return node.all_input_nodes
    return [
        other for other in tree_leaves((node.args[1:], node.kwargs)) if isinstance(other, fx.Node)
    ]


def expose_state(graph: ir.Graph, states: Sequence[CarriedState]) -> None:
    """Makes each state an input and an output.

    The translation must be fresh, so that it still computes the next values.
    """
    values = ir.convenience.create_value_mapping(graph) if states else {}
    for state in states:
        if isinstance(state.place, str):
            graph.inputs.append(current := graph.initializers.pop(state.place))
            current.const_value = None
        else:
            current = graph.inputs[state.place]
        value, name = values[state.next_value], f"{current.name}.next"
        if value.shape == current.shape:
            graph.append(last := ir.node("Identity", [value], name=name))
        else:  # For `state.copy_(x)` torch returns `x` itself, even one that broadcasts.
            graph.append(shape := ir.node("Shape", [current]))
            graph.append(last := ir.node("Expand", [value, *shape.outputs], name=name))
        (result,) = last.outputs
        result.name, result.type, result.shape = name, current.type, current.shape
        graph.outputs.append(result)


@contextlib.contextmanager
def recording_assigned_buffers(
    model: torch.nn.Module,
) -> Iterator[tuple[set[str], contextlib.AbstractContextManager[None]]]:
    """Yields their names, and a context for the capture that is not strict.

    A capture drops ``self.steps = self.steps + 1`` in a submodule. In that context, each such
    assignment becomes a write to the old tensor, once the model has returned.
    """
    paths, names = {id(module): path for path, module in model.named_modules()}, set()
    replaced: dict[tuple[torch.nn.Module, str], Any] = {}

    def note(module: torch.nn.Module, name: str, value: torch.Tensor | None) -> Any:
        if id(module) not in paths or (old := getattr(module, name, value)) is value:
            return None
        names.add(f"{paths[id(module)]}.{name}".lstrip("."))
        if not (is_fake(old) and is_fake(value)) or value is None:
            return None
        replaced.setdefault((module, name), old)
        return value.clone()  # It may be another buffer, which is overwritten too.

    def write(_: torch.nn.Module, __: Any, result: Any) -> Any:
        if not replaced:
            return None
        olds = list(replaced.values())
        result = tree_map(lambda x: x.clone() if share_memory(x, olds) else x, result)
        for (module, name), old in replaced.items():
            if (new := getattr(module, name)) is not None and str(new.shape) == str(old.shape):
                old.copy_(new.detach())
        replaced.clear()
        return result

    @contextlib.contextmanager
    def writing_back() -> Iterator[None]:
        with model.register_forward_hook(write):  # It breaks the strict capture of torch 2.9.
            yield

    with register_module_buffer_registration_hook(note):
        yield names, writing_back()


def require_recorded_updates(program: ExportedProgram, assigned: Collection[str]) -> None:
    """Refuses a program that reads a buffer and lacks its update, or that changes its shape."""
    if not assigned and not program.graph.find_nodes(op="call_function", target=SET_DATA):
        return
    draft = ProgramDraft(program)
    for node, spec in draft.inputs.items():
        sets_data = any(user.target is SET_DATA and user.args[0] is node for user in node.users)
        writes = [u for u in node.users if u.target is aten.copy_.default and u.args[0] is node]
        is_lost = spec.target in assigned and not (writes or node in draft.written)
        is_resized = any(
            str(value_of(w.args[1]).shape) != str(value_of(node).shape) for w in writes
        )
        is_read = node.users.keys() - writes
        if is_read and (
            is_lost
            or (sets_data and spec.kind == InputKind.BUFFER)
            or (is_resized and spec.target in assigned)
        ):
            raise DtypeError(
                f"The model replaces its buffer {spec.target!r} in each call, which torch cannot "
                "record here. Update it with copy_(), or make it an argument and a result."
            )
