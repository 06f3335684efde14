"""Measures how large each value gets on the samples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ..errors import DtypeError
from ..fx.execution import Execution, tensors_in
from ..fx.nodes import origin_of
from ..fx.program_draft import ProgramDraft
from ..rules.schemas import aten, bind

ATTENTION = aten.scaled_dot_product_attention.default


@dataclass
class Ranges:
    # The largest finite magnitude of each float32 value, and of each attention's scores.
    # A node in a branch that no sample took has none.
    largest: dict[fx.Node, float] = field(default_factory=dict)
    scores: dict[fx.Node, float] = field(default_factory=dict)


def _largest(tensor: torch.Tensor) -> float:
    if not tensor.numel():
        return 0.0
    low, high = tensor.aminmax()
    largest = max(-low.item(), high.item())
    return largest if math.isfinite(largest) else tensor.nan_to_num(0, 0, 0).abs().max().item()


def _largest_score(arguments: dict[str, Any]) -> float:
    query, key = arguments["query"], arguments["key"]
    if arguments.get("enable_gqa"):
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = arguments.get("scale") or query.shape[-1] ** -0.5
    # In blocks of rows, since eager never holds all the scores either.
    return max(_largest(rows @ key.mT) for rows in query.split(256, -2)) * abs(scale)


class _Measuring(Execution):
    def __init__(self, draft: ProgramDraft, ranges: Ranges) -> None:
        super().__init__(draft)
        self.ranges = ranges
        self.first_nan: fx.Node | None = None

    def take(self, node: fx.Node, value: Any) -> Any:
        if self.draft.weight(node) is None or node not in self.ranges.largest:
            self._note(node, value)
        return value

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result, scores = super().call(node, args, kwargs), self.ranges.scores
        self._note(node, result)
        if node.target is ATTENTION:
            scores[node] = max(scores.get(node, 0), _largest_score(bind(ATTENTION, args, kwargs)))
        return result

    def _note(self, node: fx.Node, value: Any) -> None:
        floats = [tensor for tensor in tensors_in(value) if tensor.dtype == torch.float32]
        self.ranges.largest[node] = max([self.ranges.largest.get(node, 0), *map(_largest, floats)])
        if self.first_nan is None and not all(tensor.sum() < math.inf for tensor in floats):
            self.first_nan = node


def measure(draft: ProgramDraft, inputs: Sequence[Any], ranges: Ranges, what: str) -> list[Any]:
    """Adds one sample to ``ranges``, and returns its float32 outputs."""
    run = _Measuring(draft, ranges)
    outputs = run.outputs(inputs)
    floats = [output for output in tensors_in(outputs) if output.is_floating_point()]
    if any((output.isnan() | output.isposinf()).any() for output in floats):  # -inf is a mask.
        where = f", first at {origin_of(run.first_nan)}" if run.first_nan else ""
        raise DtypeError(
            f"The model is not finite in float32 on {what}{where}, so there is no answer to keep. "
            "Fix the model, or use samples on which its outputs are finite."
        )
    return outputs
