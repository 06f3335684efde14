"""Lets a capture take samples with a size of 1, as a decoder's steps have.

Capture asserts that a size is not 1 wherever the model asks, even if only to take a shortcut.
"""

import re
from collections.abc import Sequence

import torch
from torch import fx
from torch.export import ExportedProgram

from ..compat.operators import ASSERT_SCALAR
from ..compat.programs import flat_inputs
from ..fx.execution import tensors_in
from ..fx.program_draft import ProgramDraft
from ..verification.module_runs import run_module
from ..verification.runs import Eager, run_program
from ..verification.samples import Call


def checks_against_one(graph: fx.Graph) -> list[fx.Node]:
    checks = graph.find_nodes(op="call_function", target=ASSERT_SCALAR)
    return [check for check in checks if re.search(r"expression Ne\(.*, 1\) ", check.args[1])]


def drop_checks_against_one(graph: fx.Graph) -> None:
    for check in checks_against_one(graph):
        graph.erase_node(check)


def taking_single_sizes(
    module: torch.nn.Module, program: ExportedProgram, calls: Sequence[Call]
) -> ExportedProgram:
    """Without those assertions, if it then gives the module's results on the calls."""
    if not checks_against_one(program.graph):
        return program
    draft = ProgramDraft(program)
    drop_checks_against_one(draft.root.graph)
    relaxed = draft.finish()
    kinds = {str([[n == 1 for n in x.shape] for x in tensors_in(tuple(c))]): c for c in calls}
    return relaxed if all(_agree(module, relaxed, call) for call in kinds.values()) else program


def _agree(module: torch.nn.Module, program: ExportedProgram, call: Call) -> bool:
    try:
        got = tensors_in(run_program(program, flat_inputs(program, *call), [Eager()]))
    except (AssertionError, IndexError, RuntimeError):  # Reading the sample will explain it.
        return False
    want = tensors_in(run_module(module, call))
    return len(got) == len(want) and all(map(_is_alike, got, want))


def _is_alike(got: torch.Tensor, want: torch.Tensor) -> bool:
    """A shortcut may round otherwise, so half of the digits will do."""
    if got.shape != want.shape or not want.is_floating_point():
        return got.equal(want)
    error, size = (x.double().nan_to_num(0, 0, 0).norm() for x in (got - want, want))
    return bool(error <= torch.finfo(want.dtype).eps ** 0.5 * size)
