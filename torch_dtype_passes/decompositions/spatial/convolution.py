"""Pooling and convolution with options that ONNX or its runtimes lack."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...rules.lattice import FLOATS
from ...rules.schemas import aten
from ..registry import corrects, is_static


def _per_axis(values: Sequence[int], rank: int) -> list[int]:
    return list(values) * (rank // len(values))


def _last_axis_first(pairs: Sequence[tuple[int, int]]) -> list[int]:
    return [amount for pair in reversed(pairs) for amount in pair]


def _register_average_pool(op: Any, rank: int) -> None:
    @corrects(op, dtypes=FLOATS, when=lambda call: call.get("divisor_override") is not None)
    def average_pool(
        x: Tensor,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        ceil_mode: bool,
        _: bool,
        divisor: int,
    ) -> Tensor:
        """Pads until every window is whole, so that all its averages have one divisor."""
        kernel, stride, padding = (_per_axis(v, rank) for v in (kernel, stride or kernel, padding))
        counts = op(x, kernel, stride, padding, ceil_mode).shape[-rank:]
        axes = zip(x.shape[-rank:], counts, kernel, stride, padding, strict=True)
        amounts = [(p, torch.sym_max((count - 1) * s + k - n - p, 0)) for n, count, k, s, p in axes]
        padded = aten.constant_pad_nd(x, _last_axis_first(amounts))
        return op(padded, kernel, stride) * (math.prod(kernel) / divisor)


_register_average_pool(aten.avg_pool2d.default, 2)
_register_average_pool(aten.avg_pool3d.default, 3)


@corrects(aten.im2col, when=lambda call: is_static(call["self"].shape[0], 0))
def unfold_no_sample(
    x: Tensor,
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    """Stock's reshape cannot infer the number of windows from no elements."""
    axes = zip(x.shape[-2:], kernel, dilation, padding, stride, strict=True)
    windows = math.prod((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, d, p, s in axes)
    return x.new_zeros(0, x.shape[1] * math.prod(kernel), windows)


def _pads_a_whole_stride(arguments: Any) -> bool:
    rank = arguments["weight"].ndim - 2
    extras, strides = (_per_axis(arguments[name], rank) for name in ("output_padding", "stride"))
    return arguments["transposed"] and any(e >= s for e, s in zip(extras, strides, strict=True))


@corrects(aten.convolution.default, dtypes=FLOATS, when=_pads_a_whole_stride)
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
) -> Tensor:
    """onnxruntime fails on such an ``output_padding``, but only once the graph runs."""
    rank = weight.ndim - 2
    whole = aten.convolution(
        x, weight, None, stride, [0] * rank, dilation, transposed, [0] * rank, groups
    )
    axes = zip(_per_axis(padding, rank), _per_axis(extra, rank), strict=True)
    result = aten.constant_pad_nd(whole, _last_axis_first([(-p, e - p) for p, e in axes]))
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)
