"""Activations without an ONNX op, and float64 forms of those whose attributes are float32."""

import math
from typing import Any

import torch
from torch import Tensor

from ..rules.lattice import FLOATS, HALVES, INTEGERS, convert_number
from ..rules.schemas import aten
from .registry import DOUBLE, NOT_FLOAT32, corrects, decomposes

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


@decomposes(aten.hardtanh, dtypes=NOT_FLOAT32 | INTEGERS)
def hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    return x.clamp(convert_number(low, x.dtype), convert_number(high, x.dtype))


@decomposes(aten.threshold)
def threshold(x: Tensor, limit: float, value: float) -> Tensor:
    rounded = convert_number(limit, x.dtype)
    # Eager compares a half with the unrounded limit, which no half lies between.
    rounded_up = x.dtype in HALVES and rounded > convert_number(limit, torch.float32)
    return torch.where(
        x < rounded if rounded_up else x <= rounded, convert_number(value, x.dtype), x
    )


@decomposes(aten.hardshrink, dtypes=FLOATS)
def hardshrink(x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= limit, 0, x)


@decomposes(aten.softshrink, dtypes=FLOATS)
def softshrink(x: Tensor, limit: float) -> Tensor:
    return x - x.clamp(-limit, limit)


@decomposes(aten.log_sigmoid, dtypes=FLOATS)
def log_sigmoid(x: Tensor) -> Tensor:
    """``log(sigmoid(x))`` underflows to -inf. Past the limit, softplus is its operand."""
    limit = 40 if x.dtype == torch.float64 else 20
    return -torch.nn.functional.softplus(-x, threshold=limit)


@decomposes(aten.softplus, dtypes=DOUBLE)
def softplus(x: Tensor, beta: float, limit: float) -> Tensor:
    scaled = x * beta
    return torch.where(scaled > limit, x, scaled.exp().log1p() / beta)


@decomposes(aten.mish, dtypes=DOUBLE)
def mish(x: Tensor) -> Tensor:
    return x * x.exp().log1p().tanh()


@decomposes(aten.silu, dtypes=DOUBLE)
def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


@decomposes(aten.glu, dtypes=DOUBLE)
def glu(x: Tensor, dim: int) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


@decomposes(aten.leaky_relu, dtypes=DOUBLE)
def leaky_relu(x: Tensor, slope: float) -> Tensor:
    return torch.where(x > 0, x, x * slope)


def _scales_its_input(arguments: Any) -> bool:
    return bool(arguments.get("input_scale", 1) != 1)


@decomposes(aten.elu, dtypes=DOUBLE)
@decomposes(aten.elu, dtypes=FLOATS, when=_scales_its_input)
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@decomposes(aten.selu, dtypes=DOUBLE)
def selu(x: Tensor) -> Tensor:
    return elu(x, _SELU_ALPHA, _SELU_SCALE, 1.0)


@decomposes(aten.celu, dtypes=DOUBLE)
def celu(x: Tensor, alpha: float) -> Tensor:
    return elu(x, alpha, 1.0, 1 / alpha)


@decomposes(aten.hardsigmoid, dtypes=DOUBLE)
def hardsigmoid(x: Tensor) -> Tensor:
    return (x + 3).clamp(0, 6) / 6


@decomposes(aten.hardswish, dtypes=DOUBLE)
def hardswish(x: Tensor) -> Tensor:
    return x * hardsigmoid(x)


def _returns_float32(arguments: Any) -> bool:
    return bool(arguments["half_to_float"])


@decomposes(aten._softmax, dtypes=HALVES, when=_returns_float32)
def softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    return x.softmax(dim, dtype=torch.float32)


@decomposes(aten._log_softmax, dtypes=HALVES, when=_returns_float32)
def log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    return x.log_softmax(dim, dtype=torch.float32)


@corrects(aten.gelu, dtypes=DOUBLE)
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    if approximate == "tanh":
        return x * 0.5 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return x * 0.5 * (x * -math.sqrt(0.5)).erfc()


@corrects(
    aten._softmax_backward_data.default,
    when=lambda call: call["input_dtype"].itemsize > call["output"].itemsize,
)
def softmax_backward(*_: Any) -> Tensor:
    raise NotImplementedError("torch.export goes by its input_dtype, which eager ignores")
