"""The user's own Python code: ``--import``, ``--metric`` and ``--custom-op``."""

import contextlib
import importlib
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..errors import InputError
from ..metrics.named import METRICS


@contextlib.contextmanager
def users_modules(names: Iterable[str]) -> Iterator[None]:
    """Imports these. Inside the block, modules are found in the working directory too."""
    sys.path.append(folder := os.getcwd())
    try:
        for name in names:
            _resolved(importlib.import_module, name, "--import", "a module, such as my_ops")
        yield
    finally:
        sys.path.remove(folder)


def metric_named(name: str | None) -> Callable[[Any, Any], float] | None:
    if name is None or name in METRICS:
        return METRICS.get(name or "")
    wanted = f"one of {list(METRICS)}, or a function of (got, want) such as my_checks:changed"
    if not callable(function := _resolved(pkgutil.resolve_name, name, "--metric", wanted)):
        raise InputError(f"--metric {name} is no function. Give {wanted}.")

    def metric(got: Any, want: Any) -> float:
        try:
            return float(function(got, want))
        except Exception as error:  # The user's own code, and so no bug of ours.
            raise InputError(f"--metric {name} raises {error!r}. Give {wanted}.") from error

    metric.__name__ = getattr(function, "__name__", name)
    return metric


def custom_ops_named(pairs: Iterable[str]) -> dict[str, Any]:
    wanted = "an op, a module and a function, such as acme.Shift=my_ops:shift"
    names = (pair.partition("=") for pair in pairs)
    return {
        op: _resolved(pkgutil.resolve_name, function, f"--custom-op {op}", wanted)
        for op, _, function in names
    }


def _resolved(resolve: Callable[[str], Any], name: str, flag: str, wanted: str) -> Any:
    try:
        return resolve(name)
    except Exception as error:  # Whatever the user's module raises.
        raise InputError(f"{flag} {name} cannot be loaded: {error}. Give {wanted}.") from error
