"""How deeply subgraphs and function calls may nest. Within that, recursion over them is safe."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from ...errors import InputError
from ..graph.nodes import bodies

_MOST_BODIES = 31  # Protobuf reads no more, and so no runtime does.
_MOST_CALLS = 100  # The limit of ONNX's checker.


def too_deep(what: str) -> InputError:
    return InputError(
        f"{what} is nested too deeply. Subgraphs may nest {_MOST_BODIES} levels deep, and "
        f"functions may call each other {_MOST_CALLS} deep, but never in a circle. Flatten it."
    )


def subgraphs_of(
    model: onnx.ModelProto, what: str
) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """Yields the main graph, the functions and all their bodies, without recursion."""
    level: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for _ in range(_MOST_BODIES + 1):
        yield from level
        attributes = (a for graph in level for node in graph.node for a in node.attribute)
        level = [attribute.g for attribute in attributes if attribute.HasField("g")]
    if level:
        raise too_deep(what)


def require_shallow(model: ir.Model, what: str = "The model") -> None:
    """Counts the subgraphs as they will be once the functions are inlined."""
    pending: set[tuple[ir.Graph, int, int]] = {(model.graph, 0, 0)}
    pending |= {(function.graph, 0, 0) for function in model.functions.values()}
    while pending:
        inner = set()
        for graph, depth, calls in pending:
            if depth > _MOST_BODIES or calls > _MOST_CALLS:
                raise too_deep(what)
            for node in graph:
                inner |= {(body, depth + 1, calls) for body in bodies(node)}
                if (function := model.functions.get(node.op_identifier())) is not None:
                    inner.add((function.graph, depth, calls + 1))
        pending = inner
