"""What WebGPU's float16 shaders do inside, step by step. `scripts/half_sweep.py` checks each.

The formulas of the built-in functions are those by which WGSL defines their accuracy.
"""

import functools
from collections.abc import Callable, Mapping

import onnx_ir as ir

from ...onnx.graph.nodes import DataType, operand
from ..rounding.functions import erf_in_steps, exp_in_steps, gelu_in_steps, tanh_in_steps
from ..rounding.fused_ops import ATTENTIONS, attention_in_steps, quantized_product_in_steps
from ..rounding.half_accumulator import Order, Sum
from ..rounding.reductions import average_pool, divided_by_count, running_sum
from ..rounding.steps import Steps

Value = ir.Value
_REDUCTION = Order(lanes=64)
LAST_WHOLE = 2048  # Up to here float16 has every whole number.


def _hyperbolic(joined_by: str, op: Steps, x: Value) -> Value:
    sides = (op.show(exp_in_steps(op, side)) for side in (x, op("Neg", x)))
    return op("Mul", op(joined_by, *sides), 0.5)


def _acosh(op: Steps, x: Value, offset: float = -1) -> Value:
    return op("Log", op("Add", x, op("Sqrt", op("Add", op.show(op("Mul", x, x)), offset))))


def _elu(op: Steps, x: Value) -> Value:
    below = op("Mul", op("Sub", exp_in_steps(op, x), 1), op.options.get("alpha", 1.0))
    return op("Where", op("Less", x, 0), below, x)


def _softplus(op: Steps, x: Value) -> Value:
    return op(
        "Add", op("Relu", x), op("Log", op("Add", 1, exp_in_steps(op, op("Neg", op("Abs", x)))))
    )


def _reduction(before: str | None, after: str | None, op: Steps, x: Value, *_: Value) -> Value:
    if before is not None:
        x = op.show(op("Mul", x, x) if before == "square" else op(before, x))
    total = op.half_sum(x, _REDUCTION)
    return op(after, total) if after else total


def _product(op: Steps, x: Value, *axes: Value | None) -> Value:
    """Models a half product.

    Each factor adds a relative error, like a term of a sum that stays near its end.
    """
    exact = op.wide("ReduceProd", op.up(x), *axes, **op.options)
    terms = op.terms_in_each(x, exact)
    squares = op.wide("Mul", op.wide("Mul", exact, exact), 16)
    return op.in_half(Sum(exact, squares, terms, most_terms=0), Order())


def _axes_from(axis: int, x: Value) -> list[int]:
    """Returns the axes from this one on, or only this one if the rank is needed and unknown."""
    return list(range(axis, 0 if axis < 0 else len(x.shape or ()) or axis + 1))


def _softmax(op: Steps, x: Value) -> Value:
    axis = op.options.get("axis", -1 if op.opset >= 13 else 1)
    axes = [axis] if op.opset >= 13 else _axes_from(axis, x)
    powers = exp_in_steps(op, op("Sub", x, op.reduce("ReduceMax", x, axes)))
    total = op.half_sum(powers, Order(64, 4), lambda wide: op.reduce("ReduceSum", wide, axes))
    return op("Div", powers, total)


def _moments(op: Steps, x: Value, axes: list[int]) -> tuple[Value, Value]:
    """Returns the mean and the reciprocal of the deviation, which the norms find in float32."""
    mean = op.reduce("ReduceMean", wide := op.up(x), axes)
    centred = op.wide("Sub", wide, mean)
    variance = op.reduce("ReduceMean", op.wide("Mul", centred, centred), axes)
    deviation = op.wide("Sqrt", op.wide("Add", variance, op.options.get("epsilon", 1e-5)))
    return mean, op.wide("Reciprocal", deviation)


def _layer_norm(op: Steps, x: Value, gain: Value, bias: Value | None = None) -> Value:
    mean, scale = map(op.down, _moments(op, x, _axes_from(op.options.get("axis", -1), x)))
    scaled = op("Mul", op("Mul", op("Sub", x, mean), scale), gain)
    return scaled if bias is None else op("Add", scaled, bias)


def _instance_norm(op: Steps, x: Value, gain: Value, bias: Value) -> Value:
    mean, scale = _moments(op, x, _axes_from(2, x))
    scale = op.wide("Mul", scale, op.up(op.by_channel(gain, x)))
    shift = op.wide("Sub", op.up(op.by_channel(bias, x)), op.wide("Mul", mean, scale))
    return op("Add", op.show(op("Mul", x, op.down(scale))), op.down(shift))


