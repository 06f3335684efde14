"""Runs an ONNX graph with true half rounding, on onnxruntime's CPU provider.

That provider computes float16 in float32 and skips the rounding between ops, so ``300 * 300 / 300``
gives 300 where a GPU gives inf. Here each half op becomes cast up, op, cast down, and graph
optimizations are off, so every rounding happens.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch

from ..errors import InputError
from ..onnx.graphs import (
    HALVES,
    READS_SHAPE,
    TO_TORCH,
    DataType,
    bodies,
    cast_before,
    is_op,
    is_used,
    name_of,
    operand,
    opset_of,
    values_read,
)
from ..onnx.passes.inline_functions import InlineFunctions
from ..onnx.passes.legalize import Legalize
from ..onnx.passes.make_names_unique import MakeNamesUnique
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..onnx.signatures import signature_of
from ..onnx.widening import retype_results
from .onnxruntime_cpu import OnnxruntimeCpu
from .segments import Segment, split
from .sessions import tensor_from_ort, tensor_to_ort, to_ort


@dataclass(frozen=True, eq=False)
class Probe:
    """One result of one op."""

    node: ir.Node
    dtype: torch.dtype  # What the graph stores it in.
    unrounded: ir.Value  # The same result before it is rounded to that dtype.
    operands: tuple["Probe", ...] = field(repr=False)
    name: str | None


class StrictRunner:
    def __init__(self, model: ir.Model) -> None:
        backend = OnnxruntimeCpu(opset_of(model))
        self._model = model = model.clone()
        InlineFunctions()(model)
        SettleDtypes()(model)
        self.inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        probes = _find_probes(model.graph)
        self.output_probes = [probes.get(value) for value in model.graph.outputs]
        for graph in model.graphs():
            _round_after_each_op(graph, backend.opset)
        Legalize(backend, advise=False)(model)
        MakeNamesUnique()(model)
        self.probes = [probe for probe in probes.values() if probe.unrounded.graph is not None]

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        """The graph's outputs for tensors and numbers in the order of its inputs."""
        return self._run(self._segments, inputs, {}, lambda probe, tensor: None)

    def watch(
        self, inputs: Sequence[Any], observe: Callable[[Probe, torch.Tensor], None]
    ) -> list[torch.Tensor]:
        """Also shows each probe's unrounded value to ``observe``, and then lets it go."""
        probes: dict[ir.Value, list[Probe]] = {}
        for probe in self.probes:
            probes.setdefault(probe.unrounded, []).append(probe)
        return self._run(split(self._model, probes), inputs, probes, observe)

    @functools.cached_property
    def _segments(self) -> list[Segment]:
        return split(self._model)

    def _run(
        self,
        segments: list[Segment],
        inputs: Sequence[Any],
        probes: Mapping[ir.Value, list[Probe]],
        observe: Callable[[Probe, torch.Tensor], None],
    ) -> list[torch.Tensor]:
        alive = dict(zip(self.inputs, self.check_inputs(inputs), strict=True))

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
            alive.update(
                zip(segment.outputs, segment.session.run_with_ort_values(None, feeds), strict=True)
            )
            for value in segment.outputs:
                show(value)
            for value in segment.finished:
                alive.pop(value, None)
        return [tensor_from_ort(read(value)) for value in self._model.graph.outputs]

    def check_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs as OrtValues. Raises if one does not fit the graph."""
        if len(inputs) != len(self.inputs):
            names = [value.name for value in self.inputs]
            raise InputError(
                f"The ONNX graph takes {len(names)} inputs {names}, but got {len(inputs)}."
            )
        feeds = []
        for value, given in zip(self.inputs, inputs, strict=True):
            assert value.dtype is not None
            is_tensor = isinstance(given, torch.Tensor)
            feed = tensor_to_ort(
                given if is_tensor else torch.tensor(given, dtype=TO_TORCH[value.dtype])
            )
            dtype, shape = DataType(feed.element_type()), feed.shape()
            sizes = shape if value.shape is None else list(value.shape)
            fits = len(sizes) == len(shape) and all(
                not isinstance(size, int) or size == n for size, n in zip(sizes, shape, strict=True)
            )
            if dtype != value.dtype or not fits:
                raise InputError(
                    f"The ONNX input {value.name!r} is {name_of(value.dtype)}{value.shape or []}, "
                    f"but got {name_of(dtype)}{shape}. "
                    "Give inputs like those it was exported with."
                )
            feeds.append(feed)
        return feeds


def _find_probes(graph: ir.Graph) -> dict[ir.Value, Probe]:
    probes: dict[ir.Value, Probe] = {}
    for node in graph:
        operands = tuple(probes[value] for value in values_read(node) if value in probes)
        for value in node.outputs:
            if is_used(value) and isinstance(value.type, ir.TensorType) and value.dtype in TO_TORCH:
                unrounded = (
                    operand(node) if is_op(node, "Cast") and value.dtype in HALVES else value
                )
                probes[value] = Probe(node, TO_TORCH[value.dtype], unrounded, operands, value.name)
    return probes


def _round_after_each_op(graph: ir.Graph, opset: int) -> None:
    upcasts: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        signature = signature_of(node, opset)
        if signature is None or bodies(node) or is_op(node, "Cast", "Constant", *READS_SHAPE):
            continue
        if "Sequence" in node.op_type or (is_op(node, "Gather") and operand(node).is_initializer()):
            continue  # These round nothing, and an embedding table is too large to convert whole.
        binding = {
            name: DataType.FLOAT
            for name, dtype in signature.binding(node).items()
            if dtype in HALVES and DataType.FLOAT in signature.allowed[name]
        }
        for index, value, name in signature.typed_inputs(node):
            if name in binding:
                if value not in upcasts:
                    upcasts[value] = cast_before(node, value, DataType.FLOAT, "target")
                node.replace_input_with(index, upcasts[value])
        retype_results(node, signature, binding)
