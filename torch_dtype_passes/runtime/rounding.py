"""How a half node rounds on a target, for the search, the final check, `verify` and `Session`.

A kernel reads half operands, computes in float32 and rounds its result once. A backend names the
kernels that round inside too, and those are written out as their steps.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ..onnx.graph.nodes import (
    ONNX_HALVES,
    READS_SHAPE,
    DataType,
    bodies,
    cast_before,
    is_op,
    is_sequence_op,
    operand,
    opset_of,
)
from ..onnx.graph.signatures import signature_of
from ..onnx.legalization.backend import Backend
from ..onnx.legalization.widening import retype_results
from ..onnx.passes.convert_opset import ConvertOpset
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..targets.rounding.steps import write_out_narrow_kernels

_FIRST_WITH_WHERE = 9


def rounded(value: Any, half: torch.dtype) -> Any:
    """Returns a float32 tensor with the nearest numbers that ``half`` has. Anything else stays."""
    if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
        return value
    # numpy asks for huge pages, which halves the time for attention's scores.
    return torch.from_numpy(np.empty(value.shape, np.float32)).copy_(value.to(half))


def rounded_by_chance(
    value: torch.Tensor, dtype: torch.dtype, generator: torch.Generator
) -> torch.Tensor:
    """Rounds as if the value had been a little different before. An exact one stays."""
    if not (is_inexact := value.to(dtype) != value).any():
        return value
    noise = (torch.rand(value.shape, generator=generator) - 0.5).to(value)
    result = (value + value * noise * torch.finfo(dtype).eps).to(dtype)
    return torch.where(is_inexact & result.isfinite(), result, value)


@dataclasses.dataclass(frozen=True)
class Rounding:
    """Writes a backend's roundings into a graph. A node for which ``rounds`` is false gets none."""

    backend: Backend | None = None
    rounds: Callable[[ir.Node], bool] = lambda node: True

    def write_out_kernels(self, model: ir.Model) -> None:
        """Replaces each op whose kernel rounds inside by the steps of that kernel."""
        if (backend := self.backend) is None:
            return
        if backend.half_sums and backend.opset < _FIRST_WITH_WHERE:
            ConvertOpset(_FIRST_WITH_WHERE)(model)
            SettleDtypes()(model)
            backend = dataclasses.replace(backend, opset=opset_of(model))
        if write_out_narrow_kernels(model, backend):
            SettleDtypes()(model)

    def write_out_casts(self, model: ir.Model) -> None:
        """Makes each half op a cast up, the op in float32, and a cast down."""
        for graph in model.graphs():
            _round_after_each_op(graph, opset_of(model), self.rounds)


def _round_after_each_op(graph: ir.Graph, opset: int, rounds: Callable[[ir.Node], bool]) -> None:
    upcasts: dict[ir.Value, ir.Value] = {}

    def unrounded(value: ir.Value) -> ir.Value | None:
        cast = value.producer()
        if (
            cast is None
            or not is_op(cast, "Cast")
            or value.dtype not in ONNX_HALVES
            or rounds(cast)
        ):
            return None
        return operand(cast) if operand(cast).dtype == DataType.FLOAT else None

    for node in list(graph):
        if is_op(node, "Cast"):
            node.replace_input_with(0, unrounded(operand(node)) or operand(node))
        signature = signature_of(node, opset)
        if signature is None or bodies(node) or is_op(node, "Cast", "Constant", *READS_SHAPE):
            continue
        if is_sequence_op(node) or (is_op(node, "Gather") and operand(node).is_initializer()):
            continue  # These round nothing, and an embedding table is too large to convert whole.
        binding = {
            name: DataType.FLOAT
            for name, dtype in signature.binding(node).items()
            if dtype in ONNX_HALVES and DataType.FLOAT in signature.allowed[name]
        }
        for index, value, name in signature.typed_inputs(node):
            if name in binding:
                if value not in upcasts:
                    wide = unrounded(value)
                    upcasts[value] = wide or cast_before(node, value, DataType.FLOAT, "target")
                node.replace_input_with(index, upcasts[value])
        retype_results(node, signature, binding)
