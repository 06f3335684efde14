"""`PromoteTypes`: promotion as a pass that any FX pass manager can run."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import fx
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from ..compat.dynamo import as_aten_graph, is_dynamo_graph
from ..compat.operators import OpOverload
from ..compat.tracing_lock import graph_work
from ..errors import DtypeError, warn
from ..rules.opmath import Opmath
from ..rules.rule import Rule
from .autocast import note_current_state
from .draft import Draft
from .passes.promote import Policy
from .pipeline import autocast_again, run_passes


class PromoteTypes(PassBase):
    """Makes promotion explicit in a GraphModule with recorded values.

    Such a module comes from ``ExportedProgram.module()``, ``make_fx`` or a ``torch.compile``
    backend. It is left untouched: the result is a new module that shares its weights.

    Args:
        opmath: Which half ops compute in float32: none, all, or those that an `Opmath` selects.
        rules: A `Rule` for each custom op that promotes.
        decompositions: A function for each custom op that should be replaced by other ops.
    """

    def __init__(
        self,
        opmath: bool | Opmath = False,
        rules: Mapping[OpOverload, Rule] | None = None,
        decompositions: Mapping[OpOverload, Callable[..., Any]] | None = None,
    ) -> None:
        self._options = opmath, rules, decompositions
        Policy.of(*self._options)  # A bad argument fails here, and not inside a pass manager.

    def requires(self, graph_module: fx.GraphModule) -> None:
        if not isinstance(graph_module, fx.GraphModule):
            raise TypeError(
                f"PromoteTypes takes a torch.fx.GraphModule, not {type(graph_module).__name__}. "
                "For an ExportedProgram, pass its module() or call promote_types."
            )
        calls = [node for node in graph_module.graph.nodes if node.op.startswith("call_")]
        if calls and not any(node.meta.keys() & {"val", "example_value"} for node in calls):
            raise DtypeError(
                "The graph has no recorded values, so its dtypes are unknown. "
                "Capture it with torch.export, make_fx or torch.compile."
            )

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        policy = Policy.of(*self._options, for_onnx=False)
        with graph_work():
            is_dynamo = is_dynamo_graph(graph_module)
            draft = Draft.of_module(as_aten_graph(graph_module) if is_dynamo else graph_module)
            if is_dynamo:
                note_current_state(draft.root)
            before = _text(draft)
            run_passes(draft, policy)
            modified = _text(draft) != before
            draft.compile()
        policy.selection.warn_about_unmatched()
        if problem := autocast_again(draft.root):  # A compile backend cannot leave its autocast.
            warn(problem)
        return PassResult(draft.root if modified else graph_module, modified)


def _text(draft: Draft) -> list[str]:
    return [str(module.graph) for module in draft.modules()]
