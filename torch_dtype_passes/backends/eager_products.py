"""Eager's matmuls and convolutions, with the error of a backend that keeps their sums in half."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..compat.dispatch import in_place_of_each_op
from ..compat.operators import OpOverload
from ..rules.schemas import aten
from .half_sums import Order, Sum, kept_in_half

# The kernels that eager's products come down to: the ONNX op of each, and where its factors are.
_KERNELS = {
    **dict.fromkeys((aten.mm, aten.bmm, aten.mv, aten.dot), ("MatMul", 0)),
    **dict.fromkeys((aten.baddbmm, aten.addmv), ("MatMul", 1)),
    aten.addmm: ("Linear", 1),
    aten.convolution: ("Conv", 0),
}
_COMPOSITE = {
    getattr(aten, name)
    for name in """linear matmul einsum tensordot conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d""".split()
}
_NAMED_OTHERWISE = {"Less": torch.lt, "Max": torch.maximum}


def summing_in_half(
    blocks: Mapping[str, int], half: torch.dtype
) -> contextlib.AbstractContextManager[Any]:
    """Inside this block, float32 products have that error. ``blocks`` is a backend's table."""
    if not blocks or half != torch.float16:
        return contextlib.nullcontext()
    return in_place_of_each_op(functools.partial(_call, blocks))


def _call(
    blocks: Mapping[str, int], op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if op.overloadpacket in _COMPOSITE:  # Inference mode passes these on whole.
        with summing_in_half(blocks, torch.float16):
            return op.decompose(*args, **kwargs)
    name, first = _KERNELS.get(op.overloadpacket, ("", 0))
    if name not in blocks or args[first].dtype != torch.float32:
        return op(*args, **kwargs)
    a, b = args[first : first + 2]
    if name == "Conv":
        bias, stride, _, _, is_transposed = args[2:7]
        total, squares = (op(*factors, None, *args[3:]) for factors in ((a, b), (a * a, b * b)))
        count = b.numel() / (total.shape[1] * math.prod(stride) if is_transposed else len(b))
        added = None if bias is None else bias.view(-1, *[1] * (total.ndim - 2))
    else:
        total, squares, count = a @ b, (a * a) @ (b * b), a.shape[-1]
        added = args[0] * kwargs.get("beta", 1) if first else None
    result = with_half_sums(total, squares, [a, b], count, blocks[name]) * kwargs.get("alpha", 1)
    return result if added is None else result + added


def with_half_sums(
    total: torch.Tensor,
    squares: torch.Tensor,
    factors: list[torch.Tensor],
    count: float,
    block: int,
) -> torch.Tensor:
    """A product's exact sums of ``count`` terms, as a kernel gives them that keeps them in half."""
    terms = count * math.prod(x.count_nonzero() / max(x.numel(), 1) for x in factors)
    a, b, agreement = factors[0], factors[-1], None
    is_batched = a.ndim > 2 and (*a.shape[:-2], a.shape[-1], total.shape[-1]) == b.shape
    if is_batched and (a >= 0).all():
        agreement = b.mean(-2, True).square() / (b.square().mean(-2, True) + 1e-36)
    exact = Sum(total, squares, terms, count, agreement)
    return torch.as_tensor(kept_in_half(_as_in_onnx, exact, Order(block=block), torch.float16))


def _as_in_onnx(name: str, *operands: Any) -> torch.Tensor:
    function = _NAMED_OTHERWISE.get(name) or getattr(torch, name.lower())
    return function(*(x if torch.is_tensor(x) else torch.tensor(float(x)) for x in operands))
