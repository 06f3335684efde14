"""Runs a float32 program on a sample, and notes the range of each value."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from ..errors import DtypeError
from ..fx.execution import Execution, tensors_in
from ..fx.nodes import origin_of
from ..origin import Origin
from ..rules.schemas import aten, bind
from .ranges import Ranges, largest_of
from .view.kinds import Kind
from .view.of_program import ProgramView

ATTENTION = aten.scaled_dot_product_attention.default


def largest_score(arguments: dict[str, Any]) -> float:
    query, key = arguments["query"], arguments["key"]
    if arguments.get("enable_gqa"):
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = arguments.get("scale") or query.shape[-1] ** -0.5
    # In blocks of rows, since eager never holds all the scores either.
    return max(largest_of(rows @ key.mT) for rows in query.split(256, -2)) * abs(scale)


class _Measuring(Execution):
    def __init__(self, view: ProgramView, ranges: Ranges) -> None:
        super().__init__(view.draft)
        self.view, self.ranges = view, ranges
        self.first_nan: fx.Node | None = None

    def take(self, node: fx.Node, value: Any) -> Any:
        op = self.view.op_at[node]
        if op.kind is Kind.INPUT or op not in self.ranges.largest:
            self._note(node, value)
        return value

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result, op, scores = (
            super().call(node, args, kwargs),
            self.view.op_at[node],
            self.ranges.scores,
        )
        self._note(node, result)
        if op.name in ("matmul", "bmm", "mm") and not op.weights:
            self.ranges.note_matmul(op, *args[:2])
        if node.target is ATTENTION:
            scores[op] = max(scores.get(op, 0), largest_score(bind(ATTENTION, args, kwargs)))
        return result

    def _note(self, node: fx.Node, value: Any) -> None:
        tensors = tensors_in(value)
        self.ranges.note(self.view.op_at[node], tensors)
        floats = (
            tensor for tensor in tensors if tensor.is_floating_point() and tensor.itemsize > 2
        )
        if self.first_nan is None and not all(tensor.sum() < math.inf for tensor in floats):
            self.first_nan = node


def measure(view: ProgramView, inputs: Sequence[Any], ranges: Ranges, what: str) -> list[Any]:
    """Adds one sample to ``ranges``, and returns its float32 outputs."""
    run = _Measuring(view, ranges)
    outputs = run.outputs(inputs)
    require_finite(outputs, origin_of(run.first_nan) if run.first_nan else None, what)
    return outputs


def require_finite(outputs: Sequence[Any], first_nan: Origin | None, what: str) -> None:
    floats = [output for output in tensors_in(outputs) if output.is_floating_point()]
    if any((output.isnan() | output.isposinf()).any() for output in floats):  # -inf is a mask.
        where = f", first at {first_nan}" if first_nan else ""
        raise DtypeError(
            f"The model is not finite in float32 on {what}{where}, so there is no answer to keep. "
            "Fix the model, or use samples on which its outputs are finite."
        )
