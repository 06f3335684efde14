"""An ONNX op's type parameters, read from its schema."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from .graphs import DataType

Binding = Mapping[str, DataType]
_BY_NAME = {dtype.name.lower(): dtype for dtype in DataType}


def parse_types(texts: Iterable[str], *, sequence: bool = False) -> frozenset[DataType]:
    """The element types in texts such as ``tensor(float)``, or in ``seq(tensor(float))``."""
    prefix = "seq(tensor(" if sequence else "tensor("
    names = (text[len(prefix) :].rstrip(")") for text in texts if text.startswith(prefix))
    return frozenset(_BY_NAME[name] for name in names if name in _BY_NAME)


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
    texts = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    formals = (*schema.inputs, *schema.outputs)
    texts |= {
        formal.type_str: [formal.type_str] for formal in formals if formal.type_str not in texts
    }
    return Signature(
        schema,
        tuple(formal.type_str for formal in schema.inputs),
        tuple(formal.type_str for formal in schema.outputs),
        {parameter: parse_types(allowed) for parameter, allowed in texts.items()},
        parse_types((text for allowed in texts.values() for text in allowed), sequence=True),
    )
