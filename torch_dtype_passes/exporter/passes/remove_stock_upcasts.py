"""Puts back into half the single ops that plain ``torch.onnx.export`` moved to float32.

    Greater(Cast(x, float32), Cast(y, float32))     ->      Greater(x, y)

The casts that this leaves unused or idle are for `RemoveRedundantCasts`.
"""

import numpy as np
import onnx_ir as ir

from ...fx.nodes import is_stock_opmath
from ...onnx.graph.nodes import (
    ONNX_HALVES,
    DataType,
    constant_of,
    converted_number,
    is_op,
    new_constant,
    operand,
    require_typed_casts,
    set_dtype,
)


class RemoveStockUpcasts(ir.passes.InPlacePass):
    def requires(self, model: ir.Model) -> None:
        require_typed_casts(model)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        changes = [_return_to_half(node) for node in list(model.graph.all_nodes())]
        return ir.passes.PassResult(model, any(changes))


def _return_to_half(node: ir.Node) -> bool:
    floats = [(i, v) for i, v in enumerate(node.inputs) if v and v.dtype == DataType.FLOAT]
    sources = {i: source for i, v in floats if (source := _upcast_from(v)) is not None}
    halves = {source.dtype for source in sources.values()}
    if len(halves) != 1 or is_op(node, "Cast") or len(node.outputs) != 1:
        return False
    half, result = halves.pop(), node.outputs[0]
    numbers = {i: converted_number(v, half) for i, v in floats if i not in sources}
    is_exact = all(
        number is not None and number.astype(np.float32) == constant_of(operand(node, i)).numpy()
        for i, number in numbers.items()
    )
    is_cast_back = not result.is_graph_output() and all(
        is_op(user, "Cast") and user.outputs[0].dtype == half for user in result.consumers()
    )
    if half is None or not is_exact or not (result.dtype == DataType.BOOL or is_cast_back):
        return False
    sources |= {i: new_constant(n, node) for i, n in numbers.items() if n is not None}
    for index, source in sources.items():
        node.replace_input_with(index, source)
    if result.dtype == DataType.FLOAT:
        set_dtype(result, half)
    return True


def _upcast_from(value: ir.Value) -> ir.Value | None:
    cast = value.producer()
    if cast is None or not is_op(cast, "Cast") or "node" not in cast.meta:
        return None
    source = operand(cast)
    return source if source.dtype in ONNX_HALVES and is_stock_opmath(cast.meta["node"]) else None
