"""The axes that are dynamic: their names, and finding them from the samples."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ...compat.trees import by_path, tree_flatten, tree_leaves
from ...exporter.capture.adapters import by_name
from ...samples.calls import Call

AxisNames = dict[str, list[str | None]]  # For each tensor's path.


def axes_that_differ(function: Any, calls: Sequence[Call]) -> AxisNames:
    """Names the axes whose sizes differ between calls.

    Axes that are alike in every call share a name.
    """
    tensors = [by_path(by_name(function, *call)) for call in calls]
    names: dict[tuple[int, ...], str] = {}
    found: AxisNames = {}
    for path in tensors[0]:
        values: list[Any] = [each.get(path) for each in tensors]
        if all(map(torch.is_tensor, values)) and len({value.ndim for value in values}) == 1:
            for axis, sizes in enumerate(zip(*(value.shape for value in values), strict=True)):
                if len(set(sizes)) > 1:
                    is_batch = axis == 0 and "batch" not in names.values()
                    name = "batch" if is_batch else f"{path.replace('.', '_')}_{axis}"
                    found.setdefault(path, [None] * values[0].ndim)[axis] = names.setdefault(
                        sizes, name
                    )
    return found


def example_for(function: Any, calls: Sequence[Call], axes: AxisNames) -> tuple[Call, Any]:
    """Returns a call to capture, and its ``dynamic_shapes``.

    A model may take another path for a size of 0 or 1. If every call has one, as a decoder's do,
    the sizes of several are added up, which keeps ``mask = past + new`` true.
    """
    tensors = [by_path(by_name(function, *call)) for call in calls]
    places = [(path, axis) for path, names in axes.items() for axis, n in enumerate(names) if n]
    sizes = [[each[path].shape[axis] for path, axis in places] for each in tensors]
    best = max(range(len(calls)), key=lambda i: min(*sizes[i], 2, 2))
    leaves, spec = tree_flatten(tuple(calls[best]))
    example, total = dict(zip(tensors[best], leaves, strict=True)), sizes[best]
    for position in range(len(places)):
        if total[position] < 2:
            total = list(map(sum, zip(total, max(sizes, key=lambda s: s[position]), strict=True)))
    for (path, axis), size in zip(places, total, strict=True):
        if example[path].shape[axis] != size:
            example[path] = _repeated(example[path], axis, size)
    shapes = torch.export.ShapesCollection()
    for path, names in axes.items():
        example[path] = example[path].clone()  # It goes by identity.
        shapes[example[path]] = {
            axis: torch.export.Dim.DYNAMIC for axis, n in enumerate(names) if n
        }
    return Call(*spec.unflatten(list(example.values()))), shapes


def _repeated(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    if not tensor.shape[axis]:
        return tensor.new_zeros([*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]])
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])


def names_in(function: Any, call: Call, dynamic_shapes: Any) -> AxisNames:
    """Returns the axis names that the user gave, as strings or as a named ``Dim``."""
    arguments = by_name(function, *call)
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        specs = [dynamic_shapes[x] if torch.is_tensor(x) else None for x in tree_leaves(arguments)]
    else:
        is_variadic = not isinstance(dynamic_shapes, Mapping) and len(dynamic_shapes) == 1 < len(
            arguments
        )
        is_variadic |= not isinstance(dynamic_shapes, Mapping) and "args_0" in arguments
        specs = list(_specs(arguments, dynamic_shapes[0] if is_variadic else dynamic_shapes))
    found: AxisNames = {}
    for (path, tensor), spec in zip(by_path(arguments).items(), specs, strict=False):
        if torch.is_tensor(tensor) and isinstance(spec, Mapping | list | tuple):
            dims = spec if isinstance(spec, Mapping) else dict(enumerate(spec))
            found[path] = [_name_of(dims.get(axis)) for axis in range(tensor.ndim)]
    return {path: names for path, names in found.items() if any(names)}


def _specs(value: Any, spec: Any) -> Iterator[Any]:
    """Yields what ``dynamic_shapes`` says of each leaf."""
    if isinstance(value, Mapping) and isinstance(spec, Mapping):
        pairs = [(item, spec.get(key)) for key, item in value.items()]
    elif isinstance(value, Mapping | list | tuple) and isinstance(spec, list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        pairs = list(zip(items, spec, strict=False))
    else:
        yield from [spec] if torch.is_tensor(value) else [None] * len(tree_leaves(value))
        return
    for pair in pairs:
        yield from _specs(*pair)


def _name_of(dim: Any) -> str | None:
    name = dim if isinstance(dim, str) else getattr(dim, "__name__", None)
    return name if isinstance(name, str) else None
