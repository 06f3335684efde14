"""The private parts of an ExportedProgram."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from .fake_kernels import keeping_sizes_dynamic
from .fakes import mode_in
from .lookup import private

_ITEM = re.compile(r"L\['(\w+)'\]\[(\d+)\]")


def copy_guards(source: ExportedProgram, destination: ExportedProgram) -> None:
    """Keeps the input checks of a loaded program, which its shape environment no longer has."""
    destination._guards_code = list(source._guards_code)
    if torch.__version__ < "2.10":  # It cannot run a check on an argument that `*args` collects.
        names = getattr(source.module_call_graph[0].signature, "forward_arg_names", None) or ()

        def named(found: re.Match[str]) -> str:
            return f"L['{name}']" if (name := f"{found[1]}_{found[2]}") in names else found[0]

        destination._guards_code = [_ITEM.sub(named, code) for code in source._guards_code]


def _fake_mode(program: ExportedProgram) -> Any:
    return mode_in([node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")])


def shape_env_of(program: ExportedProgram) -> Any:
    """Returns what torch knows about the program's dynamic sizes, or None."""
    return getattr(_fake_mode(program), "shape_env", None)


def run_decompositions(program: ExportedProgram, table: dict[Any, Any]) -> ExportedProgram:
    """Runs the program's method of that name, and keeps every dynamic size dynamic."""
    with keeping_sizes_dynamic(_fake_mode(program)):
        return program.run_decompositions(table)


def flat_inputs(
    program: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """Returns a value for each placeholder, weights included. Raises if the inputs do not fit."""
    return list(program._graph_module_flat_inputs(tuple(args), dict(kwargs)))


def set_example_inputs(program: ExportedProgram, inputs: Any) -> None:
    program._example_inputs = inputs


def generating_code_lazily() -> Any:
    """Defers a new program's Python code until it is run.

    Generating it takes a third of a promotion's time.
    """
    lazy = private("torch.fx._lazy_graph_module", "_LazyGraphModule")
    name = "torch.export.exported_program._create_graph_module_for_export"
    return mock.patch(name, lazy)
