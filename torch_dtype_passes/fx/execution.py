"""Runs a draft on real tensors, one node at a time, without changing what the user owns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ..compat.operators import autocast_disabled
from ..compat.programs import flat_inputs
from ..compat.trees import tree_leaves
from ..errors import InputError
from ..rules.lattice import name_of
from .nodes import dtype_of
from .program_draft import ProgramDraft


def checked_inputs(
    exported: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any], what: str
) -> list[Any]:
    """A value for each placeholder, weights included. ``what`` names the inputs in errors."""
    remedy = "Give inputs like those the program was exported with"
    try:
        values = flat_inputs(exported, args, kwargs)
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        problem = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"{what} do not fit the program: {problem}. {remedy}.") from error
    for node, value in zip(exported.graph.find_nodes(op="placeholder"), values, strict=True):
        dtype = dtype_of(node)
        if dtype is not None and value.dtype != dtype:
            raise InputError(
                f"{what} do not fit the program: {node.name!r} must be {name_of(dtype)}, "
                f"not {name_of(value.dtype)}. {remedy}."
            )
        if dtype is not None and value.is_meta:
            raise InputError(
                f"{node.name!r} is on the meta device, so it cannot run. Load real data."
            )
    return values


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
