"""Normalization layers that have no ONNX op to stay whole as."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.symbols import may_be_empty
from ..rules.lattice import FLOATS
from ..rules.schemas import aten
from .registry import DOUBLE, along, corrects, decomposes


@corrects(aten.rms_norm, dtypes=DOUBLE)
@decomposes(aten.rms_norm, dtypes=FLOATS, whole_from=23)
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Tensor:
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    normalized = x * (x.pow(2).mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return normalized if weight is None else normalized * weight


# ONNX's norms compute their statistics in float32, even for float64.


@corrects(aten.native_layer_norm, dtypes=DOUBLE)
def native_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    inverse = (variance + eps).rsqrt()
    return _affine((x - mean) * inverse, weight, bias), mean, inverse


@corrects(aten.layer_norm, dtypes=DOUBLE)
def layer_norm(x: Tensor, *options: Any) -> Tensor:
    return native_layer_norm(x, *options[:4])[0]


def _may_have_no_sample(arguments: Any) -> bool:
    """Whether the batch may be empty, as for a detector that found nothing.

    Stock's reshapes cannot infer a size then.
    """
    return may_be_empty(arguments["input"].shape[0])


@corrects(aten.group_norm, dtypes=FLOATS, when=_may_have_no_sample)
@corrects(aten.group_norm, dtypes=DOUBLE)
def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, _: bool
) -> Tensor:
    rows = x.reshape(x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:]))
    channels_last = layer_norm(rows, rows.shape[-1:], None, None, eps).view_as(x).movedim(1, -1)
    return _affine(channels_last, weight, bias).movedim(-1, 1)


@corrects(aten._native_batch_norm_legit_no_training, dtypes=DOUBLE)
def batch_norm_in_inference(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    _momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """BatchNormalization holds its epsilon in float32."""
    normalized = (x - along(mean, 1, x.ndim)) * along((variance + eps).rsqrt(), 1, x.ndim)
    affine = (None if vector is None else along(vector, 1, x.ndim) for vector in (weight, bias))
    return _affine(normalized, *affine), x.new_zeros(0), x.new_zeros(0)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _is_training(arguments: Any) -> bool:
    return bool(arguments["training"])


# Once its running statistics are unused, onnx-ir's dead code removal turns a training
# BatchNormalization into an inference one.


@decomposes(aten._native_batch_norm_legit.no_stats, dtypes=FLOATS, when=_is_training)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    _training: bool,
    _momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    per_channel = [-1, *[1] * (x.ndim - 2)]
    variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    inverse = (variance + eps).rsqrt()
    scale = inverse if weight is None else inverse * weight
    result = (x - mean.reshape(per_channel)) * scale.reshape(per_channel)
    return result if bias is None else result + bias.reshape(per_channel), mean, inverse


@decomposes(aten._native_batch_norm_legit_functional, dtypes=FLOATS, when=_is_training)
def batch_norm_with_statistics(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)])
    updated = running_mean.lerp(mean, momentum), running_var.lerp(variance, momentum)
    return *batch_norm(x, weight, bias, training, momentum, eps), *updated
