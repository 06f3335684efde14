"""Gives the calls of a loop one form: an empty cache becomes tensors of length 0."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from ..compat.trees import by_path
from ..errors import InputError
from ..exporter.call_record import CallRecord
from ..exporter.capture.adapters import caches_in, map_arguments
from ..exporter.capture.kv_caches import as_plain
from ..onnx.graph.nodes import TO_TORCH
from ..runtime.feeds import fed_inputs
from .calls import Call

# The shape and the dtype of each tensor that a graph takes, by its path. Other sizes are dynamic.
Wanted = Mapping[str, tuple[Sequence[Any], torch.dtype | None]]


def wanted_by(model: ir.Model) -> Wanted:
    inputs, record = fed_inputs(model), CallRecord.of_model(model)
    paths = record.inputs if record else [str(value.name) for value in inputs]
    pairs = zip(paths, inputs, strict=False)  # Buffers come last, and have no path.
    return {path: (list(value.shape or ()), TO_TORCH.get(value.dtype)) for path, value in pairs}


def wanted_by_samples(function: Any, calls: Sequence[Call]) -> Wanted:
    """Returns the tensors of the fullest cache.

    The encoder's part is left out unless all calls have it.
    """
    caches = [caches_in(function, *call) for call in calls]
    found = [by_path({name: as_plain(cache) for name, cache in each.items()}) for each in caches]
    return {
        path: (["batch", *tensor.shape[1:]], tensor.dtype)
        for path, tensor in max(found, key=len).items()
        if ".encoder." not in path or all(path in each for each in found)
    }


def plain_call(function: Any, call: Call, wanted: Wanted | None = None) -> Call:
    """Unpacks the call's caches. With ``wanted``, each has those of its tensors and no others."""
    caches = caches_in(function, *call)
    others = by_path(
        [value for value in (*call.args, *call.kwargs.values()) if torch.is_tensor(value)]
    )

    def plain(name: str, value: Any) -> Any:
        if name not in caches:
            return value
        paths = [path for path in wanted or () if path.startswith(f"{name}.")]
        if wanted is None or not paths:
            return as_plain(value)
        own, layers = by_path({name: as_plain(value)}), list[Any]()
        for path in paths:
            position, *parts, last = path.removeprefix(f"{name}.").split(".")
            layers += [{} for _ in range(len(layers), int(position) + 1)]
            place = layers[int(position)]
            for part in parts:
                place = place.setdefault(part, {})
            place[last] = own[path] if path in own else _empty(path, *wanted[path], others)
        return layers

    return Call(*map_arguments(plain, function, *call))


def _empty(path: str, shape: Sequence[Any], dtype: Any, others: Mapping[str, Any]) -> torch.Tensor:
    if ".encoder." in path:
        raise InputError(
            f"The graph takes {path!r}, which the cache does not hold before the first step. "
            "Lower the model on samples that include a first step."
        )
    batch = next((len(tensor) for tensor in others.values() if tensor.ndim), 1)
    sizes = [size if isinstance(size, int) else batch for size in shape]
    return torch.zeros([*sizes[:-2], 0, sizes[-1]], dtype=dtype)
