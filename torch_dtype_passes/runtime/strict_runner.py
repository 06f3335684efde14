"""Runs an ONNX graph with true half rounding, on onnxruntime's CPU provider.

That provider computes float16 in float32 and skips the rounding between ops, so ``300 * 300 / 300``
gives 300 where a GPU gives inf. Here each half op becomes cast up, op, cast down, and graph
optimizations are off, so every rounding happens.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ..compat.tracing_lock import graph_work
from ..errors import InputError
from ..onnx.files.weights import (
    LARGEST_IN_MEMORY,
    load_small_weights,
    load_weights_that_fit,
    move_external_weights_out_of_bodies,
)
from ..onnx.graph.builder import note_opset
from ..onnx.graph.nodes import (
    ONNX_HALVES,
    TO_TORCH,
    DataType,
    is_op,
    is_used,
    operand,
    opset_of,
    values_read,
)
from ..onnx.legalization.backend import Backend
from ..onnx.passes.inline_functions import InlineFunctions
from ..onnx.passes.legalize import Legalize
from ..onnx.passes.make_names_unique import MakeNamesUnique
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..targets.onnxruntime_arm64.backend import OnnxruntimeArm64
from ..targets.onnxruntime_cpu.backend import OnnxruntimeCpu
from ..targets.onnxruntime_cpu.session import tensor_from_ort, tensor_to_ort, to_ort
from ..targets.portable.backend import Portable
from ..targets.portable.fusion_guards import FUSION_GUARDS
from ..targets.rounding.steps import IS_INNER, SEED
from .feeds import checked_feeds, fed_inputs, fits_a_tensor, require_tensors
from .python_nodes import runs_in_python
from .rounding import Rounding
from .segments import Segment, split, whole


@dataclass(eq=False)
class Probe:
    """One result of one op."""

    node: ir.Node
    dtype: torch.dtype  # What the graph stores it in.
    unrounded: ir.Value  # The same result before it is rounded to that dtype.
    operands: tuple["Probe", ...] = field(repr=False)
    name: str | None
    position: int  # Among the node's outputs.


class StrictRunner:
    """Runs a graph with every half rounding.

    With a ``target``, it also has the roundings and the faults of that backend's kernels.

    The results of nodes for which ``rounds`` is false are passed on in float32.
    """

    @graph_work()
    def __init__(
        self,
        model: ir.Model,
        target: Backend | None = None,
        rounds: Callable[[ir.Node], bool] = lambda node: True,
    ) -> None:
        self._model = model = model.clone()
        load_small_weights(model)
        InlineFunctions()(model)
        move_external_weights_out_of_bodies(model)
        SettleDtypes()(model)
        note_opset(model)
        rounding = Rounding(target, rounds)
        rounding.write_out_kernels(model)
        faulty = {node for node in model.graph.all_nodes() if _has_the_cpus_faults(node, target)}
        require_tensors(model)
        self._seed = model.meta.get(SEED)
        self.inputs = [value for value in fed_inputs(model) if value is not self._seed]
        probes = _find_probes(model.graph)
        self.output_probes = [probes.get(value) for value in model.graph.outputs]
        rounding.write_out_casts(model)
        backend = OnnxruntimeCpu(opset_of(model))
        unfused = {node for node in model.graph.all_nodes() if is_op(node, *FUSION_GUARDS)}
        Legalize(backend, advise=False, as_is=faulty | unfused)(model)
        _follow_rewrites(probes.values(), model.graph)
        MakeNamesUnique()(model)
        self.probes = [probe for probe in probes.values() if probe.unrounded.graph is not None]

    @property
    def has_noise(self) -> bool:
        """Whether it foresees a sum's error by noise, of which each ``draw`` gives another."""
        return self._seed is not None

    def __call__(self, *inputs: Any, draw: int = 0) -> list[torch.Tensor]:
        """Returns the graph's outputs for tensors and numbers in the order of its inputs."""
        return self._run(self._segments, {}, inputs, lambda probe, tensor: None, draw)

    def for_many_calls(self) -> "StrictRunner":
        """Converts the weights once and keeps them in one session, if they fit into one."""
        weights = (value.const_value for value in self._model.graph.initializers.values())
        size = sum(4 * tensor.size for tensor in weights if tensor is not None)
        fits = (
            size * (1 + self.has_noise) <= LARGEST_IN_MEMORY
        )  # The noise needs their squares too.
        if fits and not any(map(runs_in_python, self._model.graph)):
            load_weights_that_fit(self._model)
            once, main = whole(self._model)
            if once is not None:
                for value, result in zip(once.outputs, once.run({}), strict=True):
                    value.const_value = ir.tensor(tensor_from_ort(result))
            self._segments = [main] if main.outputs else []
        return self

    def watch(
        self, inputs: Sequence[Any], observe: Callable[[Probe, torch.Tensor], None]
    ) -> list[torch.Tensor]:
        """Runs the graph, and shows each probe's unrounded value to ``observe``."""
        return self._run(*self._probed_segments, inputs, observe)

    @functools.cached_property
    def _segments(self) -> list[Segment]:
        return split(self._model)

    @functools.cached_property
    def _probed_segments(self) -> tuple[list[Segment], dict[ir.Value, list[Probe]]]:
        probes: dict[ir.Value, list[Probe]] = {}
        for probe in self.probes:
            probes.setdefault(probe.unrounded, []).append(probe)
        return split(self._model, probes), probes

    def _run(
        self,
        segments: list[Segment],
        probes: Mapping[ir.Value, list[Probe]],
        inputs: Sequence[Any],
        observe: Callable[[Probe, torch.Tensor], None],
        draw: int = 0,
    ) -> list[torch.Tensor]:
        given = map(tensor_to_ort, checked_feeds(self.inputs, inputs))
        alive = dict(zip(self.inputs, given, strict=True))
        if self._seed is not None:
            alive[self._seed] = to_ort(np.array(1 + draw / 7, np.float32), DataType.FLOAT)

        def read(value: ir.Value) -> Any:
            if value in alive:
                return alive[value]
            if value.const_value is None:
                raise InputError(
                    f"The weight {value.name!r} has no data. Export with export_params=True."
                )
            return to_ort(value.const_value.numpy(), value.const_value.dtype)

        def show(value: ir.Value) -> None:
            for probe in probes.get(value, ()):
                observe(probe, tensor_from_ort(read(value)))

        for value in (value for value in probes if value.producer() is None):
            show(value)
        for segment in segments:
            feeds = {value.name: read(value) for value in segment.inputs}
            alive.update(zip(segment.outputs, segment.run(feeds), strict=True))
            for value in segment.outputs:
                show(value)
            for value in segment.finished:
                alive.pop(value, None)
        return [tensor_from_ort(read(value)) for value in self._model.graph.outputs]


