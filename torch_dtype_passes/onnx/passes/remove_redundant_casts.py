"""Removes casts that change nothing, and folds the casts of plain numbers.

    Cast(Cast(x_half, float32), float16)    ->    x_half
    Cast(Cast(x_bool, int64), float32)      ->    Cast(x_bool, float32)

``Cast(Cast(x_double, float32), float16)`` rounds twice, and ``Cast(Cast(x_float, float16),
float32)`` is a rounding that the model asked for. Both stay.
"""

import onnx_ir as ir

from ...formats.keys import REASON_KEY
from ..graph.nodes import (
    DataType,
    converted_number,
    is_lossless_in_onnx,
    is_op,
    new_constant,
    operand,
    remove_unused_nodes,
    require_typed_casts,
)


class RemoveRedundantCasts(ir.passes.InPlacePass):
    def requires(self, model: ir.Model) -> None:
        require_typed_casts(model)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        changes = [_simplify(graph) for graph in model.graphs()]
        return ir.passes.PassResult(model, remove_unused_nodes(model) or any(changes))


def _simplify(graph: ir.Graph) -> bool:
    modified = False
    seen: dict[tuple[ir.Value, str], ir.Node] = {}
    for cast in [node for node in graph if is_op(node, "Cast")]:
        result = cast.outputs[0]
        if _has_own_rules(cast):
            source = operand(cast)
        else:
            source = _lossless_source(operand(cast), result.dtype)
        modified |= source is not operand(cast)
        cast.replace_input_with(0, source)
        key = source, _options(cast)
        first = seen.setdefault(key, cast)
        if source.dtype == result.dtype and not _has_own_rules(cast):
            _bypass(cast, source)
        elif first is not cast:
            if cast.metadata_props.get(REASON_KEY) == "model" and not is_op(first, "Identity"):
                first.metadata_props.update(cast.metadata_props)
            _bypass(cast, first.outputs[0])
        elif (number := converted_number(source, result.dtype)) is not None:
            _bypass(cast, new_constant(number, cast))
            del seen[key]
        else:
            continue
        modified = True
    return modified


def _options(cast: ir.Node) -> str:
    """Describes the attributes that bear on a cast's result."""
    names = ("to", "saturate", "round_mode") if "FLOAT8" in str(cast.outputs[0].dtype) else ("to",)
    return str([cast.attributes[name].value if name in cast.attributes else None for name in names])


def _has_own_rules(cast: ir.Node) -> bool:
    """Whether the operand's dtype matters beyond its value, or a value may not survive its own."""
    to, saturates = cast.outputs[0].dtype, cast.attributes.get_int("saturate", 1)
    if to in (None, DataType.STRING, DataType.FLOAT8E8M0) or to.bitwidth < 8:
        return operand(cast).dtype != to
    return to == DataType.FLOAT8E5M2 and bool(saturates)


def _lossless_source(value: ir.Value, to: DataType | None) -> ir.Value:
    while is_op(producer := value.producer(), "Cast", "Identity"):
        assert producer is not None and to is not None
        source = operand(producer).dtype
        if source is None or value.dtype is None or not is_lossless_in_onnx(source, value.dtype):
            break
        # An integer that does not fit wraps, and a float does not.
        may_wrap = source.is_integer() and to.is_integer() and not is_lossless_in_onnx(source, to)
        if may_wrap and value.dtype.is_floating_point():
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
