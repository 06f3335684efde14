"""Functions as half kernels compute them, one rounded step after another."""

import math

import onnx_ir as ir

from .steps import Steps

# Abramowitz and Stegun, formula 7.1.26.
_ERF_SCALE = 0.3275911
_ERF_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def exp_in_steps(op: Steps, x: ir.Value) -> ir.Value:
    """Computes Exp as a power of two, whose exponent is rounded first."""
    exponent = op.up(op("Mul", x, math.log2(math.e)))
    return op.down(op.wide("Exp", op.wide("Mul", exponent, math.log(2))))


def tanh_in_steps(op: Steps, x: ir.Value) -> ir.Value:
    small = exp_in_steps(op, op("Mul", op("Abs", x), -2))
    return op("Div", op("Mul", op("Sign", x), op("Sub", 1, small)), op("Add", 1, small))


def erf_in_steps(op: Steps, x: ir.Value) -> ir.Value:
    t = op("Reciprocal", op("Add", 1, op("Mul", op("Abs", x), _ERF_SCALE)))
    series = op("Mul", _ERF_SERIES[0], t)
    for coefficient in _ERF_SERIES[1:]:
        series = op("Mul", op("Add", series, coefficient), t)
    tail = op("Mul", series, exp_in_steps(op, op("Neg", op("Mul", x, x))))
    return op("Mul", op("Sign", x), op("Sub", 1, tail))


def gelu_in_steps(op: Steps, x: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    x = x if bias is None else op("Add", x, bias)
    if op.options.get("approximate") == "tanh" or op.node.op_type == "FastGelu":
        root = math.sqrt(2 / math.pi)
        slope = op("Add", op("Mul", op("Mul", x, 0.044715 * root), x), root)
        step = tanh_in_steps(op, op("Mul", x, slope))
    else:
        step = erf_in_steps(op, op("Mul", x, math.sqrt(0.5)))
    return op("Mul", op("Mul", x, 0.5), op("Add", 1, step))
