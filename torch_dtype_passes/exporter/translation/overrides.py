"""What `export` uses in place of stock translations that are wrong or slow, or add casts."""

# The exporter reads these signatures: `int` or `float` makes an attribute, and `Any` an input.

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import INT64, opset18, opset23

from ...compat.operators import TO_COPY
from ...onnx.graph.nodes import TO_ONNX, TO_TORCH, DataType
from ...rules.lattice import FLOATS, INTEGRAL, convert_number
from ...rules.schemas import aten, grouped_mm_of_transformers
from .grouped_mm import grouped_mm, grouped_mm_fallback

op: Any = opset18  # Its annotations are for onnxscript's own scripts, not for tracing.


def _scalar_tensor(
    s: Any, dtype: int = -1, layout: str = "", device: str = "", pin_memory: bool = False
) -> Any:
    element = DataType.FLOAT if dtype == -1 else DataType(dtype)
    if isinstance(s, ir.Value):
        return op.Cast(s, to=element)
    if element in (DataType.COMPLEX64, DataType.COMPLEX128):
        real = np.float32 if element == DataType.COMPLEX64 else np.float64
        return op.Constant(value=ir.tensor(np.array([s.real, s.imag], real)))
    if TO_TORCH[element] in FLOATS | INTEGRAL:
        s = convert_number(s, TO_TORCH[element])
    return op.Constant(value=ir.tensor(np.array(s).astype(element.numpy())))


def _celu(self: Any, alpha: float = 1.0) -> Any:
    # The stock one upcasts here. Whether Celu needs that is the target's to say.
    return op.Celu(self, alpha=float(alpha))


def _sym_sqrt(self: Any) -> Any:
    return op.Sqrt(op.Cast(self, to=DataType.FLOAT))


