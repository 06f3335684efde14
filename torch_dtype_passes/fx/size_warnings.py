"""Warnings for a trace that holds only at some of its dynamic sizes.

    y = x * 2 if x.shape[0] > 4 else x      is traced as        y = x * 2

torch's own program checks the size when it runs. An ONNX graph takes any.
"""

import ast
import contextlib
import linecache
import warnings
from collections.abc import Iterable, Iterator

from torch.export import ExportedProgram

from ..compat.programs import shape_env_of
from ..compat.size_assumptions import (
    SizeAssumption,
    guarded_size_assumptions,
    is_held_at_one,
    noting_size_assumptions,
)


@contextlib.contextmanager
def warning_about_sizes() -> Iterator[None]:
    """For a block that traces the user's code once."""
    with noting_size_assumptions() as assumptions:
        yield
    warn_about_size_assumptions(assumptions)


def warn_about_guards(program: ExportedProgram) -> None:
    """For a program that the user captured."""
    warn_about_size_assumptions(guarded_size_assumptions(shape_env_of(program)))


def warn_about_sizes_of_one(program: ExportedProgram) -> None:
    """Many of torch's ops take a shortcut for an axis of size 1, as in a batch of one."""
    axes = (
        f"Axis {axis} of the input {node.name!r}"
        for node in program.graph.find_nodes(op="placeholder")
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
        if is_held_at_one(size)
    )
    if axis := next(axes, None):
        warnings.warn(
            f"{axis} is dynamic, but torch traced a shortcut for its size of 1 in the example. At "
            "other sizes the graph can fail or be wrong. Give an example where it is 2 or more.",
            stacklevel=2,
        )


def warn_about_size_assumptions(assumptions: Iterable[SizeAssumption]) -> None:
    """Once for each line of source."""
    settled = set()
    for assumption in dict.fromkeys(assumptions):
        place = assumption.place
        if place in settled or not (sizes := assumption.counterexample()):
            continue
        if place and assumption.is_branch and _only_raises(*place):
            continue
        settled.add(place)
        where = "An op whose number of results depends on a size"
        if place:
            where = f"{place[0]}:{place[1]}: `{linecache.getline(*place).strip()}`"
        warnings.warn(
            f"{where} was traced with a dynamic size of {sizes[0]}, and goes another way at "
            f"{sizes[1]}. The graph takes that size too, and can be wrong there. Read sizes from "
            ".shape and not with len(), and neither loop nor branch on them; or make the axis "
            "static, or narrow it with Dim(min=, max=).",
            stacklevel=2,
        )


def _only_raises(file: str, line: int) -> bool:
    """Whether the line checks its input, so that eager has no other answer."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # A notebook's cell, or a file that has changed since.
        return False
    checks = (
        node.test
        for node in ast.walk(tree)
        if isinstance(node, ast.Assert)
        or (isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise))
    )
    return any(check.lineno <= line <= (check.end_lineno or 0) for check in checks)
