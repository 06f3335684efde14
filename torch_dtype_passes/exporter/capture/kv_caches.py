"""The KV caches of transformers as plain lists and dicts. It knows them by their attributes.

cache.layers[0].keys                            ->      plain[0]["key"]
cache.self_attention_cache.layers[0].keys       ->      plain[0]["decoder"]["key"]
"""

import copy
from typing import Any

from ...compat.trees import tree_leaves
from ...errors import InputError

_PARTS = {"decoder": "self_attention_cache", "encoder": "cross_attention_cache"}
Plain = list[dict[str, Any]]


def _parts_of(cache: Any) -> dict[str, Any]:
    return {part: getattr(cache, name) for part, name in _PARTS.items() if hasattr(cache, name)}


def is_cache(value: Any) -> bool:
    """Whether it is a KV cache. One whose structure the user has registered with torch is not."""
    return _is_built_like_one(value) and _is_a_leaf(value)


def holds_a_registered_cache(tree: Any) -> bool:
    found = filter(_is_built_like_one, tree_leaves(tree, is_leaf=_is_built_like_one))
    return not all(map(_is_a_leaf, found))


def _is_built_like_one(value: Any) -> bool:
    if len(parts := _parts_of(value)) == 2:
        return all(map(_has_layers, parts.values()))
    return _has_layers(value)


def _has_layers(value: Any) -> bool:
    layers = getattr(value, "layers", None)
    if not isinstance(layers, list) or not hasattr(value, "update"):
        return False
    return all(hasattr(layer, "keys") and hasattr(layer, "values") for layer in layers)


def _is_a_leaf(value: Any) -> bool:
    return any(leaf is value for leaf in tree_leaves(value))


def as_plain(cache: Any) -> Plain:
    """Layers that hold nothing yet are left out."""
    if parts := _parts_of(cache):
        layers = {part: as_plain(inner) for part, inner in parts.items()}
        count = max(map(len, layers.values()))
        return [{part: each[i] for part, each in layers.items() if each} for i in range(count)]
    filled = [layer for layer in cache.layers if layer.keys is not None and layer.keys.ndim > 1]
    return [{"key": layer.keys, "value": layer.values} for layer in filled]


def require_whole(cache: Any) -> None:
    """Raises unless the cache's tensors are all of its state."""
    for part in _parts_of(cache).values() or [cache]:
        for layer in (layer for layer in part.layers if layer.keys is not None):
            length = layer.keys.shape[-2] if layer.keys.ndim > 1 else 0
            is_full = length + 1 >= (getattr(layer, "sliding_window", None) or length + 2)
            if is_full or layer.get_seq_length() != length:
                raise InputError(
                    f"The cache's {type(layer).__name__} is static, or its window is full, so its "
                    "tensors do not say how long the text is. Use a DynamicCache, or less text."
                )


def copy_of(cache: Any) -> Any:
    """Copies a cache and shares its tensors, which a cache replaces and never writes to."""
    other = copy.copy(cache)
    for part, inner in _parts_of(cache).items():
        setattr(other, _PARTS[part], copy_of(inner))
    for name in ("layers", "is_updated"):
        if name in vars(cache):
            setattr(other, name, copy.copy(getattr(cache, name)))
    if "layers" in vars(cache):
        other.layers[:] = map(copy.copy, cache.layers)
    return other


def refilled(cache: Any, plain: Plain) -> Any:
    """Puts these tensors, and no others, into the cache, and returns it."""
    if parts := _parts_of(cache):
        for part, inner in parts.items():
            refilled(inner, [layer[part] for layer in plain if part in layer])
        has_encoder = bool(plain) and "encoder" in plain[0]
        cache.is_updated.update(dict.fromkeys([*cache.is_updated, *range(len(plain))], has_encoder))
        return cache
    for layer in cache.layers:
        layer.keys, layer.values, layer.is_initialized = None, None, False
        if hasattr(layer, "cumulative_length"):
            layer.cumulative_length = 0
    for position, layer in enumerate(plain):
        cache.update(layer["key"], layer["value"], position)
    return cache
