"""Measures how large each value gets on the samples."""

import collections
import math
from collections.abc import Sequence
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
    largest: dict[fx.Node, float] = field(default_factory=lambda: collections.defaultdict(float))
    scores: dict[fx.Node, float] = field(default_factory=lambda: collections.defaultdict(float))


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


def measure(
    draft: ProgramDraft, inputs: Sequence[Any], ranges: Ranges, what: str
) -> list[torch.Tensor]:
    """Adds one sample to ``ranges``, and returns its float32 outputs."""
    first_nan: list[fx.Node] = []

    def observe(node: fx.Node, value: Any) -> None:
        for tensor in tensors_in(value):
            if tensor.dtype == torch.float32 and not (
                draft.weight(node) is not None and node in ranges.largest
            ):
                ranges.largest[node] = max(ranges.largest[node], _largest(tensor))
                if not first_nan and not tensor.sum() < math.inf:
                    first_nan.append(node)
        if node.target is ATTENTION:
            arguments = bind(ATTENTION, *execution.fetch_args_kwargs_from_env(node))
            ranges.scores[node] = max(ranges.scores[node], _largest_score(arguments))

    execution = Execution(draft, observe)
    outputs = tensors_in(execution.outputs(inputs))
    if not all(output.isfinite().all() for output in outputs):
        where = f", first at {origin_of(first_nan[0])}" if first_nan else ""
        raise DtypeError(
            f"The model is not finite in float32 on {what}{where}, so there is no answer to keep. "
            "Fix the model, or use samples on which its outputs are finite."
        )
    return outputs