def _truth_reduction(reduce: Any) -> Callable[..., Any]:
    """Translates `any` or `all` as a bool reduction.

    The stock ones go through int64, at two casts each.
    """

    def translate(self: Any, dim: Any = None, keepdim: bool = False) -> Any:
        truth = op.Cast(self, to=DataType.BOOL)
        if not len(self.shape) or (dim is not None and not isinstance(dim, int) and not dim):
            return truth
        return reduce(truth, [dim] if isinstance(dim, int) else dim, keepdims=keepdim)

    return translate


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Translates to ONNX's Attention.

    Stock refuses ``enable_gqa`` where each query head has a key head of its own.
    """
    attend: Any = opset23.Attention
    return attend(query, key, value, attn_mask, scale=scale, is_causal=is_causal)[0]


def _nonzero(self: Any) -> Any:
    if len(self.shape):
        return op.Transpose(op.NonZero(self), perm=[1, 0])
    # A 0-dim tensor has no coordinates, but onnxruntime would give it one.
    return op.Slice(op.Transpose(op.NonZero(op.Unsqueeze(self, [0])), perm=[1, 0]), [0], [0], [1])


def _masked_select(self: Any, mask: Any) -> Any:
    """Translates with NonZero, which more backends have than Compress."""
    both = op.Expand(self, op.Shape(mask)), op.Expand(mask, op.Shape(self))
    values, is_taken = (op.Reshape(x, [-1]) for x in both)
    return op.Gather(values, op.Squeeze(op.NonZero(is_taken), [0]))


def _in_dtype(value: Any, dtype: DataType) -> Any:
    if not isinstance(value, ir.Value):
        return op.Constant(value=ir.tensor(np.array(value).astype(dtype.numpy())))
    return value if value.dtype == dtype else op.Cast(value, to=dtype)


def _quantized(x: Any, scale: Any, zero: Any, low: Any, high: Any, dtype: int, **axis: int) -> Any:
    """Quantizes as eager does.

    Stock rounds the scale to the input's dtype, and forgets a range such as -127 to 127.
    """
    code, single = DataType(dtype), DataType.FLOAT
    codes = op.QuantizeLinear(
        _in_dtype(x, single), _in_dtype(scale, single), _in_dtype(zero, code), **axis
    )
    is_whole_range = not code.is_integer() or (low, high) == (code.min, code.max)
    return codes if is_whole_range else op.Clip(codes, _in_dtype(low, code), _in_dtype(high, code))


def _quantize_per_tensor(x: Any, scale: float, zero: int, low: int, high: int, dtype: int) -> Any:
    return _quantized(x, scale, zero, low, high, dtype)


def _quantize_per_channel(
    x: Any, scales: Any, zeros: Any, axis: int, low: int, high: int, dtype: int
) -> Any:
    return _quantized(x, scales, zeros, low, high, dtype, axis=axis)


def _cast_complex(
    self: Any,
    dtype: int = -1,
    layout: str = "",
    device: str = "",
    pin_memory: bool = False,
    non_blocking: bool = False,
    memory_format: str = "",
) -> Any:
    """Casts a complex tensor, which ONNX holds as pairs of real numbers."""
    if dtype == -1:
        return op.Identity(self)
    target = TO_TORCH[DataType(dtype)]
    if target == torch.bool:
        return op.ReduceMax(op.Cast(self, to=DataType.BOOL), [-1], keepdims=False)
    kept = self if target.is_complex else op.Gather(self, 0, axis=-1)
    return op.Cast(kept, to=TO_ONNX[target.to_real()])


def _size_of_complex(self: Any, dim: int = 0) -> Any:
    dim %= len(self.shape) - 1  # The last axis holds the pairs.
    return op.Squeeze(op.Shape(self, start=dim, end=dim + 1))


# Stock builds each list of sizes from one node a number, for the optimizer to fold again. That is
# a third of a transformer's nodes.


def _sizes(sizes: Sequence[Any]) -> Any:
    parts = []
    for is_static, group in itertools.groupby(sizes, lambda size: isinstance(size, int)):
        if is_static:
            parts.append(_in_dtype(list(group), DataType.INT64))
        else:
            parts += (op.Reshape(_in_dtype(size, DataType.INT64), [-1]) for size in group)
    if len(parts) > 1:
        return op.Concat(*parts, axis=0)
    return parts[0] if parts else _in_dtype([], DataType.INT64)


def _view(self: Any, size: Sequence[INT64]) -> Any:
    return op.Reshape(self, _sizes(size), allowzero=True)


def _reshape(self: Any, shape: Sequence[INT64]) -> Any:
    return op.Reshape(self, _sizes(shape))


def _expand(self: Any, size: Sequence[INT64], implicit: bool = False) -> Any:
    return op.Expand(self, _sizes([1 if isinstance(n, int) and n == -1 else n for n in size]))


def _slice(self: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = None) -> Any:
    bounds = (start, 0), (end, DataType.INT64.max), (dim, 0), (step, 1)
    return op.Slice(self, *(_sizes([usual if n is None else n]) for n, usual in bounds))


def own_translations(opset: int) -> dict[Any, Callable[..., Any]]:
    translations = dict(_TRANSLATIONS)
    if opset >= 23:
        translations[aten.scaled_dot_product_attention.default] = _attention
    if fallback := grouped_mm_of_transformers():
        translations[fallback] = grouped_mm_fallback
    quantization = torch.ops.quantized_decomposed
    if not hasattr(quantization, "quantize_per_tensor"):  # Defined only once a program imports it.
        return translations
    return translations | {
        quantization.quantize_per_tensor.default: _quantize_per_tensor,
        quantization.quantize_per_channel.default: _quantize_per_channel,
    }


COMPLEX_TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    TO_COPY: _cast_complex,
    aten.sym_size.int: _size_of_complex,
}
_TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.scalar_tensor.default: _scalar_tensor,
    aten.celu.default: _celu,
    aten.nonzero.default: _nonzero,
    aten.masked_select.default: _masked_select,
    aten._grouped_mm.default: grouped_mm,
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    aten.reshape.default: _reshape,
    aten.expand.default: _expand,
    aten.slice.Tensor: _slice,
    torch.sym_sqrt: _sym_sqrt,
    **dict.fromkeys(
        (aten.any.default, aten.any.dim, aten.any.dims), _truth_reduction(op.ReduceMax)
    ),
    **dict.fromkeys(
        (aten.all.default, aten.all.dim, aten.all.dims), _truth_reduction(op.ReduceMin)
    ),
}
