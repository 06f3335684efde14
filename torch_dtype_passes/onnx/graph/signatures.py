"""An ONNX op's type parameters, and the dtypes that they have at a node."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.schemas import OpSignature

from .contrib import contrib_schema, full_name, is_in_onnx
from .nodes import DataType

Binding = Mapping[str, DataType]


@dataclass(frozen=True)
class Signature:
    schema: onnx.defs.OpSchema
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: Mapping[str, frozenset[DataType]]
    allowed_in_sequences: frozenset[DataType]
    is_contrib: bool

    @property
    def name(self) -> str:
        """Returns the op's name, with its domain unless that is ONNX's."""
        return full_name(self.schema.domain, self.schema.name)

    def typed_inputs(self, node: ir.Node) -> list[tuple[int, ir.Value, str]]:
        return _with_parameters(node.inputs, self.inputs)

    def typed_outputs(self, node: ir.Node) -> list[tuple[int, ir.Value, str]]:
        return _with_parameters(node.outputs, self.outputs)

    def binding(self, node: ir.Node) -> dict[str, DataType]:
        """Returns the dtype that each type parameter has at ``node``."""
        return {
            parameter: value.type.dtype
            for _, value, parameter in (*self.typed_outputs(node), *self.typed_inputs(node))
            if isinstance(value.type, ir.TensorType) and value.name != ""
        }


def is_typed(node: ir.Node) -> bool:
    """Whether all of the node's dtypes are known. The result of a custom op may have none."""
    return all(value.type is not None for value in node.inputs if value is not None)


def _with_parameters(
    values: Sequence[ir.Value | None], parameters: tuple[str, ...]
) -> list[tuple[int, ir.Value, str]]:
    last = len(parameters) - 1  # A variadic parameter repeats.
    return [(i, v, parameters[min(i, last)]) for i, v in enumerate(values) if v is not None]


def signature_of(node: ir.Node, opset: int) -> Signature | None:
    """Returns the op's signature at this opset, or None for a custom op."""
    return _signature(node.domain, node.op_type, opset)


@functools.cache
def _signature(domain: str, op_type: str, opset: int) -> Signature | None:
    is_contrib = not is_in_onnx(domain, op_type, opset)
    schema = contrib_schema(domain, op_type) if is_contrib else onnx.defs.get_schema(op_type, opset)
    if schema is None:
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
        is_contrib,
    )


def _dtypes(types: Iterable[ir.TypeProtocol], container: type) -> frozenset[DataType]:
    return frozenset(kind.dtype for kind in types if type(kind) is container and kind.dtype)
