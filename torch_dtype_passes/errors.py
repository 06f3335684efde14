"""The library's exceptions."""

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
