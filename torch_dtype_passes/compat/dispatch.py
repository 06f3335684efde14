"""Standing in for each op that eager runs."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .lookup import private
from .operators import OpOverload

_Mode: Any = private("torch.utils._python_dispatch", "TorchDispatchMode")


def in_place_of_each_op(
    call: Callable[[OpOverload, Sequence[Any], Mapping[str, Any]], Any],
) -> contextlib.AbstractContextManager[Any]:
    """Inside this block, ``call`` gets each kernel and its arguments, and gives its result."""

    class Calling(_Mode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
            return call(op, args, kwargs or {})

    return Calling()
