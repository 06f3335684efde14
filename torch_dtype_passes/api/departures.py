"""Warnings for the calls whose answer in eager no graph can give for every input."""

import warnings

from torch import fx
from torch.export import ExportedProgram

from ..compat.symbols import bounds
from ..decompositions.quickselect import LONGEST_ROW
from ..fx.nodes import all_nodes, arguments_of, origin_of, packet_of, value_of
from ..rules.schemas import aten

_SQUEEZES = {aten.squeeze, aten.squeeze_, aten.squeeze_copy}


def _squeezes_a_dynamic_axis(node: fx.Node) -> bool:
    """Eager drops it when its size is 1, and a graph has one rank."""
    if packet_of(node) not in _SQUEEZES:
        return False
    arguments = arguments_of(node)
    shape = value_of(arguments["self"]).shape or (1,)
    dims = arguments.get("dim", range(len(shape)))
    sizes = [shape[dim] for dim in ([dims] if isinstance(dims, int) else dims)]
    # Export takes 2 for the least size of an axis that can be 1 as well.
    return any(not isinstance(size, int) and bounds(size)[0] <= 2 for size in sizes)


def _picks_an_index_in_a_long_row(node: fx.Node) -> bool:
    """Among equal elements, eager's is wherever its sorting algorithm left it."""
    if packet_of(node) not in (aten.kthvalue, aten.mode):
        return False
    arguments = arguments_of(node)
    length = (value_of(arguments["self"]).shape or (1,))[arguments.get("dim", -1)]
    is_used = any(item.users and item.args[1:] == (1,) for item in node.users)
    return is_used and bounds(length)[1] > LONGEST_ROW


_DEPARTURES = {
    _squeezes_a_dynamic_axis: (
        "it squeezes a dynamic axis. Where that has size 1, the graph can give another shape than "
        "eager. Give squeeze only the axes that are always 1."
    ),
    _picks_an_index_in_a_long_row: (
        f"in a row of more than {LONGEST_ROW} elements, its index can be that of another equal "
        "element than in eager. A stable sort has the same indices everywhere."
    ),
}


def warn_about_departures(program: ExportedProgram) -> None:
    for departs, how in _DEPARTURES.items():
        if node := next(filter(departs, all_nodes(program.graph_module)), None):
            warnings.warn(f"{origin_of(node)}: {how}", stacklevel=3)
