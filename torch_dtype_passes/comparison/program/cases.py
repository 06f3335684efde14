"""A sample, with the program that takes it and its values in the order of the ONNX graph."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind, OutputSpec, TensorArgument

from ...compat.tracing_lock import graph_work
from ...compat.trees import by_path, tree_leaves, tree_map
from ...errors import InputError
from ...exporter.call_record import CallRecord
from ...exporter.capture.adapters import for_caches
from ...exporter.capture.module_runs import run_module
from ...exporter.capture.program import capture
from ...fx.autocast import note_current_state
from ...fx.nodes import all_nodes, dtype_of, user_inputs
from ...fx.program_draft import ProgramDraft
from ...onnx.graph.nodes import TO_TORCH
from ...rules.lattice import HALVES
from ...samples.calls import Call, Model, arranged_for, as_keywords, misfit, read_sample
from ...samples.loop_calls import Wanted, plain_call, wanted_by
from ...samples.neutral_values import NeutralValues
from ..baseline import Baseline
from ..choices import Choices
from .baseline import ProgramBaseline
from .runs import WidenedMode

_KEPT_CAPTURES = 8


@dataclass(frozen=True, eq=False)
class Case:
    """The `Reference` of a module or a program. ``program`` is the model, or its capture."""

    number: int
    name: str
    model: Model
    program: ExportedProgram
    call: Call
    record: CallRecord | None = None  # The graph's, which says what state it carries.

    @property
    def has_half(self) -> bool:
        return any(dtype_of(node) in HALVES for node in all_nodes(self.program.graph_module))

    def baseline(self, choices: Choices) -> Baseline:
        state = self.record.state if self.record else []
        program = self._returning_state(self.record) if self.record and state else self.program
        try:
            baseline = ProgramBaseline(program, self.call, choices, state)
        except (AssertionError, IndexError, RuntimeError) as error:
            raise InputError(
                f"The model itself fails on {self.name} ({error}). Give inputs that it accepts."
            ) from error
        if isinstance(self.model, torch.nn.Module):
            baseline.defer_to(functools.partial(_result, self.model, self.call, self.name))
        return baseline

    def _returning_state(self, record: CallRecord) -> ExportedProgram:
        """Returns the program, with each state as it is after the call as one more output."""
        draft, paths = ProgramDraft(self.program), iter(CallRecord.of_program(self.program).inputs)
        output = draft.root.graph.output_node()
        returned = dict(
            zip((spec.target for spec in draft.output_specs), output.args[0], strict=True)
        )
        # A functional program returns the new value, and any other has written it by then.
        final = {
            spec.target or next(paths): returned.get(spec.target or node.name, node)
            for node, spec in draft.inputs.items()
            if not isinstance(spec.arg, ConstantArgument)
        }
        if missing := [name for name in record.state if name not in final]:
            raise self.misfit(f"the graph updates {missing}, which the model does not have")
        added: list[Any] = [final[name] for name in record.state]
        output.args = ((*output.args[0], *added),)
        specs = (OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None) for n in added)
        draft.output_specs = [*draft.output_specs, *specs]
        return draft.finish()

    def misfit(self, problem: str) -> InputError:
        return misfit(self.model, self.name, problem)

    def feeds(self, inputs: Sequence[ir.Value], source: ExportedProgram | None) -> list[Any]:
        call = arranged_for(self.program, self.call)
        assert call is not None
        stored = {**self.program.state_dict, **self.program.constants}
        buffers = [stored.get(name) for name in (self.record.buffers if self.record else ())]
        own_inputs = inputs[: len(inputs) - len(buffers)]
        names, leaves = [node.name for node in user_inputs(self.program)], tree_leaves(tuple(call))
        by_name = by_path(as_keywords(self.program, call).kwargs)
        by_name |= zip(names, leaves, strict=True)
        if source is not None and (own := arranged_for(source, as_keywords(self.program, call))):
            leaves = tree_leaves(tuple(own))
        elif all(value.name in by_name for value in own_inputs):
            leaves = [by_name[str(value.name)] for value in own_inputs]
        feeds = [leaves[position] for position in positions_in_onnx(leaves, len(own_inputs))]
        feeds += (buffer.detach() for buffer in buffers if buffer is not None)
        for position, (value, feed) in enumerate(zip(inputs, feeds, strict=False)):
            if getattr(feed, "dtype", None) == torch.float32 and TO_TORCH[value.dtype] in HALVES:
                feeds[position] = feed.to(TO_TORCH[value.dtype])
        return feeds


def positions_in_onnx(values: Sequence[Any], count: int) -> list[int]:
    """Returns the positions of the values that a graph has.

    It lacks None, and the numbers that export took for constants.
    """
    numbers = [i for i, value in enumerate(values) if isinstance(value, torch.Tensor | int | float)]
    return numbers if len(numbers) == count else [i for i in numbers if torch.is_tensor(values[i])]


def read_cases(
    model: Model, samples: Iterable[tuple[str, Any]], is_lowered: bool, graph: ir.Model
) -> Iterator[Case]:
    """Yields a case for each sample.

    For a lowered graph, half samples are widened for the float32 model.
    """
    wanted, record = wanted_by(graph), CallRecord.of_model(graph)
    widen = is_lowered and HALVES.isdisjoint(_dtypes_taken(model))
    captures: dict[str, tuple[torch.nn.Module, ExportedProgram]] = {}
    neutral = None
    for number, (name, sample) in enumerate(samples):
        if isinstance(model, ExportedProgram):
            call = read_sample(model, _with_plain_keywords(sample, wanted), name, widen=widen)
            yield Case(number, name, model, model, call, record)
            continue
        call = read_sample(model, sample, name, widen=widen)
        if record:
            neutral = neutral or NeutralValues(model, wanted, record.flags, checks_each=True)
            call = neutral.completed(call)
        if (module := for_caches(model, *call)) is not model:
            call = read_sample(module, plain_call(model.forward, call, wanted), name, widen=widen)
        key = repr(tree_map(_without_data, tuple(call)))
        captures[key] = captures.pop(key) if key in captures else _captured(module, call, name)
        if len(captures) > _KEPT_CAPTURES:
            del captures[next(iter(captures))]
        yield Case(number, name, *captures[key], call, record)


def _with_plain_keywords(sample: Any, wanted: Wanted) -> Any:
    """Unpacks the caches in a recorded call. A program that was lowered from one takes tensors."""
    return plain_call(lambda *args: None, sample, wanted) if isinstance(sample, Call) else sample


def _dtypes_taken(model: Model) -> set[torch.dtype | None]:
    if isinstance(model, ExportedProgram):
        return {dtype_of(node) for node in user_inputs(model)}
    return {parameter.dtype for parameter in model.parameters()}


def _without_data(value: Any) -> Any:
    return (value.dtype, value.shape, value.device) if isinstance(value, torch.Tensor) else value


def _captured(
    module: torch.nn.Module, call: Call, name: str
) -> tuple[torch.nn.Module, ExportedProgram]:
    try:
        with graph_work():
            module, program = capture(module, *call, None)
    except Exception:
        _result(module, call, name)  # A sample that does not fit is the likelier cause.
        raise
    note_current_state(program.graph_module)
    return module, program


def _result(module: torch.nn.Module, call: Call, name: str, in_float64: bool = False) -> Any:
    try:
        return run_module(module, call, WidenedMode(torch.float64).widened if in_float64 else None)
    except Exception as error:  # Whatever the user's own code raises.
        raise misfit(module, name, f"it raises {error!r}") from error
