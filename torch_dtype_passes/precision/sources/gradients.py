"""How much a program's outputs move when the result of each op does."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ...fx.interpreter import Execution, tensors_in
from ...fx.program_draft import ProgramDraft


class _Differentiating(Execution):
    def __init__(self, draft: ProgramDraft) -> None:
        super().__init__(draft)
        self.gradients: dict[fx.Node, torch.Tensor] = {}

    def take(self, node: fx.Node, value: Any) -> Any:
        return value.detach() if node in self.draft.inputs and torch.is_tensor(value) else value

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = super().call(node, args, kwargs)
        for value in tensors_in(result)[:1]:
            if value.dtype == torch.float32:
                value = value if value.requires_grad else value.requires_grad_()
                value.register_hook(functools.partial(self._keep, node))
        return result

    def _keep(self, node: fx.Node, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.gradients[node] = gradient


def gradients_of(draft: ProgramDraft, inputs: Sequence[Any]) -> dict[fx.Node, torch.Tensor] | None:
    """Backpropagates a random direction, scaled by the size of each output.

    Returns None if an op has no derivative.
    """
    run, generator = _Differentiating(draft), torch.Generator().manual_seed(0)
    try:
        with torch.inference_mode(False):
            outputs = [x for x in tensors_in(run.outputs(inputs, grad=True)) if x.requires_grad]
            directions = [
                torch.randn(x.shape, generator=generator).to(x)
                / (x.detach().nan_to_num(0, 0, 0).norm() + 1e-30)
                for x in outputs
            ]
            torch.autograd.backward(outputs, directions)
    except (AssertionError, RuntimeError):
        return None
    return run.gradients or None
