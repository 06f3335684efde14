"""Runs a float32 model on a sample, and notes the range and the shape of each value."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ...backends.interpreter import is_float32
from ...backends.single_nodes import Run
from ...onnx.graphs import as_tensor, is_op
from ...onnx.metadata import origin_of
from ...verification.model_cases import ModelReference
from ..measuring import largest_score, require_finite
from ..ranges import Ranges
from ..view.of_model import ModelView


class Measurements:
    """What the samples showed of one model. ``shapes`` has the largest of each value."""

    def __init__(self, reference: ModelReference, view: ModelView) -> None:
        self.reference, self.view, self.ranges = reference, view, Ranges()
        self.shapes: dict[ir.Value, tuple[int, ...]] = {}
        self._first_nan: ir.Node | None = None

    def add(self, feeds: list[torch.Tensor], what: str) -> list[torch.Tensor]:
        """Returns the sample's float32 outputs."""
        self._first_nan = None
        outputs = self.reference.first_run(feeds, self._step, what)
        require_finite(outputs, self._first_nan and origin_of(self._first_nan), what)
        return outputs

    def _step(self, node: ir.Node, operands: list[Any], run: Run) -> list[Any]:
        for value, array in zip(node.inputs, operands, strict=True):
            is_known = value is None or (value.is_initializer() and value in self.shapes)
            if value is not None and value.producer() is None and not is_known:
                self._note(value, array)
        results = run(operands)
        for value, array in zip(node.outputs, results, strict=True):
            self._note(value, array)
        floats = (as_tensor(array) for array in results if is_float32(array))
        if self._first_nan is None and not all(tensor.sum() < math.inf for tensor in floats):
            self._first_nan = node
        op, scores = self.view.op_at[node.outputs[0]], self.ranges.scores
        if is_op(node, "MatMul") and op.is_float and not op.weights:
            self.ranges.note_matmul(op, *map(as_tensor, operands))
        if is_op(node, "Attention"):
            scores[op] = max(scores.get(op, 0), _largest_score(node, *map(as_tensor, operands[:2])))
        return results

    def _note(self, value: ir.Value, array: Any) -> None:
        arrays = array if isinstance(array, list) else [array]
        self.ranges.note(self.view.op_at[value], [as_tensor(x) for x in arrays if is_float32(x)])
        if isinstance(array, np.ndarray) and array.size >= math.prod(self.shapes.get(value, [0])):
            self.shapes[value] = array.shape


def _largest_score(node: ir.Node, query: torch.Tensor, key: torch.Tensor) -> float:
    if query.ndim == 3:
        counts = (node.attributes[f"{kind}_num_heads"].as_int() for kind in ("q", "kv"))
        query, key = (
            x.unflatten(-1, (heads, -1)).transpose(1, 2)
            for x, heads in zip((query, key), counts, strict=True)
        )
    scale = node.attributes.get_float("scale")
    return largest_score({"query": query, "key": key, "scale": scale, "enable_gqa": True})
