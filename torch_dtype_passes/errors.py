"""The library's exceptions."""

from .origin import Origin


class DtypeError(RuntimeError):
    """The library cannot give eager's answer. The message names the cause and a remedy."""

    @classmethod
    def at(cls, origin: Origin, problem: str, remedy: str) -> "DtypeError":
        return cls(f"{origin}: {problem}. {remedy}.")


class InputError(ValueError):
    """An argument or a file is wrong. Any other ValueError from the library is a bug in it."""
