"""Translations that `export` uses in place of the stock ones, which round or add casts."""

# The exporter reads these signatures: `int` or `float` makes an attribute, and `Any` an input.

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18

from ..onnx.graphs import TO_TORCH, DataType
from ..rules.lattice import FLOATS, INTEGRAL, convert_number
from ..rules.schemas import aten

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
    """`any` or `all`, reduced as bool. The stock ones go through int64, at two casts each."""

    def translate(self: Any, dim: Any = None, keepdim: bool = False) -> Any:
        truth = op.Cast(self, to=DataType.BOOL)
        if not len(self.shape) or (dim is not None and not isinstance(dim, int) and not dim):
            return truth
        return reduce(truth, [dim] if isinstance(dim, int) else dim, keepdims=keepdim)

    return translate


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.scalar_tensor.default: _scalar_tensor,
    aten.celu.default: _celu,
    torch.sym_sqrt: _sym_sqrt,
    **dict.fromkeys(
        (aten.any.default, aten.any.dim, aten.any.dims), _truth_reduction(op.ReduceMax)
    ),
    **dict.fromkeys(
        (aten.all.default, aten.all.dim, aten.all.dims), _truth_reduction(op.ReduceMin)
    ),
}
