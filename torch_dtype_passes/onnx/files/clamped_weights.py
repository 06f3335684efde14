"""Finds the weights that a converter clamped on their way to float16."""

import numpy as np
import onnx_ir as ir

from ..graph.nodes import DataType, constant_of, values_in

# That of onnxconverter-common, and float16's own.
_LIMITS = (1e4, 65504)


def clamped_weights(model: ir.Model) -> dict[str, float]:
    """Returns the name of each half weight whose largest value is exactly such a limit, and that.

    A single number may be that round on purpose, and so may a mask, which has only one other value.
    """
    found = {}
    for value in values_in(model):
        tensor = value.const_value if value.is_initializer() else constant_of(value)
        if tensor is None or tensor.dtype != DataType.FLOAT16 or tensor.size < 2:
            continue
        # Without their signs, float16 numbers are in the order of their bits, which is far faster.
        weight = tensor.numpy()
        largest = (weight.view(np.uint16) & 0x7FFF).max().view(np.float16).item()
        if largest in _LIMITS and not np.isin(weight, [0, -largest]).all():
            found[str(value.name)] = largest
    return found


def describe_clamping(weights: dict[str, float]) -> str:
    (name, limit), others = next(iter(weights.items())), list(weights)[1:]
    more = f", as do {', '.join(map(repr, others[:4]))}{' and more' * (len(others) > 4)}" * bool(
        others
    )
    return f"The weight {name!r} ends at exactly {limit:g}, where a converter clamps{more}"
