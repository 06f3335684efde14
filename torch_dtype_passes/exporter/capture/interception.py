"""Putting a function in the place of a module's ``forward``, or of one of its methods."""

import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...compat.fakes import is_fake
from ...compat.trees import tree_leaves

_IS_SUSPENDED = contextvars.ContextVar("is_suspended", default=False)


@contextlib.contextmanager
def original_methods() -> Iterator[None]:
    """Suspends interception, since the library's own runs of a module are not the user's calls."""
    token = _IS_SUSPENDED.set(True)
    try:
        yield
    finally:
        _IS_SUSPENDED.reset(token)


class _Interceptor:
    """Has the signature and the attributes of the method that it replaces."""

    def __init__(self, original: Callable[..., Any], handle: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self.original, self.handle = original, handle

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting()
        if is_traced or _IS_SUSPENDED.get() or any(map(is_fake, tree_leaves((args, kwargs)))):
            return self.original(*args, **kwargs)
        return self.handle(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__":
            raise AttributeError(name)
        return getattr(self.original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy or a pickle of the module gets the original method, bound to that copy."""
        return operator.getitem, ([self.original], 0)


@contextlib.contextmanager
def intercepted(module: torch.nn.Module, name: str, handle: Callable[..., Any]) -> Iterator[None]:
    """Inside this block, calls of the method go to ``handle``."""
    own, interceptor = vars(module), _Interceptor(getattr(module, name), handle)
    earlier, own[name] = {name: own[name]} if name in own else {}, interceptor
    try:
        yield
    finally:
        interceptor.handle = interceptor.original  # Someone may keep it beyond the block.
        own.pop(name, None)
        own.update(earlier)