def _has_the_cpus_faults(node: ir.Node, target: Backend | None) -> bool:
    """Whether the target shares a fault of the CPU provider at this node.

    Otherwise the simulation works around it.
    """
    if target is None or not is_op(node, *OnnxruntimeCpu.workarounds):
        return False
    if target.fallback:
        return is_op(node, *Portable.workarounds) or not target.runs_as_it_is(node)
    return isinstance(target, OnnxruntimeCpu | OnnxruntimeArm64)


def _follow_rewrites(probes: Iterable[Probe], graph: ir.Graph) -> None:
    """Points the probe of a node that a workaround replaced at the value that took its name."""
    values = {value.name: value for node in graph for value in node.outputs if value.name}
    for probe in (probe for probe in probes if probe.unrounded.graph is None):
        probe.unrounded = values.get(probe.unrounded.name or "", probe.unrounded)


def _find_probes(graph: ir.Graph) -> dict[ir.Value, Probe]:
    probes: dict[ir.Value, Probe] = {}
    behind: dict[ir.Value, tuple[Probe, ...]] = {}  # For a step inside a kernel, which has none.
    for node in graph:
        read = ((probes[v],) if v in probes else behind.get(v, ()) for v in values_read(node))
        operands = tuple(dict.fromkeys(itertools.chain(*read)))
        if node.meta.get(IS_INNER):
            behind |= dict.fromkeys(node.outputs, operands)
            continue
        for position, value in enumerate(node.outputs):
            if is_used(value) and fits_a_tensor(value):
                unrounded = (
                    operand(node) if is_op(node, "Cast") and value.dtype in ONNX_HALVES else value
                )
                dtype = TO_TORCH[value.dtype]
                probes[value] = Probe(node, dtype, unrounded, operands, value.name, position)
    return probes
