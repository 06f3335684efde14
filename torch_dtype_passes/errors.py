"""The library's exceptions and warnings."""

import inspect
import traceback
import warnings

from .origin import Origin


class DtypeError(RuntimeError):
    """The library cannot give eager's answer. The message names the cause and a remedy."""

    origin: Origin | None = None  # The op at fault, if one is.

    @classmethod
    def at(cls, origin: Origin, problem: str, remedy: str) -> "DtypeError":
        error = cls(f"{origin}: {problem}. {remedy}.")
        error.origin = origin
        return error


class InputError(ValueError):
    """An argument or a file is wrong. Any other ValueError from the library is a bug in it."""


class DtypeWarning(UserWarning):
    """The result is usable, but may not be what the user meant."""


def warn(message: str) -> None:
    """Warns at the line that called the library, however deep in it this is."""
    modules = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    ours = (depth for depth, name in enumerate(modules, 1) if name.startswith(f"{__package__}."))
    warnings.warn(message, DtypeWarning, stacklevel=max(ours) + 1)
