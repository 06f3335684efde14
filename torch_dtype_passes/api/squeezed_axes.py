"""A `squeeze` of a dynamic axis: eager drops it when its size is 1, and a graph has one rank."""

import warnings

from torch import fx
from torch.export import ExportedProgram

from ..compat.symbols import bounds
from ..fx.nodes import all_nodes, arguments_of, op_of, origin_of, value_of
from ..rules.schemas import aten

_SQUEEZES = {aten.squeeze, aten.squeeze_, aten.squeeze_copy}


def _squeezes_a_dynamic_axis(node: fx.Node) -> bool:
    if (op := op_of(node)) is None or op.overloadpacket not in _SQUEEZES:
        return False
    arguments = arguments_of(node)
    shape = value_of(arguments["self"]).shape or (1,)
    dims = arguments.get("dim", range(len(shape)))
    sizes = [shape[dim] for dim in ([dims] if isinstance(dims, int) else dims)]
    # Export takes 2 for the least size of an axis that can be 1 as well.
    return any(not isinstance(size, int) and bounds(size)[0] <= 2 for size in sizes)


def warn_about_squeezed_axes(program: ExportedProgram) -> None:
    if node := next(filter(_squeezes_a_dynamic_axis, all_nodes(program.graph_module)), None):
        warnings.warn(
            f"{origin_of(node)}: it squeezes a dynamic axis. Where that has size 1, the graph can "
            "give another shape than eager. Give squeeze only the axes that are always 1.",
            stacklevel=3,
        )
