"""The caches of transformers as plain lists and dicts. It knows them by their attributes.

cache.layers[0].keys                            ->      plain[0]["key"]
cache.layers[0].conv_states[0]                  ->      plain[0]["conv"]
cache.self_attention_cache.layers[0].keys       ->      plain[0]["decoder"]["key"]

No cache is registered with torch. That would change torch, and a saved program would need it again.
"""

import copy
import re
from typing import Any

import torch

from ...compat.trees import tree_leaves
from .cache_layers import (
    copy_of_layer,
    has_window,
    is_layer,
    keep_all_keys,
    refill_layer,
    require_known_state,
    tensors_of,
)

_PARTS = {"decoder": "self_attention_cache", "encoder": "cross_attention_cache"}
# The end of the path of a plain cache's tensor, with its layer and what it holds.
IN_A_CACHE = re.compile(
    r"(?:(?P<cache>.*?)\.)?(?P<layer>\d+)\."
    r"(?:(?P<keys>(?:decoder\.|encoder\.)?(?:key|value))|(?P<state>(?:conv|recurrent)\d*|length))"
)
Plain = list[dict[str, Any]]


def _parts_of(cache: Any) -> dict[str, Any]:
    return {part: getattr(cache, name) for part, name in _PARTS.items() if hasattr(cache, name)}


def _layers_of(cache: Any) -> list[Any]:
    return [layer for part in _parts_of(cache).values() or [cache] for layer in part.layers]


def is_cache(value: Any) -> bool:
    """Whether it is a cache. One whose structure the user has registered with torch is not."""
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
    return not layers or any(map(is_layer, layers))


def _is_a_leaf(value: Any) -> bool:
    return any(leaf is value for leaf in tree_leaves(value))


def is_of_the_encoder(path: str) -> bool:
    return bool((found := IN_A_CACHE.fullmatch(path)) and ".encoder." in found[0])


def has_sliding_window(cache: Any) -> bool:
    return any(map(has_window, _layers_of(cache)))


def as_plain(cache: Any) -> Plain:
    """The last layers are left out if they hold nothing yet."""
    if parts := _parts_of(cache):
        layers = {part: as_plain(inner) for part, inner in parts.items()}
        count = max(map(len, layers.values()))
        return [{part: each[i] for part, each in layers.items() if each} for i in range(count)]
    has_keys = any(hasattr(layer, "keys") for layer in cache.layers)
    plain = [tensors_of(layer, with_length=not has_keys) for layer in cache.layers]
    while plain and not plain[-1]:
        plain.pop()
    return plain


def require_whole(cache: Any) -> None:
    """Raises unless the plain form holds all of the cache's state."""
    for layer in _layers_of(cache):
        require_known_state(layer)


def copy_of(cache: Any) -> Any:
    other = copy.copy(cache)
    for part, inner in _parts_of(cache).items():
        setattr(other, _PARTS[part], copy_of(inner))
    if "is_updated" in vars(cache):
        other.is_updated = dict(cache.is_updated)
    if "layers" in vars(cache):
        other.layers = list(map(copy_of_layer, cache.layers))
    return other


def refilled(cache: Any, plain: Plain) -> Any:
    """Puts these tensors, and no others, into the cache, and returns it."""
    if parts := _parts_of(cache):
        for part, inner in parts.items():
            refilled(inner, [layer[part] for layer in plain if part in layer])
        has_encoder = bool(plain) and "encoder" in plain[0]
        cache.is_updated.update(dict.fromkeys([*cache.is_updated, *range(len(plain))], has_encoder))
        return cache
    length = next((layer["key"].shape[-2] for layer in plain if "key" in layer), 0)
    for position, layer in enumerate(cache.layers):
        refill_layer(layer, plain[position] if position < len(plain) else {}, length)
    for position, tensors in enumerate(plain):
        if "key" in tensors:
            cache.update(tensors["key"], tensors["value"], position)
    return cache


def for_a_graph(template: Any, plain: Plain) -> Any:
    """Returns a cache with these tensors that takes one path at every step, as a graph must."""
    cache, encoder = copy_of(template), _parts_of(template).get("encoder")
    for layer in filter(has_window, _layers_of(cache)):
        keep_all_keys(layer)
    if encoder is None or as_plain(encoder) or not plain or "encoder" not in plain[0]:
        return refilled(cache, plain)
    refilled(cache, [{"decoder": layer["decoder"]} for layer in plain])
    _prefer_held_keys(cache.cross_attention_cache, [layer["encoder"] for layer in plain])
    return cache


def _prefer_held_keys(cache: Any, held: Plain) -> None:
    """Lets the model project the encoder's output, and takes the held result if it is not empty.

    `ProjectEncoderOnce` knows this form, and skips the projection then.
    """
    update = cache.update

    def first_of(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        return torch.cat([old, new], -2).narrow(-2, 0, new.shape[-2])

    def update_once(key: Any, value: Any, position: int, *args: Any, **kwargs: Any) -> Any:
        key, value = first_of(held[position]["key"], key), first_of(held[position]["value"], value)
        return update(key, value, position, *args, **kwargs)

    cache.update = update_once
