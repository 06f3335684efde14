"""Workarounds for the nodes that onnxruntime's CPU provider accepts and then gets wrong."""

import onnx_ir as ir

from ...formats.keys import MENDED_KEY
from ...onnx.graph.builder import Builder, apply_rewrite
from ...onnx.graph.nodes import (
    DataType,
    cast_before,
    cast_result,
    constant_of,
    is_lossless_in_onnx,
    is_op,
    operand,
)

# On the parts of a sum that is mended already.
_PART_KEY = "pkg.torch_dtype_passes.exact_sum"


def _sum_in_two_parts(op: Builder, x: ir.Value, *axes: ir.Value | None) -> ir.Value:
    op.node.metadata_props[_PART_KEY] = "1"  # New nodes inherit it.
    high = op("Div", x, 2**32)
    low = op("Sub", x, op("Mul", high, 2**32))
    sums = [op("ReduceSum", part, *axes, **op.options) for part in (low, high)]
    return op("Add", sums[0], op("Mul", sums[1], 2**32))


def sum_exactly(node: ir.Node) -> None:
    """Sums integers exactly.

    onnxruntime adds integers in float64, which drops digits past 2**53 and does not wrap.

    Sums of 32-bit values stay exact, so an int64 one is made of two of those.
    """
    dtype = operand(node).dtype
    if _PART_KEY in node.metadata_props or dtype not in (DataType.INT32, DataType.INT64):
        return
    if dtype == DataType.INT32:
        node.replace_input_with(0, cast_before(node, operand(node), DataType.INT64, "target"))
        cast_result(node.outputs[0], DataType.INT64, "target")
    source = operand(node).producer()
    if (
        source
        and is_op(source, "Cast")
        and is_lossless_in_onnx(operand(source).dtype, DataType.INT32)
    ):
        return
    apply_rewrite(node, _sum_in_two_parts)


def overflow_to_infinity(cast: ir.Node) -> None:
    """Works around the provider's cast to float8_e5m2.

    From 61,440 to 65,535 it gives NaN, where it should round to inf.
    """
    is_float8 = cast.attributes.get_int("to") == DataType.FLOAT8E5M2
    saturates = cast.attributes.get_int("saturate", 1)
    if not is_float8 or saturates or MENDED_KEY in cast.metadata_props:
        return
    x, op = cast_before(cast, operand(cast), DataType.FLOAT, "target"), Builder(cast)
    op.dtype = DataType.FLOAT
    # A factor, because its Where loses the sign of a zero.
    cast.replace_input_with(0, op("Mul", x, op("Where", op("Less", op("Abs", x), 61440), 1, 2)))
    cast.metadata_props[MENDED_KEY] = "1"


def pad_nothing_plainly(pad: ir.Node) -> None:
    """Pads an empty tensor in constant mode.

    The provider fails to wrap one, and every mode gives the same result.
    """
    if any(size == 0 for size in operand(pad).shape or ()):
        pad.attributes.pop("mode", None)


def keep_sigmoid_tail(sigmoid: ir.Node) -> None:
    """Writes out a Sigmoid whose tail matters.

    The kernel is off by up to 3e-7: half of the result at -16, and all of it below -18.

    A gate inside a model keeps the op, which onnxruntime fuses: later sums hide that error.
    """
    if operand(sigmoid).dtype == DataType.FLOAT and not _is_an_inner_gate(sigmoid):
        apply_rewrite(
            sigmoid, lambda op, x: op("Reciprocal", op("Add", op("Exp", op("Neg", x)), 1))
        )


def _is_an_inner_gate(sigmoid: ir.Node) -> bool:
    products = _readers(sigmoid)
    return all(is_op(node, "Mul") and None not in _readers(node) for node in products)


def _readers(node: ir.Node | None) -> list[ir.Node | None]:
    """Finds the readers of the node's result, behind any casts.

    None stands for the graph's caller.
    """
    assert node is not None
    result = node.outputs[0]
    found = [_readers(n) if is_op(n, "Cast") else [n] for n in result.consumers()]
    return [None] * result.is_graph_output() + [reader for group in found for reader in group]


def mend_fourier_transform(node: ir.Node) -> None:
    dtype = operand(node).dtype
    if dtype == DataType.FLOAT and not _is_power_of_two(_transform_length(node)):
        # In float32, its method for such lengths loses two or three digits.
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype == DataType.FLOAT:
                node.replace_input_with(index, cast_before(node, value, DataType.DOUBLE, "target"))
        node.metadata_props[MENDED_KEY] = "1"  # Its scale is good enough for float32.
        cast_result(node.outputs[0], DataType.DOUBLE, "target")
    elif (
        dtype == DataType.DOUBLE
        and node.attributes.get_int("inverse")
        and MENDED_KEY not in node.metadata_props
    ):
        node.metadata_props[MENDED_KEY] = "1"
        apply_rewrite(node, _with_exact_scale)


def _is_power_of_two(length: int | None) -> bool:
    return length is not None and length.bit_count() == 1


def _number(node: ir.Node, index: int) -> int | None:
    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = None if value is None else constant_of(value)
    return None if tensor is None else int(tensor.numpy().item())


def _axis(node: ir.Node) -> int:
    given = _number(node, 2)
    return node.attributes.get_int("axis", -2 if given is None else given)


def _transform_length(node: ir.Node) -> int | None:
    if node.op_type == "STFT":
        return _number(node, 3)
    if len(node.inputs) > 1 and node.inputs[1] is not None:
        return _number(node, 1)
    shape = operand(node).shape
    length = None if shape is None else shape[_axis(node)]
    return length if isinstance(length, int) else None


def _with_exact_scale(op: Builder, *operands: ir.Value | None) -> ir.Value:
    """Corrects an inverse DFT, which the provider scales by ``1 / length`` in float32.

    Transforming a lone 1 shows that scale.
    """
    result = op("DFT", *operands, **op.options)
    sizes = op("Shape", result, to_dtype=DataType.INT64)
    length = op(
        "Gather", sizes, op.constant(_axis(op.node), DataType.INT64), to_dtype=DataType.INT64
    )
    scales = op("DFT", [[[1, 0]]], length, inverse=1)
    scale = op("ReduceMax", scales, keepdims=0)
    # In two steps, since its optimizer drops a division by what is 1 in float32.
    return op("Div", op("Div", result, scale), cast_before(op.node, length, op.dtype, "target"))
