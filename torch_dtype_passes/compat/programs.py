"""The private parts of an ExportedProgram."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram


def copy_guards(source: ExportedProgram, destination: ExportedProgram) -> None:
    """Keeps the input checks of a loaded program, which its shape environment no longer has."""
    destination._guards_code = list(source._guards_code)


def flat_inputs(
    program: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """A value for each placeholder, weights included. Raises if the inputs do not fit."""
    return list(program._graph_module_flat_inputs(tuple(args), dict(kwargs)))
