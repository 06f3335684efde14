"""One layer of a transformers cache: keys and values, or convolution and recurrent state."""

import copy
from typing import Any

import torch

from ...compat.trees import tree_leaves, tree_map
from ...errors import InputError

_STATES = {"conv": "conv_states", "recurrent": "recurrent_states"}
_ONLY_APPENDED_TO = ("keys", "values")


def is_layer(value: Any) -> bool:
    return all(hasattr(value, name) for name in _ONLY_APPENDED_TO) or hasattr(value, "conv_states")


def has_window(layer: Any) -> bool:
    return getattr(layer, "sliding_window", None) is not None


def _is_static(layer: Any) -> bool:
    return hasattr(layer, "max_cache_len")


def _name_of_state(kind: str, number: int) -> str:
    return f"{kind}{number or ''}"


def tensors_of(layer: Any, with_length: bool) -> dict[str, torch.Tensor]:
    """Zeros stand for the keys that a sliding window has dropped, which its mask hides anyway."""
    found = {}
    if getattr(layer, "keys", None) is not None and layer.keys.ndim > 1:
        found = {"key": layer.keys, "value": layer.values}
        if has_window(layer) and not _is_static(layer):
            dropped = (0, 0, layer.get_seq_length() - layer.keys.shape[-2], 0)
            found = {name: torch.nn.functional.pad(x, dropped) for name, x in found.items()}
    for kind, attribute in _STATES.items():
        states = getattr(layer, attribute, {}).items()
        found |= {_name_of_state(kind, n): state for n, state in states if state is not None}
    if found and with_length and hasattr(layer, "cumulative_length_linear"):
        found["length"] = layer.cumulative_length_linear
    return found


def require_known_state(layer: Any) -> None:
    known = (*_ONLY_APPENDED_TO, *_STATES.values())
    others = tree_leaves({name: value for name, value in vars(layer).items() if name not in known})
    is_unknown = any(torch.is_tensor(value) and value.ndim for value in others)
    is_unknown |= not isinstance(getattr(layer, "conv_states", {}), dict)
    if getattr(layer, "keys", None) is not None and not has_window(layer):
        is_unknown |= layer.get_seq_length() != (layer.keys.shape[-2] if layer.keys.ndim > 1 else 0)
    if is_unknown or _is_static(layer):
        raise InputError(
            f"The cache's {type(layer).__name__} is static, or holds state beside its keys and "
            "values that no file can carry. Use a DynamicCache: for generate, pass "
            "cache_implementation='dynamic'."
        )


def copy_of_layer(layer: Any) -> Any:
    """Shares a dynamic layer's keys and values, which it replaces and never writes to."""
    other, shared = copy.copy(layer), () if _is_static(layer) else _ONLY_APPENDED_TO
    state = {name: value for name, value in vars(layer).items() if name not in shared}
    vars(other).update(tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, state))
    return other


def refill_layer(layer: Any, tensors: dict[str, torch.Tensor], length: Any) -> None:
    """Sets the layer's state, and empties its keys for the cache to append the new ones."""
    if hasattr(layer, "keys"):
        layer.keys, layer.values, layer.is_initialized = None, None, False
    if hasattr(layer, "cumulative_length"):
        layer.cumulative_length = 0
    if not hasattr(layer, "conv_states"):
        return
    for number in layer.conv_states:
        states = {kind: tensors.get(_name_of_state(kind, number)) for kind in _STATES}
        for kind, state in states.items():  # The model writes to these in place.
            getattr(layer, _STATES[kind])[number] = None if state is None else state.clone()
            getattr(layer, f"is_{_STATES[kind]}_initialized")[number] = state is not None
        layer.has_previous_state[number] = any(state is not None for state in states.values())
        if (conv := states["conv"]) is not None:
            layer.conv_kernel_size[number] = conv.shape[-1]
            layer.dtype, layer.device = conv.dtype, conv.device
    count = tensors["length"].clone() if "length" in tensors else torch.full((), length)
    layer.cumulative_length_linear = count.long()


def keep_all_keys(layer: Any) -> None:
    """Makes a sliding layer act as a full one, so that its tensors say how long the text is.

    The model's mask still applies the window.
    """
    full = next(kind for kind in type(layer).__mro__ if vars(kind).get("is_sliding") is False)
    for name in ("update", "get_mask_sizes", "get_seq_length"):
        setattr(layer, name, getattr(full, name).__get__(layer))
    layer.sliding_window = None
