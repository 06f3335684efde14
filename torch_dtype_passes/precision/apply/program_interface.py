"""The inputs and outputs of a lowered program: their dtypes and their names."""

import fnmatch
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ...compat.trees import leaf_paths, tree_leaves
from ...errors import InputError
from ...exporter.call_record import consumer_name
from ...fx.nodes import dtype_of, user_inputs
from ...fx.program_draft import ProgramDraft
from ...fx.rewriter import Rewriter
from ...rules.lattice import HALVES
from ...samples.calls import Call, as_keywords

_MAY_BE_HALF = {*HALVES, torch.float32}
_Dtypes = Sequence[torch.dtype | None]


@dataclass(frozen=True)
class Interface:
    """The half dtype of each flattened input and output, or None for one that is not half."""

    inputs: _Dtypes
    outputs: _Dtypes
    buffers: dict[str, torch.dtype]  # The half ones that the model writes to.
    output_names: Sequence[Any]

    @staticmethod
    def of(
        program: ExportedProgram, half: torch.dtype, lower_io: bool | Sequence[str]
    ) -> "Interface":
        """Returns the program's own interface, with what ``lower_io`` selects in ``half``."""
        values = [*user_inputs(program), *_user_outputs(program)]
        floats = [
            position for position, node in enumerate(values) if dtype_of(node) in _MAY_BE_HALF
        ]
        paths = [[]] * len(values) if isinstance(lower_io, bool) else _paths(program)
        count, buffers = len(user_inputs(program)), dict(program.named_buffers())

        def names_of(i: int) -> set[str]:
            in_file = consumer_name(".".join(paths[i]), "past" if i < count else "present")
            return {values[i].name, *_prefixes(paths[i]), *_prefixes(in_file.split("."))} - {""}

        chosen = select_io({i: names_of(i) for i in floats}, lower_io)
        dtypes = [
            half if i in chosen else dtype if (dtype := dtype_of(node)) in HALVES else None
            for i, node in enumerate(values)
        ]
        return Interface(
            dtypes[:count],
            dtypes[count:],
            {name: buffer.dtype for name, buffer in buffers.items() if buffer.dtype in HALVES},
            program.graph_signature.user_outputs,
        )

    def of_graph(self, program: ExportedProgram, model: ir.Model) -> tuple[_Dtypes, _Dtypes]:
        """Returns the dtypes by the positions in the program's graph, which lacks constants."""
        names = (node.name for node in user_inputs(program))
        inputs = dict(zip(names, self.inputs, strict=True))
        pairs = zip(_user_outputs(program), self.outputs, strict=True)
        outputs = [dtype for value, dtype in pairs if isinstance(value, fx.Node)]
        states = [None] * (len(model.graph.outputs) - len(outputs))
        return [inputs.get(str(value.name)) for value in model.graph.inputs], outputs + states

    def narrowed(self, program: ExportedProgram, call: Any) -> Call:
        """Converts a call of the float32 program to the dtypes that the lowered one takes."""
        pairs = zip(tree_leaves(tuple(call)), self.inputs, strict=True)
        leaves = [value.to(dtype) if dtype else value for value, dtype in pairs]
        return Call(*program.call_spec.in_spec.unflatten(leaves))

    def apply(self, draft: ProgramDraft) -> None:
        """Gives a draft whose interface is float32 these dtypes."""
        graph = draft.root.graph
        rewriter, output = Rewriter(draft, graph), graph.output_node()
        first = next(node for node in graph.nodes if node.op != "placeholder")
        inputs, outputs, written = iter(self.inputs), iter(self.outputs), {}
        for node, spec in draft.inputs.items():
            dtype, weight = None, draft.weight(node)
            if spec.kind == InputKind.USER_INPUT:
                dtype = written[node.name] = next(inputs)
            elif weight is not None and node in draft.written and spec.target in self.buffers:
                dtype = written[spec.target] = self.buffers[spec.target]
                draft.set_weight(node, weight.to(dtype))
            if dtype:
                rewriter.retype(node, [dtype])
                cast = rewriter.new_cast(node, torch.float32, "precision", first)
                node.replace_all_uses_with(cast, lambda user: user is not cast)  # noqa: B023

        def converted(value: Any, spec: Any) -> Any:
            is_seen = spec.kind == OutputKind.USER_OUTPUT
            dtype = next(outputs) if is_seen else written.get(spec.target)
            return rewriter.new_cast(value, dtype, "precision", output, value) if dtype else value

        output.args = (tuple(map(converted, output.args[0], draft.output_specs)),)

    def restore_names(self, draft: ProgramDraft) -> None:
        """Gives the outputs their old names.

        An output is named after its node, which may now be a cast.
        """
        nodes = {node.name: node for node in draft.root.graph.nodes}
        pairs = zip(draft.root.graph.output_node().args[0], draft.output_specs, strict=True)
        outputs = [value for value, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]
        named = set()
        for node, name in zip(outputs, self.output_names, strict=True):
            if not isinstance(node, fx.Node) or node in named or nodes.get(name) in named:
                continue
            if (holder := nodes.get(name)) not in draft.inputs and node not in draft.inputs:
                del nodes[node.name]
                if holder is not None and holder is not node:
                    free = (f"{name}_{number}" for number in itertools.count(1))
                    holder.name = next(other for other in free if other not in nodes)
                    nodes[holder.name] = holder
                node.name, nodes[name] = name, node
                named.add(node)


def _user_outputs(program: ExportedProgram) -> list[Any]:
    specs = program.graph_signature.output_specs
    pairs = zip(program.graph.output_node().args[0], specs, strict=True)
    return [value for value, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]


def _paths(program: ExportedProgram) -> list[list[str]]:
    """Returns where each input lies in the call, and each output in the result."""
    call, result = (spec.unflatten([0] * spec.num_leaves) for spec in program.call_spec)
    return [*leaf_paths(as_keywords(program, Call(*call)).kwargs), *leaf_paths(result)]


def _prefixes(path: Sequence[str]) -> list[str]:
    return [".".join(path[: length + 1]) for length in range(len(path))]


def select_io(floats: dict[int, set[str]], lower_io: bool | Sequence[str]) -> set[int]:
    """Returns the positions that ``lower_io`` selects.

    ``floats`` has the names of each float input and output.
    """
    if isinstance(lower_io, bool):
        return set(floats if lower_io else ())
    chosen = set()
    for pattern in lower_io:
        if not isinstance(pattern, str):
            raise TypeError(f"lower_io takes True, False, or names and patterns, not {pattern!r}.")
        matches = {
            position
            for position, names in floats.items()
            if pattern in names or any(fnmatch.fnmatchcase(name, pattern) for name in names)
        }
        if not matches:
            known = sorted({name for names in floats.values() for name in names}, key=len)
            raise InputError(
                f"lower_io names {pattern!r}, which is no float input or output. "
                f"Use a name or a pattern for some of {known[:40]}."
            )
        chosen |= matches
    return chosen
