"""A dropout that is off returns its very operand, but a trace makes it a copy that misses writes.

    y = dropout(x, train=False)         x.neg_()
    x.neg_()                    ->      return x
    return y

Any other dropout stays.
"""

from torch import fx

from ...rules.schemas import aten
from ..aliasing import Aliases
from ..draft import Draft
from ..editor import Editor
from ..nodes import arguments_of, written_by

_DROPOUTS = {aten.dropout.default, aten.alpha_dropout.default}
_DROPOUTS |= {aten.feature_dropout.default, aten.feature_alpha_dropout.default}


def skip_idle_dropout(draft: Draft) -> None:
    graph, aliases, written_later = draft.root.graph, Aliases(), set[fx.Node]()
    for node in reversed(graph.nodes) if draft.has_mutation else ():
        written_later.update(*map(aliases.bases, written_by(node)))
        if node.target in _DROPOUTS and not written_later.isdisjoint(aliases.bases(node)):
            arguments = arguments_of(node)
            if not (arguments["train"] and arguments["p"]):
                Editor(draft, graph).replace(node, arguments["input"])