def _batch_norm(op: Steps, x: Value, *vectors: Value) -> Value:
    gain, bias, mean, variance = (op.by_channel(op.down(vector), x) for vector in vectors)
    scale = op("Reciprocal", op("Sqrt", op("Add", variance, op.options.get("epsilon", 1e-5))))
    return op("Add", op("Mul", op("Mul", op("Sub", x, mean), scale), gain), bias)


def _conv_transpose(op: Steps, *operands: Value | None) -> Value:
    """Models a shader that holds each position in half, and so reads that of a neighbour."""
    result = op("ConvTranspose", *operands, **op.options)
    sizes = op.whole("Shape", result)
    for axis in range(2, len(operand(op.node, 1).shape or ())):
        size = op.whole("Gather", sizes, [axis])
        exact = op.whole("NonZero", op.wide("Expand", 1, size))
        held = op.wide("Min", op.up(op.down(exact)), op.wide("Sub", op.up(size), 1))
        flat = op.wide("Reshape", held, size)
        result = op("Gather", result, op.cast(flat, DataType.INT64), axis=axis)
    return result


def _resize(op: Steps, x: Value, *options: Value | None) -> Value:
    """Models a shader that holds each position in half, and so reads beside the right one."""
    result = op("Resize", x, *options, **op.options)
    before, after = op.whole("Shape", x), op.whole("Shape", result)
    for axis in (-2, -1) if len(x.shape or "any") > 1 else (-1,):
        size = op.whole("Gather", after, [axis])
        scale = op.wide("Div", op.up(size), op.up(op.whole("Gather", before, [axis])))
        exact = op.wide("Reshape", op.up(op.whole("NonZero", op.wide("Expand", 1, size))), size)
        source = op.wide("Div", op.wide("Add", exact, 0.5), scale)
        shift = op.wide("Mul", op.wide("Sub", op.up(op.down(source)), source), scale)
        held = op.wide("Min", op.wide("Add", exact, shift), op.wide("Sub", op.up(size), 1))
        low, high = (op.cast(op.wide(name, held), DataType.INT64) for name in ("Floor", "Ceil"))
        low, high = (op("Gather", result, index, axis=axis) for index in (low, high))
        share = op.down(op.wide("Sub", held, op.wide("Floor", held)))
        share = op("Flatten", share, axis=1) if axis == -2 else share
        result = op("Add", low, op("Mul", op("Sub", high, low), share))
    return result


STEPS: Mapping[str, Callable[..., Value]] = {
    "Exp": exp_in_steps,
    "Sigmoid": lambda op, x: op("Reciprocal", op("Add", 1, exp_in_steps(op, op("Neg", x)))),
    "Tanh": tanh_in_steps,
    "Erf": erf_in_steps,
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), gelu_in_steps),
    **dict.fromkeys(ATTENTIONS, functools.partial(attention_in_steps, Order())),
    "MatMulNBits": functools.partial(quantized_product_in_steps, Order(block=8)),
    "Elu": _elu,
    "Softplus": _softplus,
    "Mish": lambda op, x: op("Mul", x, tanh_in_steps(op, _softplus(op, x))),
    "Sinh": functools.partial(_hyperbolic, "Sub"),
    "Cosh": functools.partial(_hyperbolic, "Add"),
    "Asinh": lambda op, x: op("Mul", op("Sign", x), _acosh(op, op("Abs", x), 1)),
    "Acosh": _acosh,
    "Atanh": lambda op, x: op("Mul", op("Log", op("Div", op("Add", 1, x), op("Sub", 1, x))), 0.5),
    "ReduceSum": functools.partial(_reduction, None, None),
    "ReduceL1": functools.partial(_reduction, "Abs", None),
    "ReduceL2": functools.partial(_reduction, "square", "Sqrt"),
    "ReduceSumSquare": functools.partial(_reduction, "square", None),
    "ReduceLogSum": functools.partial(_reduction, None, "Log"),
    "ReduceLogSumExp": functools.partial(_reduction, "Exp", "Log"),
    "ReduceMean": lambda op, x, *_: divided_by_count(op, x, op.half_sum(x, _REDUCTION)),
    "ReduceProd": _product,
    "CumSum": running_sum,
    "Softmax": _softmax,
    "AveragePool": average_pool,
    "GlobalAveragePool": average_pool,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
    "ConvTranspose": _conv_transpose,
    "Resize": _resize,
}
