"""Gives the calls of a loop one form: an empty cache becomes tensors of length 0, or zeros."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch

from ..compat.trees import by_path
from ..errors import InputError
from ..exporter.call_record import CallRecord
from ..exporter.capture.adapters import by_name, caches_in, map_arguments
from ..exporter.capture.kv_caches import as_plain, is_of_the_encoder
from ..formats.keys import FILLS_ENCODER_KEY
from ..onnx.graph.nodes import TO_TORCH
from ..runtime.feeds import fed_inputs
from .calls import Call


class Slot(NamedTuple):
    """A tensor that a graph takes. A size that is no number is dynamic."""

    shape: Sequence[Any]
    dtype: torch.dtype | None
    may_be_empty: bool = True


Wanted = Mapping[str, Slot]  # By each tensor's path in the call.


def wanted_by(model: ir.Model) -> Wanted:
    inputs, record = fed_inputs(model), CallRecord.of_model(model)
    paths = record.inputs if record else [str(value.name) for value in inputs]
    fills = FILLS_ENCODER_KEY in model.metadata_props
    return {  # Buffers come last, and have no path.
        path: Slot(list(v.shape or ()), TO_TORCH.get(v.dtype), fills or not is_of_the_encoder(path))
        for path, v in zip(paths, inputs, strict=False)
    }


def wanted_by_samples(function: Any, calls: Sequence[Call]) -> Wanted:
    """Returns each tensor that some call has as an argument, or in a cache."""
    found: dict[str, Slot] = {}
    for call in calls:
        caches = {name: as_plain(cache) for name, cache in caches_in(function, *call).items()}
        for path, value in (by_name(function, *call) | by_path(caches)).items():
            if torch.is_tensor(value):
                sizes = found[path].shape if path in found else [None, *value.shape[1:]]
                pairs = zip(value.shape, sizes, strict=False)
                found[path] = Slot([n if n == before else None for n, before in pairs], value.dtype)
    return found


def plain_call(function: Any, call: Call, wanted: Wanted | None = None) -> Call:
    """Unpacks the call's caches. With ``wanted``, each has those of its tensors and no others."""
    caches = caches_in(function, *call)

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
            place[last] = own[path] if path in own else _empty(path, wanted[path], call)
        return layers

    return Call(*map_arguments(plain, function, *call))


def first_tensor(call: Call) -> torch.Tensor:
    """Returns the argument that tells the batch size and the device."""
    arguments = (*call.args, *call.kwargs.values())
    return next((x for x in arguments if torch.is_tensor(x) and x.ndim), torch.ones(1))


def _empty(path: str, slot: Slot, call: Call) -> torch.Tensor:
    if not slot.may_be_empty:
        raise InputError(
            f"The graph takes {path!r}, which the cache does not hold before the first step. "
            "Lower the model on samples that include a first step."
        )
    like = first_tensor(call)
    sizes = [size if isinstance(size, int) else len(like) for size in slot.shape]
    if path.endswith((".key", ".value")):
        sizes[-2] = 0
    return like.new_zeros(sizes, dtype=slot.dtype)
