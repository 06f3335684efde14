"""What WebGPU's float16 shaders do inside, step by step. `scripts/shader_sweep.py` checks each.

The formulas of the built-in functions are those by which WGSL defines their accuracy.
"""

import functools
import math
from collections.abc import Callable, Mapping

import onnx_ir as ir

from ...onnx.graph.nodes import DataType, operand
from ..rounding.half_accumulator import Order, Sum
from ..rounding.reductions import divided_by_count, running_sum
from ..rounding.steps import Steps

Value = ir.Value
_REDUCTION = Order(lanes=64)
# Abramowitz and Stegun, formula 7.1.26.
_ERF_SCALE = 0.3275911
_ERF_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
LAST_WHOLE = 2048  # Up to here float16 has every whole number.


def _exp(op: Steps, x: Value) -> Value:
    """Computes Exp as a power of two, whose exponent is rounded first."""
    exponent = op.up(op("Mul", x, math.log2(math.e)))
    return op.down(op.wide("Exp", op.wide("Mul", exponent, math.log(2))))


def _tanh(op: Steps, x: Value) -> Value:
    small = _exp(op, op("Mul", op("Abs", x), -2))
    return op("Div", op("Mul", op("Sign", x), op("Sub", 1, small)), op("Add", 1, small))


def _erf(op: Steps, x: Value) -> Value:
    t = op("Reciprocal", op("Add", 1, op("Mul", op("Abs", x), _ERF_SCALE)))
    series = op("Mul", _ERF_SERIES[0], t)
    for coefficient in _ERF_SERIES[1:]:
        series = op("Mul", op("Add", series, coefficient), t)
    tail = op("Mul", series, _exp(op, op("Neg", op("Mul", x, x))))
    return op("Mul", op("Sign", x), op("Sub", 1, tail))


def _gelu(op: Steps, x: Value) -> Value:
    if op.options.get("approximate") == "tanh":
        root = math.sqrt(2 / math.pi)
        slope = op("Add", op("Mul", op("Mul", x, 0.044715 * root), x), root)
        step = _tanh(op, op("Mul", x, slope))
    else:
        step = _erf(op, op("Mul", x, math.sqrt(0.5)))
    return op("Mul", op("Mul", x, 0.5), op("Add", 1, step))


def _hyperbolic(joined_by: str, op: Steps, x: Value) -> Value:
    sides = (op.show(_exp(op, side)) for side in (x, op("Neg", x)))
    return op("Mul", op(joined_by, *sides), 0.5)


def _acosh(op: Steps, x: Value, offset: float = -1) -> Value:
    return op("Log", op("Add", x, op("Sqrt", op("Add", op.show(op("Mul", x, x)), offset))))


def _elu(op: Steps, x: Value) -> Value:
    below = op("Mul", op("Sub", _exp(op, x), 1), op.options.get("alpha", 1.0))
    return op("Where", op("Less", x, 0), below, x)


def _softplus(op: Steps, x: Value) -> Value:
    return op("Add", op("Relu", x), op("Log", op("Add", 1, _exp(op, op("Neg", op("Abs", x))))))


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
    powers = _exp(op, op("Sub", x, op.reduce("ReduceMax", x, axes)))
    total = op.half_sum(powers, Order(64, 4), lambda wide: op.reduce("ReduceSum", wide, axes))
    return op("Div", powers, total)


def _average_pool(op: Steps, x: Value) -> Value:
    wide = op.up(x)
    means = [op.wide(op.node.op_type, v, **op.options) for v in (wide, op.wide("Mul", wide, wide))]
    window = math.prod(op.options.get("kernel_shape", [0]))
    count = op.constant(window, DataType.FLOAT) if window else op.terms_in_each(x, means[0])
    total, squares = (op.wide("Mul", mean, count) for mean in means)
    # A few large windows are shared out among threads. In doubt, the worse order counts.
    shape = op.node.outputs[0].shape
    are_few = shape is not None and shape.is_static() and math.prod(shape.numpy()) < 4096
    order = Order(lanes=128 if are_few and not 0 < window < 128 else 1)
    return op("Div", op.in_half(Sum(total, squares, count), order), op.show(op.down(count)))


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


STEPS: Mapping[str, Callable[..., Value]] = {
    "Exp": _exp,
    "Sigmoid": lambda op, x: op("Reciprocal", op("Add", 1, _exp(op, op("Neg", x)))),
    "Tanh": _tanh,
    "Erf": _erf,
    "Gelu": _gelu,
    "Elu": _elu,
    "Softplus": _softplus,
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
    "AveragePool": _average_pool,
    "GlobalAveragePool": _average_pool,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
    "ConvTranspose": _conv_transpose,
}
