"""How half ops round: the one model behind the simulation, the strict runner and the baseline.

A kernel reads half operands, computes in float32 and rounds its result once. An aten op that is
several ONNX ops rounds after each. A backend says which of its kernels round inside too.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import version_converter
from torch.overrides import TorchFunctionMode

from ..compat.onnx_exporter import default_opset
from ..compat.operators import OpOverload
from ..compat.trees import tree_map
from ..decompositions.attention import narrow_mask, zero_drowned_queries
from ..decompositions.registry import Decompositions, decompositions_with
from ..onnx.backend import Backend
from ..onnx.graphs import (
    HALVES,
    READS_SHAPE,
    DataType,
    bodies,
    cast_before,
    is_op,
    is_sequence_op,
    operand,
    opset_of,
)
from ..onnx.metadata import keeping_metadata
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..onnx.signatures import signature_of
from ..onnx.widening import retype_results
from ..rules.lattice import convert_number
from ..rules.plan import Plan
from ..rules.schemas import aten, unbind
from .eager_products import summing_in_half
from .kernel_steps import write_out_narrow_kernels

_FIRST_WITH_WHERE = 9


def rounded(value: Any, half: torch.dtype) -> Any:
    """A float32 tensor with the nearest numbers that ``half`` has. Anything else stays."""
    is_float32 = isinstance(value, torch.Tensor) and value.dtype == torch.float32
    return value.to(half).float() if is_float32 else value


def rounded_by_chance(
    value: torch.Tensor, dtype: torch.dtype, generator: torch.Generator
) -> torch.Tensor:
    """As if the value had been a little different before it was rounded. An exact one stays."""
    if not (is_inexact := value.to(dtype) != value).any():
        return value
    noise = (torch.rand(value.shape, generator=generator) - 0.5).to(value)
    result = (value + value * noise * torch.finfo(dtype).eps).to(dtype)
    return torch.where(is_inexact & result.isfinite(), result, value)


def _linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    if x.ndim == 2 or bias is None:
        return aten.linear(x, weight, bias)
    return aten.linear(x, weight) + bias


# Common ops that the exporter translates to several ONNX ops, each of which rounds.
_TRANSLATED_AS: dict[Any, Callable[..., torch.Tensor]] = {
    aten.linear.default: _linear,
    aten.silu.default: lambda x: x * x.sigmoid(),
    aten.rsqrt.default: lambda x: x.sqrt().reciprocal(),
}


class _RoundEachOp(TorchFunctionMode):
    def __init__(self, half: torch.dtype) -> None:
        super().__init__()
        self.half = half

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "mul" and isinstance(args[-1], float):
            args = (*args[:-1], convert_number(args[-1], self.half))
        return tree_map(lambda value: rounded(value, self.half), func(*args, **(kwargs or {})))


@dataclasses.dataclass(frozen=True)
class Rounding:
    """The roundings on ``backend``. A node for which ``rounds`` is false has none."""

    backend: Backend | None = None
    rounds: Callable[[ir.Node], bool] = lambda node: True

    @functools.cached_property
    def _decompositions(self) -> Decompositions:
        opset = self.backend.opset if self.backend else default_opset()
        # Only an attention that is written out shows its products.
        return decompositions_with(
            opset=min(opset, 22) if self.half_sums else opset, for_onnx=False
        )

    @property
    def half_sums(self) -> Mapping[str, int]:
        return self.backend.half_sums if self.backend else {}

    def call(self, op: OpOverload, given: Mapping[str, Any], plan: Plan) -> Any:
        """What an aten op gives in the plan's half dtype. Operands and result are float32."""
        half, arguments = plan.compute, dict(given)
        if getattr(arguments.get("attn_mask"), "dtype", None) == torch.float32:
            mask, is_drowned = narrow_mask(arguments["attn_mask"], half)
            arguments["attn_mask"] = rounded(mask, half)
            arguments["query"] = zero_drowned_queries(arguments["query"], is_drowned)
        for name in arguments.keys() & set(plan.converted):
            if isinstance(value := arguments[name], float):
                arguments[name] = convert_number(value, half)
            else:
                arguments[name] = tree_map(lambda operand: rounded(operand, half), value)
        entries = (d for d in self._decompositions.get(op, ()) if d.applies(half, arguments))
        decomposition, (args, kwargs) = next(entries, None), unbind(op, arguments)
        with _RoundEachOp(half), summing_in_half(self.half_sums, half):
            if decomposition is not None:
                return decomposition(op, arguments)
            return _TRANSLATED_AS.get(op, op)(*args, **kwargs)

    def write_out_kernels(self, model: ir.Model) -> None:
        """Replaces each op whose kernel rounds inside by the steps of that kernel."""
        if (backend := self.backend) is None:
            return
        if backend.half_sums and backend.opset < _FIRST_WITH_WHERE:
            with keeping_metadata(model):
                version_converter.convert_version(model, _FIRST_WITH_WHERE, fallback=True)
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
        if cast is None or not is_op(cast, "Cast") or value.dtype not in HALVES or rounds(cast):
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
            if dtype in HALVES and DataType.FLOAT in signature.allowed[name]
        }
        for index, value, name in signature.typed_inputs(node):
            if name in binding:
                if value not in upcasts:
                    wide = unrounded(value)
                    upcasts[value] = wide or cast_before(node, value, DataType.FLOAT, "target")
                node.replace_input_with(index, upcasts[value])
        retype_results(node, signature, binding)
