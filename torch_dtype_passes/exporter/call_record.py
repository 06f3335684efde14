"""How a graph's interface maps to the call that it was exported from, and readable names for it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import onnx_ir as ir
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from ..compat.onnx_exporter import rename_axes
from ..compat.trees import by_path
from ..fx.nodes import named_arguments
from .capture.kv_caches import IN_A_CACHE

_CALL_KEY = "pkg.torch_dtype_passes.call"


@dataclass(frozen=True)
class CallRecord:
    """Maps a graph's inputs and outputs to places in the call.

    Each place is a path, such as ``past_key_values.0.key``.

    Attributes:
        inputs: The place of each of the graph's inputs.
        constants: The ``repr`` of each argument that the graph holds fixed.
        results: The ``repr`` of each part of the result that is the same in every call.
        written: The place of each argument that the call writes to.
        buffers: The name of each buffer that carries state. They are the graph's last inputs. The
            next values of ``written`` and then of these are its last outputs.
    """

    inputs: list[str]
    constants: dict[str, str]
    results: dict[str, str]
    written: Sequence[str] = ()
    buffers: Sequence[str] = ()

    @property
    def state(self) -> list[str]:
        return [*self.written, *self.buffers]

    @property
    def flags(self) -> dict[str, bool]:
        pairs = self.constants.items()
        return {
            name: text == "True"
            for name, text in pairs
            if text in ("True", "False") and "." not in name
        }

    def with_state(self, places: Sequence[str | int]) -> "CallRecord":
        """Returns the record with these states.

        Each is an argument's position, or a buffer's name.
        """
        written = [self.inputs[place] for place in places if isinstance(place, int)]
        return replace(self, written=written, buffers=[p for p in places if isinstance(p, str)])

    def name_next_values(self, model: ir.Model, named: int = 0) -> None:
        """Names each state's output after its input.

        The first ``named`` outputs keep the user's names.
        """
        inputs, outputs = model.graph.inputs, model.graph.outputs
        positions = [*map(self.inputs.index, self.written), *range(len(self.inputs), len(inputs))]
        for output, position in enumerate(positions, start=len(outputs) - len(positions)):
            if output >= named:
                outputs[output].name = f"{inputs[position].name}.next"

    @staticmethod
    def of_program(program: ExportedProgram) -> "CallRecord":
        specs = program.graph_signature.input_specs
        given = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
        positional, keywords = named_arguments(program, given)
        places = by_path(positional | keywords)
        paths = {id(arg): path for path, arg in places.items()}  # A class may hide its leaves.
        inputs = [paths.get(id(a), a.name) for a in given if not isinstance(a, ConstantArgument)]
        return CallRecord(inputs, _constants_in(places), _constants_in(_results_of(program)))

    @staticmethod
    def of_model(model: ir.Model) -> "CallRecord | None":
        """Reads the record from a model.

        Returns None for a graph from elsewhere, or one whose inputs have changed since.
        """
        data = json.loads(model.metadata_props.get(_CALL_KEY, "{}"))
        count = sum(not value.is_initializer() for value in model.graph.inputs)
        if "inputs" not in data or len(data["inputs"]) + len(data.get("buffers", ())) != count:
            return None
        state = data.get("written", ()), data.get("buffers", ())
        return CallRecord(data["inputs"], data["constants"], data.get("results", {}), *state)

    def store_in(self, model: ir.Model) -> None:
        model.metadata_props[_CALL_KEY] = json.dumps(asdict(self))


def _results_of(program: ExportedProgram) -> dict[str, Any]:
    specs = program.graph_signature.output_specs
    given = [spec.arg for spec in specs if spec.kind == OutputKind.USER_OUTPUT]
    return by_path(program.call_spec.out_spec.unflatten(given))


def _constants_in(places: Mapping[str, Any]) -> dict[str, str]:
    return {p: repr(arg.value) for p, arg in places.items() if isinstance(arg, ConstantArgument)}


def readable_names(program: ExportedProgram) -> tuple[list[str], list[str]]:
    """Returns the paths of the graph's inputs and outputs as names.

    A cache has the names that its consumers look for, unless the model takes several.
    """
    inputs = CallRecord.of_program(program).inputs
    if len(set(names := [consumer_name(path, "past") for path in inputs])) == len(inputs):
        inputs = names
    outputs: list[str] = []
    for path, arg in _results_of(program).items():
        if not isinstance(arg, ConstantArgument):
            name = consumer_name(path, "present")
            name = name if name[:1].isidentifier() else f"output.{name}".rstrip(".")
            while name in inputs or name in outputs:
                name += "_out"
            outputs.append(name)
    return inputs, outputs


def consumer_name(path: str, time: Literal["past", "present"]) -> str:
    """Names a cache's tensor as optimum and transformers.js do. Any other path stays."""
    if not (found := IN_A_CACHE.fullmatch(path)):
        return path
    if found["state"]:
        return f"{time}_{found['state']}.{found['layer']}"
    return f"{'past_key_values' if time == 'past' else time}.{found['layer']}.{found['keys']}"


def name_axes(model: ir.Model, names: Mapping[str, Sequence[str | None]]) -> None:
    """Renames the dynamic axes. ``names`` lists those of each input, by its path."""
    record = CallRecord.of_model(model)
    renamed: dict[str, str] = {}
    for path, value in zip(record.inputs if record else (), model.graph.inputs, strict=False):
        for axis, name in zip(value.shape or (), names.get(path, ()), strict=False):
            if name and not isinstance(axis, int) and str(axis).isidentifier():
                renamed.setdefault(str(axis), name)
    rename_axes(model, renamed)
