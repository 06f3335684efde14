"""Finds the weights that a converter clamped on their way to float16."""

import numpy as np
import onnx_ir as ir

from ..graph.nodes import DataType
from ..graph.weight_sizes import stored_tensors

# That of onnxconverter-common, and float16's own.
_LIMITS = (1e4, 65504)


def clamped_weights(model: ir.Model) -> dict[str, float]:
    """Returns the name of each half weight whose largest value is exactly such a limit, and that.

    A single number may be that round on purpose, and so may a mask, which has only one other value.
    """
    found = {}
    for value, tensor in stored_tensors(model):
        if tensor.dtype != DataType.FLOAT16 or tensor.size < 2:
            continue
        # Without their signs, float16 numbers are in the order of their bits, which is far faster.
        weight = tensor.numpy()
        largest = (weight.view(np.uint16) & 0x7FFF).max().view(np.float16).item()
        if largest in _LIMITS and not np.isin(weight, [0, -largest]).all():
            found[str(value.name)] = largest
    return found


def describe_clamping(weights: dict[str, float]) -> str:
    (name, limit), others = next(iter(weights.items())), list(weights)[1:]
    listed = ", ".join(map(repr, others[:4])) + " and more" * (len(others) > 4)
    more = f", as do {listed}" if others else ""
    return f"The weight {name!r} ends at exactly {limit:g}, where a converter clamps{more}"
