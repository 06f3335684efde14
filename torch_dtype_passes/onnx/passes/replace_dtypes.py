"""Puts a stand-in in the place of each dtype that the target cannot even store.

    n = Cast(x, int16)      ->      n = Cast(x, int32), wrapped to the range of int16

Precondition: `Legalize` has run, so such values are only stored and cast.
"""

import logging

import onnx_ir as ir

from ...errors import DtypeError
from ...formats.keys import REASON_KEY
from ...origin import Origin
from ..graph.metadata import onnx_origin
from ..graph.nodes import (
    READS_SHAPE,
    DataType,
    cast_before,
    is_lossless_in_onnx,
    is_op,
    onnx_dtype_name,
    operand,
    remove_unused_nodes,
    set_dtype,
    values_in,
)
from ..legalization.advice import opt_in
from ..legalization.backend import ONLY_STORE, Backend
from ..legalization.identities import wrap_before_cast

_logger = logging.getLogger(__name__)


class ReplaceDtypes(ir.passes.InPlacePass):
    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        backend = self._backend
        if changed := require_interface(model, backend):
            _logger.warning("For %s, the interface changes: %s.", backend.name, "; ".join(changed))
        replaced = {
            value: dtype for value in values_in(model) if (dtype := backend.stand_in_for(value))
        }
        for value, stand_in in replaced.items():
            if not backend.allow_narrowing and _loses_digits(value, stand_in):
                node = value.producer() or value.consumers()[0]
                raise _refusal(onnx_origin(node), "its value", value, backend)
            if (producer := value.producer()) and is_op(producer, "Cast"):
                wrap_before_cast(producer)
        for value, stand_in in replaced.items():
            if value.dtype not in backend.stand_ins:
                _cast_back_for_readers(value)
            _retype(value, stand_in)
        for value in replaced:
            for node in filter(None, (value.producer(), *value.consumers())):
                _settle_copy(node)
        if replaced:
            remove_unused_nodes(model)
        return ir.passes.PassResult(model, bool(replaced))


def _cast_back_for_readers(value: ir.Value) -> None:
    """Casts a value back for its readers, if the target has its dtype but not in this place."""
    assert value.dtype is not None and value.graph is not None
    for reader, index in value.uses():
        if not is_op(reader, *ONLY_STORE):
            reader.replace_input_with(index, cast_before(reader, value, value.dtype, "target"))
    for index, output in enumerate(value.graph.outputs):
        if output is value:
            copy = ir.node("Identity", [value])
            value.graph.append(copy)
            result, name = copy.outputs[0], value.name
            result.type, result.shape, value.name = value.type, value.shape, f"{name}_stored"
            result.name, value.graph.outputs[index] = name, result


def _settle_copy(node: ir.Node) -> None:
    """Turns an idle cast into a copy, and a copy that now changes the dtype into a cast."""
    if not is_op(node, "Cast", "Identity"):
        return
    source, result = operand(node), node.outputs[0]
    assert result.dtype is not None
    if source.dtype != result.dtype:
        node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", int(result.dtype))
        node.metadata_props.setdefault(REASON_KEY, "target")
    elif result.is_graph_output():
        node.op_type = "Identity"
        node.attributes.clear()
        node.metadata_props.pop(REASON_KEY, None)
    else:
        result.replace_all_uses_with(source)


def require_interface(model: ir.Model, backend: Backend) -> list[str]:
    """Raises if an input or output must change without the opt-in. Else describes each change."""
    changes = []
    for kind, values in (("input", model.graph.inputs), ("output", model.graph.outputs)):
        for value in values:
            if value.dtype is None or value.dtype not in backend.stand_ins:
                continue
            if not backend.allow_narrowing:
                raise _refusal(None, f"The {kind} {value.name!r}", value, backend)
            changes.append(
                f"the {kind} {value.name!r} is {onnx_dtype_name(backend.stand_ins[value.dtype])}"
            )
    return changes


def _refusal(origin: Origin | None, what: str, value: ir.Value, backend: Backend) -> DtypeError:
    assert value.dtype is not None
    dtype, stand_in = onnx_dtype_name(value.dtype), onnx_dtype_name(backend.stand_ins[value.dtype])
    problem = f"{what} is {dtype}, which the target {backend.name!r} does not have"
    remedy = f"To make it {stand_in}, {opt_in(backend)}, or convert it in the model"
    return DtypeError.at(origin, problem, remedy) if origin else DtypeError(f"{problem}. {remedy}.")


def _loses_digits(value: ir.Value, stand_in: DataType) -> bool:
    """Whether the stand-in loses digits.

    It does not if every reader rounds the value at least as much.
    """

    def rounds(reader: ir.Node) -> bool:
        to = reader.outputs[0].dtype if is_op(reader, "Cast") else None
        return to is not None and to.is_floating_point() and is_lossless_in_onnx(to, stand_in)

    readers = (reader for reader in value.consumers() if not is_op(reader, *READS_SHAPE))
    return not is_lossless_in_onnx(value.dtype, stand_in) and not all(map(rounds, readers))


def _retype(value: ir.Value, dtype: DataType) -> None:
    producer, tensor = value.producer(), ir.convenience.get_const_tensor(value)
    converted = (
        None if tensor is None else ir.tensor(tensor.numpy().astype(dtype.numpy()), name=value.name)
    )
    if producer is None:
        value.const_value = converted
    elif converted is not None:
        producer.attributes.clear()
        producer.attributes["value"] = ir.AttrTensor("value", converted)
        value.const_value = None
    set_dtype(value, dtype)
