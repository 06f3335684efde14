"""A dropout that is off returns its very operand, but a trace makes it a copy that misses writes.

y = dropout(x, train=False)         x.neg_()
x.neg_()                    ->      return x
return y
"""

from ...rules.schemas import aten
from ..aliasing import Aliases
from ..draft import Draft
from ..editor import Editor
from ..nodes import arguments_of

_DROPOUTS = aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout


def skip_idle_dropout(draft: Draft) -> None:
    graph, aliases = draft.root.graph, Aliases()
    for op in _DROPOUTS if draft.has_mutation else ():
        for node in graph.find_nodes(op="call_function", target=op.default):
            arguments = arguments_of(node)
            is_idle = not (arguments["train"] and arguments["p"])
            if is_idle and not draft.written.isdisjoint(aliases.bases(node)):
                Editor(draft, graph).replace(node, arguments["input"])
