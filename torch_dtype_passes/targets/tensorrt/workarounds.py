"""Workarounds for the nodes that TensorRT has the op and the dtypes for, and still rejects."""

import string

import onnx_ir as ir

from ...errors import DtypeError
from ...onnx.graph.builder import Builder, apply_rewrite
from ...onnx.graph.metadata import onnx_origin
from ...onnx.graph.nodes import (
    DataType,
    cast_before,
    follow_with,
    is_used,
    new_node,
    onnx_dtype_name,
    operand,
)
from ...onnx.legalization.identities import wrap_before_cast


def wrap_bytes(cast: ir.Node) -> None:
    """Wraps the operand of a cast to 8 bits.

    TensorRT does not say what becomes of a number that does not fit.
    """
    if cast.outputs[0].dtype in (DataType.INT8, DataType.UINT8):
        wrap_before_cast(cast)


def in_two_dimensions(node: ir.Node) -> None:
    """Gives a vector a second axis, which TensorRT's softmax and its searches need."""
    x = operand(node)
    if x.shape is None or len(x.shape) != 1:
        return
    op = Builder(node)
    row = op("Flatten", x, axis=0)
    row.shape = ir.Shape([1, *x.shape])
    node.replace_input_with(0, row)
    node.attributes["axis"] = ir.AttrInt64("axis", 1)
    shape = op.constant([-1] * node.attributes.get_int("keepdims", 1), DataType.INT64)
    for value in filter(is_used, node.outputs):
        assert value.dtype is not None
        result = follow_with(value, new_node("Reshape", [value, shape], node, value.dtype), "row")
        result.shape = value.shape
    for value in node.outputs:
        value.shape = None


def skip_for_a_scalar(reduction: ir.Node) -> None:
    """Skips the reduction of a scalar.

    TensorRT needs a dimension, and these ops leave a single number as it is.
    """
    shape = operand(reduction).shape
    if shape is not None and len(shape) == 0:
        apply_rewrite(reduction, lambda op, x, *axes: op("Identity", x))


def name_the_axes(squeeze: ir.Node) -> None:
    """Gives a Squeeze without axes those that are always 1, since TensorRT needs a fixed rank."""
    shape, op = operand(squeeze).shape, Builder(squeeze)
    if len(squeeze.inputs) > 1 or "axes" in squeeze.attributes or shape is None:
        return
    if not (axes := [axis for axis, size in enumerate(shape) if size == 1]):
        apply_rewrite(squeeze, lambda op, x: op("Identity", x))
    elif op.opset < 13:
        squeeze.attributes["axes"] = ir.AttrInt64s("axes", axes)
    else:
        squeeze.resize_inputs(2)
        squeeze.replace_input_with(1, op.constant(axes, DataType.INT64))


def in_lower_case(einsum: ir.Node) -> None:
    """Writes an Einsum's equation in lower case, since TensorRT takes no capital letter."""
    equation = einsum.attributes.get_string("equation", "")
    capitals = sorted(set(filter(str.isupper, equation)))
    unused = [letter for letter in string.ascii_lowercase if letter not in equation]
    if capitals and "->" not in equation:  # The result's order follows the letters' own.
        once = sorted(c for c in equation if c.isalpha() and equation.count(c) == 1)
        equation += "->" + "..." * ("..." in equation) + "".join(once)
    letters = str.maketrans(dict(zip(capitals, unused, strict=False)))
    einsum.attributes["equation"] = ir.AttrString("equation", equation.translate(letters))


def eye_of_any_size(node: ir.Node) -> None:
    """Writes out EyeLike, for which TensorRT needs a static shape."""
    shape = operand(node).shape
    if shape is None or not shape.is_static():
        apply_rewrite(node, _eye)


def _eye(op: Builder, like: ir.Value) -> ir.Value:
    op.dtype, dtype = DataType.INT64, op.node.outputs[0].dtype
    assert dtype is not None
    sizes = op("Shape", like)
    rows, columns = (op("Range", 0, op("Gather", sizes, axis), 1) for axis in (0, 1))
    diagonal = op("Add", op("Flatten", rows, axis=1), op.node.attributes.get_int("k", 0))
    return cast_before(op.node, op("Equal", diagonal, columns), dtype, "target")


def dequantize_by_hand(op: Builder, codes: ir.Value, scale: ir.Value, *zero: ir.Value) -> ir.Value:
    """Writes out DequantizeLinear for codes that TensorRT does not take, such as a bias's."""
    dtype, rank = op.node.outputs[0].dtype, None if codes.shape is None else len(codes.shape)
    is_one_scale = scale.shape is not None and all(size == 1 for size in scale.shape)
    is_whole = codes.dtype is not None and codes.dtype.is_integer() and codes.dtype.bitwidth > 8
    if not is_whole or op.options.get("block_size") or not (is_one_scale or rank == 1):
        raise DtypeError.at(
            onnx_origin(op.node),
            f"TensorRT cannot dequantize {onnx_dtype_name(codes.dtype)} codes of this form",
            "Quantize the model symmetrically, to int8, int4 or float8_e4m3fn",
        )
    assert dtype is not None
    op.dtype = DataType.FLOAT
    numbers, factor, *offset = (
        cast_before(op.node, v, op.dtype, "target") for v in (codes, scale, *zero)
    )
    result = op("Mul", op("Sub", numbers, *offset) if offset else numbers, factor)
    return cast_before(op.node, result, dtype, "target")
