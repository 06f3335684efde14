"""Predicts the error of a choice of half ops, by rounding a run of the float32 graph."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ..onnx.graph.nodes import MOVES_VALUES, is_op, operand
from ..runtime.errors import RunError
from ..runtime.half_nodes import HalfNodes
from ..runtime.interpreter import is_float32
from ..runtime.rounding import rounded
from ..runtime.single_nodes import Run
from .analysis import Analysis
from .calibration import Calibration, Sample
from .view.ops import Op


class Simulation:
    """Runs the float32 graph of ``analysis`` as if some of its groups ran in half.

    Args:
        half_weights: The layers that read rounded weights, whatever dtype they run in.
        only_weights: Whether that is also all that happens to the lowered layers.
    """

    def __init__(
        self,
        analysis: Analysis,
        calibration: Calibration,
        half_weights: Collection[Op] = (),
        only_weights: bool = False,
    ) -> None:
        self._source, self._groups = analysis.source, analysis.groups
        self._view, self._half = analysis.source.view, analysis.facts.half
        self._calibration, self._only_weights = calibration, only_weights
        self._half_weights = self._groups.candidates_in(half_weights)
        self._applying, self._floor = analysis.applying_masks, analysis.facts.mask_floor
        self._half_nodes = HalfNodes(self._source.backend, self._half)

    def error(self, lowered: Collection[Op], goal: float) -> float:
        """Returns the worst error. It stops at the first sample that is beyond ``goal``."""

        def error_on(sample: Sample) -> float:
            outputs = self.outputs(lowered, sample.feeds)
            return self._calibration.error_against_graph(outputs, sample) if outputs else math.inf

        return self._calibration.worst(error_on, goal)

    def outputs(
        self, lowered: Collection[Op], feeds: Sequence[torch.Tensor]
    ) -> list[torch.Tensor] | None:
        """Returns None if rounding has moved an index or a size, so that the graph fails."""
        step = functools.partial(self.step, self._groups.candidates_in(lowered))
        input_dtypes, output_dtypes = self._source.half_io
        try:
            outputs = self._source.reference.run(_rounded(feeds, input_dtypes), step)
        except RunError:
            return None
        return _rounded(outputs, output_dtypes)

    def step(
        self, lowered: set[Op], node: ir.Node, operands: list[Any], run: Run, others: bool = True
    ) -> list[Any]:
        """Runs one node. Without ``others``, no op outside ``lowered`` rounds even its weights."""
        op = self._view.op_at[node.outputs[0]]
        if op in lowered and not self._only_weights:
            return self._in_half(lowered, op, node, operands, run)
        if op in lowered or (others and op in self._half_weights):
            return self._with_half_weights(op, node, operands, run)
        return run(operands)

    def _with_half_weights(self, op: Op, node: ir.Node, operands: list[Any], run: Run) -> list[Any]:
        to_half, tables = self._half_nodes.rounded, op.learned_tables
        if tables and is_op(node, *MOVES_VALUES):  # A table is too large to round whole.
            return list(map(to_half, run(operands)))
        pairs = zip(node.inputs, operands, strict=True)
        return run([to_half(x) if v and self._view.op_at[v] in tables else x for v, x in pairs])

    def _in_half(
        self, lowered: set[Op], op: Op, node: ir.Node, operands: list[Any], run: Run
    ) -> list[Any]:
        view, to_half, operands = self._view, self._half_nodes.rounded, list(operands)
        halves = view.half_operands[node]
        wide = [i for i in halves if view.op_at[operand(node, i)] not in lowered]
        if is_op(node, *MOVES_VALUES) and op not in self._applying:
            return list(map(to_half, run(operands))) if wide else run(operands)
        is_masking = op in self._groups.self_masking
        for position in wide:
            if is_masking or position in view.masks_of(node):
                operands[position] = self._in_range(operands[position])
            elif op in self._applying:
                operands[position] = self._in_range(operands[position], self._floor)
            operands[position] = to_half(operands[position])
        if is_masking:
            return [to_half(self._in_range(x) if is_float32(x) else x) for x in run(operands)]
        return self._half_nodes.run(node, halves, operands, run)

    def _in_range(self, mask: np.ndarray, floor: float | None = None) -> np.ndarray:
        """Raises a finite mask to the floor or the lowest half number, as its lowered form does."""
        floor = torch.finfo(self._half).min if floor is None else floor
        if mask.min(initial=0) >= floor:  # Attention's scores are large, and mostly have no mask.
            return mask
        return np.where(np.isneginf(mask), mask, mask.clip(min=floor))


def _rounded(tensors: Sequence[Any], halves: Sequence[torch.dtype | None]) -> list[Any]:
    return [rounded(x, half) if half else x for x, half in zip(tensors, halves, strict=True)]
