"""Attention that stays in its dtype, for the opsets and the calls that have no Attention op."""

import math
from typing import Any

import torch
from torch import Tensor

from ..compat.symbols import example_size
from ..rules.lattice import FLOATS
from ..rules.schemas import aten
from .registry import as_tensor, decomposes, is_static


def narrow_mask(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns an additive mask that is safe to cast to ``dtype``, and its fully masked rows.

    Softmax ignores a shift, so each row's top moves to zero. The rest is kept finite, with room
    for a score to be added. A row is fully masked if even its top is so low, say -1e9, that it
    rounds every score away. Eager then attends evenly, as it would with a query of zeros.
    """
    top = mask.amax(-1, keepdim=True)
    shifted = (mask - top).clamp(min=0.75 * torch.finfo(dtype).min)
    return torch.where(mask == -math.inf, mask, shifted), top < -1e8


def zero_fully_masked_queries(query: Tensor, is_fully_masked: Tensor) -> Tensor:
    return torch.where(is_fully_masked, 0, query)


def _is_not_by_heads(arguments: Any) -> bool:
    return any(arguments[name].ndim != 4 for name in ("query", "key", "value"))


def _is_beyond_the_op(arguments: Any) -> bool:
    """Whether ONNX's Attention cannot do the call.

    It broadcasts only its mask, and not along the keys.
    """
    query, key, value = tensors = [arguments[name] for name in ("query", "key", "value")]
    if any(t.ndim != 4 or any(is_static(n, 0) for n in t.shape) for t in tensors):
        return True
    scale, mask = arguments.get("scale"), arguments.get("attn_mask")
    # onnxruntime has no float64 kernel, and both it and ONNX take the root of the scale.
    has_plain_scale = scale is None or (type(scale) in (int, float) and scale > 0)
    if arguments.get("dropout_p") or query.dtype == torch.float64 or not has_plain_scale:
        return True
    sizes = [(query.shape[0], key.shape[0]), *zip(key.shape[:2], value.shape[:2], strict=True)]
    if not arguments.get("enable_gqa"):
        sizes.append((query.shape[1], key.shape[1]))
    if mask is not None:
        sizes.append((mask.shape[-1] if mask.ndim else 1, key.shape[2]))
    return any(_may_differ(*pair) for pair in sizes)


def _may_differ(a: Any, b: Any) -> bool:
    """Whether two sizes may differ.

    Those that are the same in the example stay so, since export assumes no new broadcast.
    """
    return str(a) != str(b) and (example_size(a) is None or example_size(a) != example_size(b))


@decomposes(
    aten.scaled_dot_product_attention,
    dtypes=FLOATS,
    whole_from=23,
    even_then=_is_beyond_the_op,
    stock_fails=_is_not_by_heads,
)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if enable_gqa:
        key, value = (_repeat_heads(tensor, query.shape[-3]) for tensor in (key, value))
    scores = _scaled(query, scale) @ key.transpose(-2, -1)
    if is_causal:
        rows, columns = (torch.arange(n, device=query.device) for n in scores.shape[-2:])
        scores = scores + _additive(rows.unsqueeze(-1) >= columns, query)

    is_empty = None
    if mask is not None:
        while mask.ndim > scores.ndim:  # torch 2.14 takes leading axes of size 1.
            mask = mask.squeeze(0)
        # Eager gives zeros for a row with nothing to attend to. Finding those rows in the mask,
        # and not by the NaNs they would make, leaves a real overflow visible.
        if mask.dtype == torch.bool:
            bias, is_empty = _additive(mask, query), _has_none(mask)
        else:
            bias, is_empty = mask, _has_none(mask != -math.inf)
        if mask.dtype == torch.float16:  # A whole row of -65,504 would overflow with its scores.
            bias = bias - torch.where(is_empty, 0, bias.amax(-1, keepdim=True))
        scores = scores + bias

    weights = scores.softmax(-1)
    output = (torch.dropout(weights, dropout, True) if dropout else weights) @ value
    return output if is_empty is None else torch.where(is_empty, 0, output)


def _has_none(keep: Tensor) -> Tensor:
    """Marks the rows that keep no key.

    It sums, since a ReduceMax would break onnxruntime's shape inference, which its fusions need.
    """
    one, zero = (torch.scalar_tensor(n, dtype=torch.float32, device=keep.device) for n in (1, 0))
    return torch.where(keep, one, zero).sum(-1, keepdim=True) == 0


def _scaled(query: Tensor, scale: float | None) -> Tensor:
    """Scales the query before the product, which keeps the scores as small as they can be."""
    depth = query.shape[-1]
    if scale is None and isinstance(depth, int):
        scale = 1 / math.sqrt(depth)
    if scale is None:
        return query * as_tensor(depth, query).rsqrt()
    return query * (scale if isinstance(scale, int | float) else as_tensor(scale, query))


def _additive(keep: Tensor, like: Tensor) -> Tensor:
    # Finite, because backends that fuse attention can turn -inf into NaN.
    return torch.where(keep, as_tensor(0, like), torch.finfo(like.dtype).min)


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    *batch, groups, length, depth = tensor.shape
    repeated = tensor.unsqueeze(-3).expand(*batch, groups, heads // groups, length, depth)
    return repeated.reshape(*batch, heads, length, depth)
