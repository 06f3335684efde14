"""Seeing each op that eager runs, before it runs."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .lookup import private
from .operators import OpOverload

_Mode: Any = private("torch.utils._python_dispatch", "TorchDispatchMode")


def before_each_op(
    check: Callable[[OpOverload, Sequence[Any], Mapping[str, Any]], None],
) -> contextlib.AbstractContextManager[Any]:
    """Inside this block, ``check`` gets each op and its arguments, and may raise to stop it."""

    class Checking(_Mode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
            check(op, args, kwargs or {})
            return op(*args, **(kwargs or {}))

    return Checking()
