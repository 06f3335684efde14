"""From a captured program to its final ONNX graph."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import onnx_ir as ir
from torch.export import ExportedProgram
from torch.onnx import ONNXProgram

from ..compat.onnx_exporter import default_opset
from ..compat.operators import OpOverload, autocast_disabled
from ..compat.tracing_lock import graph_work
from ..errors import InputError
from ..fx.passes.promote import Policy
from ..onnx.files.save import AtomicProgram
from ..onnx.legalization.backend import NEWEST_OPSET
from ..onnx.passes.make_names_unique import MakeNamesUnique
from ..onnx.pipeline import run_pipeline
from ..rules.opmath import Opmath
from ..rules.rule import Rule
from ..targets.target import Target, as_target
from .call_record import CallRecord, name_axes
from .capture.kv_caches import is_of_the_encoder
from .pipeline import finish_translation, opset_passes, typing_passes
from .records import lowering_record_of, record_example_sizes, store_lowering_record, with_share_of
from .state import CarriedState
from .translation.opaque import opaque_translations
from .translation.translate import Translation, translate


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
        policy = Policy.of(opmath, rules, decompositions, self.opset)
        self._translations = dict(translations or {})
        self.policy = dataclasses.replace(policy, translated=self._translations)

    def with_opaque(self, ops: Collection[OpOverload]) -> "Exporter":
        """Returns an exporter that writes each call of these ops as one opaque node."""
        other = copy.copy(self)
        other._translations = self._translations | opaque_translations(ops)
        other.policy = dataclasses.replace(self.policy, translated=other._translations)
        return other

    @graph_work()
    def unoptimized(self, program: ExportedProgram) -> ir.Model:
        """Returns the typed translation, with no guards, and fitted to no target."""
        result, states, guards = self._translate(program, keeps_names=False)
        for _ in guards:
            result.model.graph.outputs.pop()
        run_pipeline([*opset_passes(self.opset), *typing_passes()], result.model)
        _call_record(program, states).store_in(result.model)
        return result.model

    def _translate(self, program: ExportedProgram, keeps_names: bool) -> Translation:
        with autocast_disabled():  # Its casts are in the graph from here on.
            return translate(program, self.policy, self.opset, self._translations, keeps_names)

    @graph_work()
    def __call__(
        self,
        program: ExportedProgram,
        *,
        optimize: bool = True,
        keeps_names: bool = True,
        is_lowered: bool = False,
    ) -> ONNXProgram:
        """Exports a program.

        With ``keeps_names``, the outputs have the names that the stock exporter gives them.
        ``is_lowered`` is for a lowered program that does not carry its record yet.
        """
        result, states, guards = self._translate(program, keeps_names)
        is_lowered |= (record := lowering_record_of(program)) is not None
        call = _call_record(program, states)
        held = [i for i, path in enumerate(call.inputs) if is_of_the_encoder(path)]
        finish_translation(
            result.model, self.opset, optimize, self.target, guards, is_lowered, held
        )
        call.store_in(result.model)
        call.name_next_values(result.model)
        if record:
            name_axes(result.model, record.axis_names)
            record_example_sizes(result.model, program)
            store_lowering_record(with_share_of(result.model, record), result.model)
            _name_outputs_as_in(program, result, len(states))
            MakeNamesUnique()(result.model)
        return AtomicProgram(result.model, result.exported_program)


def _call_record(program: ExportedProgram, states: Sequence[CarriedState]) -> CallRecord:
    return CallRecord.of_program(program).with_state([state.place for state in states])


def _name_outputs_as_in(lowered: ExportedProgram, program: ONNXProgram, states: int) -> None:
    """Restores the program's output names.

    A retrace would name them after the casts that lowering put before them.
    """
    names = [name for name in lowered.graph_signature.user_outputs if isinstance(name, str)]
    graph = program.model.graph
    taken = {value.name for value in graph.inputs} | graph.initializers.keys()
    if len(names) == len(set(names) - taken) == len(graph.outputs) - states:
        for value, name in zip(graph.outputs, names, strict=False):
            value.name = name
