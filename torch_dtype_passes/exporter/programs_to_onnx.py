"""From a captured program to its final ONNX graph."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch.export import ExportedProgram
from torch.onnx import ONNXProgram

from ..backends.target import Target, as_target
from ..compat.onnx_exporter import default_opset
from ..compat.operators import OpOverload, autocast_disabled
from ..compat.tracing_lock import graph_work
from ..errors import InputError
from ..fx.passes.promote import Policy
from ..onnx.backend import NEWEST_OPSET
from ..onnx.lowering_record import lowering_record_of
from ..onnx.metadata import record_example_sizes
from ..onnx.passes.make_names_unique import MakeNamesUnique
from ..rules.opmath import Opmath
from ..rules.rule import Rule
from .call_record import CallRecord, name_axes
from .pipeline import finish_translation
from .saving import AtomicProgram
from .translating import translate


class Exporter:
    """The options of `export` that shape the graph, checked once for any number of programs."""

    def __init__(
        self,
        target: str | Target,
        opset_version: int | None,
        opmath: bool | Opmath = False,
        rules: Mapping[OpOverload, Rule] | None = None,
        decompositions: Mapping[OpOverload, Callable[..., Any]] | None = None,
        translations: Mapping[Any, Callable[..., Any]] | None = None,
    ) -> None:
        self.target, self.opset = as_target(target), opset_version or default_opset()
        if not isinstance(self.opset, int) or not 7 <= self.opset <= NEWEST_OPSET:
            raise InputError(
                f"The exporter cannot write opset_version={self.opset!r}. "
                f"Use one from 18 to {NEWEST_OPSET}."
            )
        self._translations = dict(translations or {})
        policy = Policy.of(opmath, rules, decompositions, self.opset)
        self.policy = dataclasses.replace(policy, translated=self._translations)

    @graph_work()
    def __call__(
        self, program: ExportedProgram, *, optimize: bool = True, keeps_names: bool = True
    ) -> ONNXProgram:
        """With ``keeps_names``, the outputs have the names that the stock exporter gives them."""
        with autocast_disabled():  # Its casts are in the graph from here on.
            result, states, guards = translate(
                program, self.policy, self.opset, self._translations, keeps_names
            )
        finish_translation(result.model, self.opset, optimize, self.target, guards)
        call = CallRecord.of_program(program).with_state([state.place for state in states])
        call.store_in(result.model)
        call.name_next_values(result.model)
        if record := lowering_record_of(program):
            name_axes(result.model, record.axis_names)
            record_example_sizes(result.model, program)
            record.for_graph(result.model).store_in(result.model)
            _name_outputs_as_in(program, result, len(states))
            MakeNamesUnique()(result.model)
        return AtomicProgram(result.model, result.exported_program)


def _name_outputs_as_in(lowered: ExportedProgram, program: ONNXProgram, states: int) -> None:
    """The retrace would name them after the casts that lowering put before them."""
    names = [name for name in lowered.graph_signature.user_outputs if isinstance(name, str)]
    graph = program.model.graph
    taken = {value.name for value in graph.inputs} | graph.initializers.keys()
    if len(names) == len(set(names) - taken) == len(graph.outputs) - states:
        for value, name in zip(graph.outputs, names, strict=False):
            value.name = name
