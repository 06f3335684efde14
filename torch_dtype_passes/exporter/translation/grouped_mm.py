"""The translation of `_grouped_mm`, the product at the heart of a mixture of experts.

Each group is one MatMul on its own rows, so a token costs only its own experts' work. The sizes
depend on data, which is why this is no FX decomposition: there each would be a symbol to trace.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import opset18

op: Any = opset18
_END = 2**31 - 1  # The offsets are int32.


def _one(number: int, like: Any) -> Any:
    return op.Constant(value=ir.tensor([number], like.dtype))


def _groups(x: Any, offsets: Any, axis: int) -> list[Any]:
    """Returns ``x`` cut along ``axis``. What lies past the last offset belongs to no group."""
    count = offsets.shape[0]
    if not isinstance(count, int):
        raise NotImplementedError("each group is a MatMul, so their number must be static")
    bounds = op.Split(op.Pad(offsets, [1, 0]), num_outputs=count + 1)
    axes = _one(axis, offsets)
    return [op.Slice(x, bounds[group], bounds[group + 1], axes) for group in range(count)]


def _joined(products: list[Any], like: Any, offsets: Any, axis: int) -> Any:
    """Joins the groups, to the length of ``like`` on ``axis``.

    Eager leaves the rest unwritten, and here it is zero.
    """
    rest = op.Slice(like, op.Gather(offsets, [-1]), *(_one(n, offsets) for n in (_END, axis)))
    sizes = (op.Shape(rest if d == axis else products[0], start=d, end=d + 1) for d in (0, 1))
    zeros = op.Expand(
        op.Constant(value=ir.tensor(np.zeros((), like.dtype.numpy()))), op.Concat(*sizes, axis=0)
    )
    return op.Concat(*products, zeros, axis=axis)


def grouped_mm(
    self: Any, mat2: Any, offs: Any = None, bias: Any = None, out_dtype: int = -1
) -> Any:
    if bias is not None or out_dtype not in (-1, None, self.dtype):
        raise NotImplementedError("eager takes no bias and no other out_dtype")
    if offs is None:
        return op.MatMul(self, mat2)
    if len(mat2.shape) == 3:
        rows = enumerate(_groups(self, offs, 0))
        return _joined([op.MatMul(part, op.Gather(mat2, n)) for n, part in rows], self, offs, 0)
    if len(self.shape) == 3:
        columns = enumerate(_groups(mat2, offs, 1))
        return _joined([op.MatMul(op.Gather(self, n), part) for n, part in columns], mat2, offs, 1)
    pairs = zip(_groups(self, offs, 1), _groups(mat2, offs, 0), strict=True)
    return op.Concat(*(op.Unsqueeze(op.MatMul(*pair), [0]) for pair in pairs), axis=0)


def grouped_mm_fallback(input: Any, weight: Any, offs: Any) -> Any:
    """Translates the op that transformers uses where `_grouped_mm` cannot be traced."""
    return grouped_mm(input, weight, offs)
