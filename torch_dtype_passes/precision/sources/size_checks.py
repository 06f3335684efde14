"""Lets a capture take a decoder's steps, which have one token or an empty cache.

Capture asserts the answer wherever the model asks about a size, even if only to take a shortcut.
"""

import re

from torch import fx
from torch.export import ExportedProgram

from ...compat.operators import ASSERT_SCALAR
from ...fx.passes.check_sizes import assert_sizes
from ...fx.program_draft import ProgramDraft
from ...fx.sizes.guards import SizeRecord

# Sizes that depend on data are named u0 and so on. No trial has judged what is assumed of those.
_OF_INPUT_SIZES = re.compile(r"for expression (Ne\(.*, 1\)|(?!.*\bu\d).*) on node")


def size_checks_in(graph: fx.Graph) -> list[fx.Node]:
    checks = graph.find_nodes(op="call_function", target=ASSERT_SCALAR)
    return [check for check in checks if _OF_INPUT_SIZES.search(check.args[1])]


def drop_size_checks(graph: fx.Graph) -> None:
    for check in size_checks_in(graph):
        graph.erase_node(check)


def taking_all_steps(program: ExportedProgram) -> ExportedProgram:
    """Replaces those assertions by the guards that the capture found needed."""
    if (record := SizeRecord.stored_in(program)) is None:
        return program
    draft = ProgramDraft(program)
    drop_size_checks(draft.root.graph)
    assert_sizes(draft, record.guards)
    return draft.finish()
