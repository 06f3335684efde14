"""The shapes of a convolution that WebGPU's shaders get wrong, in float32 too."""

import functools
import math

import onnx_ir as ir

from ...onnx.graph.builder import Builder, apply_rewrite
from ...onnx.graph.nodes import DataType, constant_of, is_op, made_by, operand
from ..portable.fusion_guards import keep_apart


def _weight_sizes(conv: ir.Node) -> tuple[int, ...]:
    """Returns the weight's sizes.

    They are empty if unknown, and in three dimensions, which have another shader.
    """
    shape = operand(conv, 1).shape
    return shape.numpy() if shape is not None and shape.is_static() and len(shape) < 5 else ()


def _groups(conv: ir.Node) -> int:
    return conv.attributes.get_int("group", 1)


def _is_pointwise(conv: ir.Node) -> bool:
    return {*_weight_sizes(conv)[2:], *conv.attributes.get_ints("strides", ())} == {1}


def _own_padding(conv: ir.Node) -> list[int]:
    """Returns the node's padding.

    That includes ``auto_pad``'s where it can fall at the end only: SAME_UPPER at a stride of 1.
    """
    kernel, options = _weight_sizes(conv)[2:], conv.attributes
    strides = options.get_ints("strides", ())
    if options.get_string("auto_pad") != "SAME_UPPER" or any(step > 1 for step in strides):
        return list(options.get_ints("pads", [0] * 2 * len(kernel)))
    dilations = options.get_ints("dilations", [1] * len(kernel))
    totals = [(size - 1) * gap for size, gap in zip(kernel, dilations, strict=True)]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _padding(conv: ir.Node) -> list[int]:
    """Adds the padding of a Pad before the node. A session fuses the two, even across a Cast."""
    rank, own, pad = len(_weight_sizes(conv)), _own_padding(conv), made_by(operand(conv), "Pad")
    if pad is None or pad.attributes.get_string("mode", "constant") != "constant":
        return own
    given = constant_of(operand(pad, 1)) if len(pad.inputs) > 1 else None
    outer = list(pad.attributes.get_ints("pads", ()) if given is None else given.numpy())
    if len(outer) != 2 * rank:
        return own
    return [a + int(b) for a, b in zip(own, outer[2:rank] + outer[rank + 2 :], strict=True)]


def _padded(op: Builder, x: ir.Value, pads: list[int]) -> ir.Value:
    if op.opset < 11:
        return op("Pad", x, pads=pads)
    return op("Pad", x, op.constant(pads, DataType.INT64))


def misreads_channels(conv: ir.Node) -> bool:
    """Whether the shader reads the channels three at a time, which is wrong unless they are 3."""
    if not (sizes := _weight_sizes(conv)) or _groups(conv) > 1:
        return False
    outputs, inputs = sizes[:2]
    is_a_matmul = _is_pointwise(conv) and not any(_padding(conv))
    return (
        inputs > 3 and inputs % 3 == 0 and inputs % 4 > 0 and outputs % 4 == 0 and not is_a_matmul
    )


def _fill_up_channels(conv: ir.Node) -> None:
    op, (outputs, inputs, *kernel) = Builder(conv), _weight_sizes(conv)
    pads = [0] * (len(kernel) + 2) + [0, -inputs % 4] + [0] * len(kernel)
    for index in (0, 1):
        conv.replace_input_with(index, _padded(op, operand(conv, index), pads))
    operand(conv, 1).shape = ir.Shape([outputs, inputs + -inputs % 4, *kernel])


def overlooks_padding(conv: ir.Node, *, at_some_size: bool = False) -> bool:
    """Whether the shader ignores padding at the end.

    It takes a matmul for a kernel of 1 or of the input's size, if no start is padded.
    """
    if not (sizes := _weight_sizes(conv)) or _groups(conv) > 1:
        return False
    padding, kernel = _padding(conv), sizes[2:]
    if any(padding[: len(kernel)]) or not any(padding):
        return False
    is_own, pad = padding == _own_padding(conv), made_by(operand(conv), "Pad")
    shape = operand(conv if is_own or pad is None else pad).shape
    lengths = [None] * len(kernel) if shape is None else shape[2:]
    pairs = zip(lengths, kernel, strict=True)
    return _is_pointwise(conv) or all(
        n == k if isinstance(n, int) else at_some_size for n, k in pairs
    )


def _pad_beforehand(conv: ir.Node) -> None:
    count, own = len(_weight_sizes(conv)) - 2, _own_padding(conv)
    if any(own):
        pads = [0, 0, *own[:count], 0, 0, *own[count:]]
        conv.replace_input_with(0, _padded(Builder(conv), operand(conv), pads))
        for name in ("pads", "auto_pad"):
            conv.attributes.pop(name, None)
    keep_apart(conv, 0)


def mixes_groups(conv: ir.Node) -> bool:
    """Whether the shader mixes groups.

    It works on up to four channels at a time, and loses track of their groups.
    """
    if not (sizes := _weight_sizes(conv)) or (groups := _groups(conv)) == 1:
        return False
    in_a_group = sizes[0] // groups
    if is_op(conv, "ConvTranspose"):
        return sizes[1] == 1 and in_a_group % 2 == 0
    return in_a_group > 4 and in_a_group % math.gcd(sizes[0], 4) > 0


def _with_wider_groups(
    sizes: tuple[int, ...], op: Builder, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None
) -> ir.Value:
    """Widens each group by repeating its last output channel, and drops the repeats again."""
    groups, axis = _groups(op.node), int(is_op(op.node, "ConvTranspose"))
    own = sizes[1] if axis else sizes[0] // groups
    wide = own + -own % (2 if axis else 4)
    sources = [group * own + min(n, own - 1) for group in range(groups) for n in range(wide)]
    kept = [group * wide + n for group in range(groups) for n in range(own)]

    def taken(value: ir.Value, indices: list[int], axis: int) -> ir.Value:
        return op("Gather", value, op.constant(indices, DataType.INT64), axis=axis)

    filters = sources[:wide] if axis else sources
    weight = taken(weight, filters, axis)
    weight.shape = ir.Shape([*sizes[:axis], len(filters), *sizes[axis + 1 :]])
    biases = [] if bias is None else [taken(bias, sources, 0)]
    return taken(op(op.node.op_type, x, weight, *biases, **op.options), kept, 1)


def state_kernel_shape(conv: ir.Node) -> None:
    """onnxruntime-web's default bundle does not take it from the weight."""
    kernel = list(operand(conv, 1).shape or ())[2:]
    if kernel and all(isinstance(size, int) for size in kernel):
        conv.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", kernel)  # type: ignore[arg-type]


def mend_convolution(conv: ir.Node) -> None:
    state_kernel_shape(conv)
    if mixes_groups(conv):
        apply_rewrite(conv, functools.partial(_with_wider_groups, _weight_sizes(conv)))
    elif is_op(conv, "Conv"):
        if overlooks_padding(conv, at_some_size=True):
            _pad_beforehand(conv)
        if misreads_channels(conv):
            _fill_up_channels(conv)
