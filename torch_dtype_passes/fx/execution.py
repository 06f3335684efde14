"""Runs a draft on real tensors, one node at a time, without changing what the user owns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from ..compat.operators import autocast_disabled
from ..compat.trees import tree_leaves
from .program_draft import ProgramDraft


class Execution(fx.Interpreter):
    """Frees each value after its last use. Subclasses change how a node runs."""

    def __init__(
        self, draft: ProgramDraft, observe: Callable[[fx.Node, Any], None] | None = None
    ) -> None:
        super().__init__(draft.root, graph=draft.root.graph)
        self.extra_traceback = False
        self.draft, self._observe = draft, observe

    def outputs(self, inputs: Sequence[Any], *, grad: bool = False) -> list[Any]:
        """The outputs that the user sees, flattened."""
        inputs = [
            value.clone() if self._may_be_written(spec.kind, value) else value
            for value, spec in zip(inputs, self.draft.inputs.values(), strict=True)
        ]
        with torch.set_grad_enabled(grad), autocast_disabled():
            results = self.run(*inputs, enable_io_processing=False)
        pairs = zip(results, self.draft.output_specs, strict=True)
        return [value for value, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]

    def _may_be_written(self, kind: InputKind, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and kind != InputKind.PARAMETER

    def run_node(self, n: fx.Node) -> Any:
        value = self.compute(n)
        if self._observe is not None and n.op != "output":
            self._observe(n, value)
        return value

    def compute(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        return self.call(node, args, kwargs)

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        assert callable(node.target)
        return node.target(*args, **kwargs)


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
