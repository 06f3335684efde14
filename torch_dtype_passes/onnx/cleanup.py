"""Removes casts that change nothing, and folds the casts of plain numbers.

    Cast(Cast(x_half, float32), float16)    ->    x_half
    Cast(Cast(x_bool, int64), float32)      ->    Cast(x_bool, float32)

``Cast(Cast(x_double, float32), float16)`` rounds twice, and ``Cast(Cast(x_float, float16),
float32)`` is a rounding that the model asked for. Both stay.

Precondition: dtypes are settled.
"""

import numpy as np
import onnx_ir as ir

from ..lattice import FLOATS, INTEGRAL, convert_number
from ..reasons import REASON_KEY
from .graphs import (
    HALVES,
    TO_TORCH,
    DataType,
    all_graphs,
    constant_of,
    is_lossless,
    is_op,
    is_weight,
    new_constant,
    operand,
    remove_unused_nodes,
    set_dtype,
)
from .labels import is_stock_opmath


def remove_redundant_casts(model: ir.Model) -> None:
    for graph in all_graphs(model.graph):
        seen: dict[tuple[ir.Value, DataType | None], ir.Node] = {}
        for cast in [node for node in graph if is_op(node, "Cast")]:
            result = cast.outputs[0]
            source = _lossless_source(operand(cast))
            cast.replace_input_with(0, source)
            first = seen.setdefault((source, result.dtype), cast)
            if source.dtype == result.dtype:
                _bypass(cast, source)
            elif first is not cast:
                if cast.metadata_props.get(REASON_KEY) == "model" and not is_op(first, "Identity"):
                    first.metadata_props.update(cast.metadata_props)
                _bypass(cast, first.outputs[0])
            elif (number := _converted_number(source, result.dtype)) is not None:
                _bypass(cast, new_constant(number, cast))
                del seen[source, result.dtype]
    remove_unused_nodes(model)
    for graph in all_graphs(model.graph):
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]


def _lossless_source(value: ir.Value) -> ir.Value:
    while is_op(producer := value.producer(), "Cast", "Identity"):
        assert producer is not None
        if not is_lossless(operand(producer).dtype, value.dtype):
            break
        value = operand(producer)
    return value


def _bypass(cast: ir.Node, equal: ir.Value) -> None:
    result = cast.outputs[0]
    if not result.is_graph_output():
        result.replace_all_uses_with(equal)
        return
    # An output keeps its name, and may not be an input or a value of an outer graph.
    cast.op_type = "Identity"
    cast.attributes.clear()
    cast.metadata_props.pop(REASON_KEY, None)
    cast.replace_input_with(0, equal)


def _converted_number(value: ir.Value, dtype: DataType | None) -> np.ndarray | None:
    tensor = constant_of(value)
    if tensor is None or tensor.size != 1 or is_weight(value) or dtype is None:
        return None
    if not {TO_TORCH.get(tensor.dtype), TO_TORCH.get(dtype)} <= FLOATS | INTEGRAL:
        return None
    number = tensor.numpy().item()
    if not np.isfinite(number) and not dtype.is_floating_point():
        return None
    return np.full(tensor.shape.numpy(), convert_number(number, TO_TORCH[dtype]), dtype.numpy())


def remove_stock_upcasts(model: ir.Model) -> None:
    """Puts back into half the single ops that plain ``torch.onnx.export`` moved to float32."""
    for node in list(model.graph.all_nodes()):
        floats = [(i, v) for i, v in enumerate(node.inputs) if v and v.dtype == DataType.FLOAT]
        sources = {i: source for i, v in floats if (source := _upcast_from(v)) is not None}
        halves = {source.dtype for source in sources.values()}
        if len(halves) != 1 or is_op(node, "Cast") or len(node.outputs) != 1:
            continue
        half, result = halves.pop(), node.outputs[0]
        numbers = {i: _converted_number(v, half) for i, v in floats if i not in sources}
        is_exact = all(
            number is not None
            and number.astype(np.float32) == constant_of(operand(node, i)).numpy()
            for i, number in numbers.items()
        )
        returns_to_half = not result.is_graph_output() and all(
            is_op(user, "Cast") and user.outputs[0].dtype == half for user in result.consumers()
        )
        if half is None or not is_exact or not (result.dtype == DataType.BOOL or returns_to_half):
            continue
        sources |= {i: new_constant(n, node) for i, n in numbers.items() if n is not None}
        for index, source in sources.items():
            node.replace_input_with(index, source)
        if result.dtype == DataType.FLOAT:
            set_dtype(result, half)


def _upcast_from(value: ir.Value) -> ir.Value | None:
    cast = value.producer()
    if cast is None or not is_op(cast, "Cast") or "node" not in cast.meta:
        return None
    source = operand(cast)
    return source if source.dtype in HALVES and is_stock_opmath(cast.meta["node"]) else None
