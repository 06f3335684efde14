"""Putting a function in the place of a module's ``forward``, or of one of its methods."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..compat.trees import tree_map
from ..exporter.adapting import is_method
from ..exporter.kv_caches import copy_of, is_cache
from ..verification.samples import Call


def method_of(model: Any, function: str) -> tuple[torch.nn.Module, str]:
    """The module, and the name of its method that is meant."""
    if isinstance(model, torch.nn.Module):
        return model, "forward"
    if not is_method(model):
        raise TypeError(f"{function} takes an nn.Module or a method of one, not {model!r:.60}.")
    # A decorator may have given it another name than the class has for it.
    members = (item for kind in type(model.__self__).__mro__ for item in vars(kind).items())
    return model.__self__, next((n for n, f in members if f is model.__func__), model.__name__)


@contextlib.contextmanager
def intercepted(
    module: torch.nn.Module, name: str, handle: Callable[[Call], Any]
) -> Iterator[None]:
    """Callers still see the method's own signature."""

    @functools.wraps(getattr(module, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        return handle(Call(args, kwargs))

    own = vars(module)
    earlier, own[name] = {name: own[name]} if name in own else {}, method
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(earlier)


def copied(call: Call) -> Call:
    """Later steps of a loop may write to the same tensors and caches."""

    def copy(value: Any) -> Any:
        if torch.is_tensor(value):
            return value.detach().clone()
        return copy_of(value) if is_cache(value) else value

    return Call(*tree_map(copy, tuple(call)))
