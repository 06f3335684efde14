"""Models as they come: a bound method, or a module that takes or returns a KV cache."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...compat.graph_modules import share_members
from ...compat.trees import tree_map
from .kv_caches import as_plain, copy_of, for_a_graph, is_cache, require_whole


def is_method(model: object) -> bool:
    """Whether it is a module's method.

    This goes by attributes, since a method that is being recorded is no method object.
    """
    return callable(model) and isinstance(getattr(model, "__self__", None), torch.nn.Module)


def method_of(model: Any, function: str) -> tuple[torch.nn.Module, str]:
    """Returns the module, and the name of its method that is meant."""
    if isinstance(model, torch.nn.Module):
        return model, "forward"
    if not is_method(model):
        raise TypeError(f"{function} takes an nn.Module or a method of one, not {model!r:.60}.")
    # A decorator may have given it another name than the class has for it.
    members = (item for kind in type(model.__self__).__mro__ for item in vars(kind).items())
    return model.__self__, next((n for n, f in members if f is model.__func__), model.__name__)


def as_module(model: Any) -> Any:
    """Returns a module for a bound method, with the paths of its owner. Anything else stays."""
    return _Adapter(model.__self__, model) if is_method(model) else model


class _Adapter(torch.nn.Module):
    """A module that wraps a call, and has the weights and submodules of its owner."""

    def __init__(self, owner: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        share_members(owner, self)
        self.training, self.forward = owner.training, function


class PlainCaches(_Adapter):
    """Takes and returns each cache as plain lists and dicts."""

    def __init__(self, module: torch.nn.Module, caches: Mapping[str, Any]) -> None:
        inner, templates = module.forward, {name: copy_of(cache) for name, cache in caches.items()}

        def rebuilt(name: str, value: Any) -> Any:
            return for_a_graph(templates[name], value) if name in templates else value

        @functools.wraps(inner)
        def forward(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_arguments(rebuilt, inner, args, kwargs)
            return with_plain_caches(inner(*args, **kwargs))

        super().__init__(module, forward)


def with_named_keywords(module: torch.nn.Module, kwargs: Mapping[str, Any]) -> torch.nn.Module:
    """Wraps the module with explicit keywords.

    ``torch.export`` cannot match ``dynamic_shapes`` to what a ``**kwargs`` collects.
    """
    inner, parameters = module.forward, inspect.signature(module.forward).parameters
    if kwargs.keys() <= parameters.keys():
        return module
    own = [
        parameter for parameter in parameters.values() if parameter.kind != parameter.VAR_KEYWORD
    ]
    others = (name for name in kwargs if name not in parameters)
    own += (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in others)

    def forward(*args: Any, **given: Any) -> Any:
        return inner(*args, **given)

    vars(forward)["__signature__"] = inspect.Signature(own)
    adapter = module if isinstance(module, _Adapter) else _Adapter(module, inner)
    adapter.forward = forward
    return adapter


def has_plain_caches(module: object) -> bool:
    return isinstance(module, PlainCaches)


def with_plain_caches(tree: Any) -> Any:
    return tree_map(lambda leaf: as_plain(leaf) if is_cache(leaf) else leaf, tree)


def by_name(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns each argument under the name that ``torch.export`` gives it."""
    names: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += (f"{parameter.name}_{position}" for position in range(len(args)))
        names.append(parameter.name)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def map_arguments(
    change: Callable[[str, Any], Any], function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    changed = {name: change(name, value) for name, value in by_name(function, args, kwargs).items()}
    return tuple(changed.values())[: len(args)], {name: changed[name] for name in kwargs}


def caches_in(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: v for name, v in by_name(function, args, kwargs).items() if is_cache(v)}
    for cache in found.values():
        require_whole(cache)
    return found


def for_caches(module: torch.nn.Module, args: Any, kwargs: Any) -> torch.nn.Module:
    """Wraps the module to take this call with plain caches, if the call has any."""
    caches = caches_in(module.forward, args, kwargs or {})
    return PlainCaches(module, caches) if caches else module
