"""Writes a norm that is spelled out as the one op, which keeps its statistics in float32.

    y = w * Cast(x32 / Sqrt(ReduceMean(x32 ** 2) + eps))    ->      y = RMSNormalization(x, w)

It runs in half if its input and its result both are, and otherwise in float32.
"""

import numpy as np
import onnx_ir as ir

from ...formats.keys import FLOAT32_KEY
from ..graph.builder import Builder, replace_pattern
from ..graph.nodes import (
    ONNX_HALVES,
    DataType,
    cast_before,
    constant_of,
    insert_before,
    is_op,
    new_node,
    operand,
    opset_of,
)
from ..graph.patterns import (
    PATTERN_DTYPES,
    Norm,
    cast_reason_in,
    norm_at,
    norm_op,
    patterns_to_fuse,
    uncast,
)


class FuseNorms(ir.passes.InPlacePass):
    def __init__(self, has_contrib_norms: bool = False) -> None:
        super().__init__()
        self._has_contrib_norms = has_contrib_norms

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for norm in patterns_to_fuse(model, norm_at):
            op_type = norm_op(norm.is_centred, opset_of(model), self._has_contrib_norms)
            if op_type and _fits_the_op(norm):
                _fuse(norm, op_type)
                modified = True
        return ir.passes.PassResult(model, modified)


def _fits_the_op(norm: Norm) -> bool:
    dtypes = {norm.x.dtype, *(node.outputs[0].dtype for node in norm.nodes)}
    return bool(_width(norm)) and dtypes <= PATTERN_DTYPES


def _width(norm: Norm) -> int | None:
    shape = uncast(norm.scale or norm.x).shape
    return width if shape and isinstance(width := shape[-1], int) else None


def _fuse(norm: Norm, op_type: str) -> None:
    last, x = norm.nodes[-1], _before_widening(norm.x)
    dtype = x.dtype if x.dtype == last.outputs[0].dtype else DataType.FLOAT
    assert dtype is not None
    op, reason = Builder(last, dtype), cast_reason_in(norm.nodes)

    def in_dtype(value: ir.Value) -> ir.Value:
        if value.dtype == dtype:
            return value
        if (stored := constant_of(value)) is not None:
            return op.constant(stored.numpy())
        return cast_before(last, value, dtype, reason)

    width = _width(norm) or 0
    vectors = [in_dtype(norm.scale) if norm.scale else op.constant(np.ones(width))]
    if norm.is_centred:  # An optimizer crashes on a layer norm that has no bias.
        vectors.append(in_dtype(norm.bias) if norm.bias else op.constant(np.zeros(width)))
    x = in_dtype(norm.x if norm.x.dtype == dtype else x)
    whole = new_node(op_type, [x, *vectors], last, dtype, axis=-1, epsilon=norm.epsilon)
    whole.metadata_props.pop(FLOAT32_KEY, None)
    reasons = (node.metadata_props.get(FLOAT32_KEY) for node in norm.nodes)
    if dtype == DataType.FLOAT and (why := next(filter(None, reasons), None)):
        whole.metadata_props[FLOAT32_KEY] = why
    replace_pattern(last, insert_before(last, whole), reason)


def _before_widening(x: ir.Value) -> ir.Value:
    cast = x.producer()
    is_widened = cast and is_op(cast, "Cast") and operand(cast).dtype in ONNX_HALVES
    return operand(cast) if cast and is_widened and x.dtype == DataType.FLOAT else x
