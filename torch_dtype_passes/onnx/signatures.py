"""An ONNX op's type parameters, and the dtypes that they have at a node."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.schemas import OpSignature

from .graphs import DataType

Binding = Mapping[str, DataType]


@dataclass(frozen=True)
class Signature:
    schema: onnx.defs.OpSchema
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: Mapping[str, frozenset[DataType]]
    allowed_in_sequences: frozenset[DataType]

    def typed_inputs(self, node: ir.Node) -> list[tuple[int, ir.Value, str]]:
        return _with_parameters(node.inputs, self.inputs)

    def typed_outputs(self, node: ir.Node) -> list[tuple[int, ir.Value, str]]:
        return _with_parameters(node.outputs, self.outputs)

    def binding(self, node: ir.Node) -> dict[str, DataType]:
        """The dtype that each type parameter has at ``node``."""
        return {
            parameter: value.type.dtype
            for _, value, parameter in (*self.typed_outputs(node), *self.typed_inputs(node))
            if isinstance(value.type, ir.TensorType) and value.name != ""
        }


def _with_parameters(
    values: Sequence[ir.Value | None], parameters: tuple[str, ...]
) -> list[tuple[int, ir.Value, str]]:
    last = len(parameters) - 1  # A variadic parameter repeats.
    return [(i, v, parameters[min(i, last)]) for i, v in enumerate(values) if v is not None]


def signature_of(node: ir.Node, opset: int) -> Signature | None:
    """None for a custom op."""
    return _signature(node.op_type, opset) if node.domain == "" else None


@functools.cache
def _signature(op_type: str, opset: int) -> Signature | None:
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None
    signature = OpSignature.from_op_schema(schema)
    inputs, outputs = (
        tuple(parameter.type_constraint for parameter in parameters)
        for parameters in (signature.inputs, signature.outputs)
    )
    types = {constraint.name: constraint.allowed_types for constraint in (*inputs, *outputs)}
    return Signature(
        schema,
        tuple(constraint.name for constraint in inputs),
        tuple(constraint.name for constraint in outputs),
        {name: _dtypes(allowed, ir.TensorType) for name, allowed in types.items()},
        _dtypes((kind for allowed in types.values() for kind in allowed), ir.SequenceType),
    )


def _dtypes(types: Iterable[ir.TypeProtocol], container: type) -> frozenset[DataType]:
    return frozenset(kind.dtype for kind in types if type(kind) is container and kind.dtype)
