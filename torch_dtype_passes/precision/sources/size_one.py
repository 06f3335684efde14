"""Lets a capture take samples with a size of 1, as a decoder's steps have.

Capture asserts that a size is not 1 wherever the model asks, even if only to take a shortcut.
"""

import re

from torch import fx
from torch.export import ExportedProgram

from ...compat.operators import ASSERT_SCALAR
from ...fx.passes.check_sizes import assert_sizes
from ...fx.program_draft import ProgramDraft
from ...fx.sizes.guards import SizeRecord


def checks_against_one(graph: fx.Graph) -> list[fx.Node]:
    checks = graph.find_nodes(op="call_function", target=ASSERT_SCALAR)
    return [check for check in checks if re.search(r"expression Ne\(.*, 1\) ", check.args[1])]


def drop_checks_against_one(graph: fx.Graph) -> None:
    for check in checks_against_one(graph):
        graph.erase_node(check)


def taking_single_sizes(program: ExportedProgram) -> ExportedProgram:
    """Replaces those assertions by the guards that the capture found needed."""
    if (record := SizeRecord.stored_in(program)) is None:
        return program
    draft = ProgramDraft(program)
    drop_checks_against_one(draft.root.graph)
    assert_sizes(draft, record.guards)
    return draft.finish()
