"""Runs the float32 graph on the samples, and notes the range and the shape of each value."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ..errors import DtypeError, InputError
from ..fx.interpreter import tensors_in
from ..metrics.error import is_an_answer
from ..metrics.sketches import subsample
from ..onnx.graph.metadata import onnx_origin
from ..onnx.graph.nodes import is_op, operand, tensor_view, values_read
from ..origin import Origin
from ..rules.einsum import summed_letters
from ..rules.mask_values import FILL_SIZE
from ..runtime.errors import RunError
from ..runtime.interpreter import is_float32
from ..runtime.single_nodes import Run
from .ranges import Ranges, largest_of
from .sources.source import Source
from .view.kinds import Kind
from .view.ops import Op

# Their result has the range of their operand.
_REARRANGE = ("Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_NO_SUMS = Kind.MOVE | Kind.EXTREME | Kind.MEAN | Kind.SIZE | Kind.ATTENTION | Kind.BOUNDED
_GROWTH = 1.8


class Measurements:
    """What the samples showed of one graph.

    Attributes:
        shapes: The largest shape of each value.
        first_results: Some elements of each layer's result, on the first sample.
    """

    def __init__(self, source: Source) -> None:
        self._reference, self._view = source.reference, source.view
        self._has_eager = source.has_eager
        self.ranges = Ranges()
        self.shapes: dict[ir.Value, tuple[int, ...]] = {}
        self.first_results: dict[ir.Node, torch.Tensor] = {}

    def add(self, feeds: list[torch.Tensor], what: str) -> list[torch.Tensor]:
        """Measures one sample, and returns its outputs."""
        if not self._has_eager:
            return self._reference.first_run(feeds, self._step, what)
        try:
            return self._reference.run(feeds, self._step)
        except RunError as error:
            raise DtypeError.at(
                onnx_origin(error.node) if error.node else Origin("An op"),
                f"eager runs {what}, but its ONNX form fails ({error.reason})",
                "Capture with dynamic_shapes that allow that sample, or leave it out",
            ) from error

    def require_finite(self, outputs: Sequence[Any], feeds: list[torch.Tensor], what: str) -> None:
        """Raises if an output is NaN or +inf, and names the first node that is."""
        if is_an_answer(tensors_in(outputs)):
            return
        broken = []

        def step(node: ir.Node, operands: list[Any], run: Run) -> list[Any]:
            results = run(operands)
            if not all(tensor_view(x).sum() < math.inf for x in results if is_float32(x)):
                broken.append(node)
            return results

        self._reference.run(feeds, step)
        where = f", first at {onnx_origin(broken[0])}" if broken else ""
        raise DtypeError(
            f"The model is not finite in float32 on {what}{where}, so there is no answer to keep. "
            "Fix the model, or use samples on which its outputs are finite."
        )

    def add_other_branches(self, feeds: list[torch.Tensor]) -> None:
        """Forces each branch that no sample took, to see how large it makes the values after it.

        The branch itself stays unmeasured, since this sample was never meant for it.
        """
        view, largest = self._view, self.ranges.largest
        forced = {
            node: name == "then_branch"
            for node in view.nodes.values()
            for name, body in (node.attributes.items() if is_op(node, "If") else ())
            if any(view.op_at[inner.outputs[0]] not in largest for inner in body.as_graph())
        }

        def step(node: ir.Node, operands: list[Any], run: Run) -> list[Any]:
            results = run([np.array(forced[node])] if node in forced else operands)
            if (op := view.op_at[node.outputs[0]]) in largest:
                self.ranges.note(op, [tensor_view(x) for x in results if is_float32(x)])
            return results

        if forced:
            with contextlib.suppress(DtypeError, InputError):  # Its shapes may not fit.
                self._reference.run(feeds, step)

    def sums_that_grow(self, longer: "Measurements") -> Iterator[Op]:
        """Yields the ops that add up over an axis, however they are spelled.

        ``longer`` has measured the same sample twice over. Such an op then reads more elements, or
        adds to a loop's total more often. Its result keeps its shape, and about doubles.
        """
        view, main = self._view, set(self._view.main)
        for op, node in view.nodes.items():
            size, result = self.ranges.largest.get(op, 0), node.outputs[0]
            if op.kind in _NO_SUMS or not 0 < _GROWTH * size <= longer.ranges.largest.get(op, 0):
                continue
            grown = {
                v
                for v in (result, *values_read(node))
                if self.shapes.get(v) != longer.shapes.get(v)
            }
            is_carried = op not in main and any(user.kind is Kind.OUTPUT for user in op.users)
            if result not in grown and (grown or (is_carried and op.kind is Kind.ADD)):
                yield op

    def _step(self, node: ir.Node, operands: list[Any], run: Run) -> list[Any]:
        for value, array in zip(node.inputs, operands, strict=True):
            is_known = value is None or (value.is_initializer() and value in self.shapes)
            if value is not None and value.producer() is None and not is_known:
                self._note(value, array)
        results = run(operands)
        op, scores = self._view.op_at[node.outputs[0]], self.ranges.scores
        source = operand(node) if is_op(node, *_REARRANGE) else None
        # An op with several results has one range for them all.
        if source and is_float32(results[0]) and len(getattr(source.producer(), "outputs", ())) < 2:
            self.ranges.largest[op] = self.ranges.largest[self._view.op_at[source]]
            self._note_shape(node.outputs[0], results[0])
            return results
        for value, array in zip(node.outputs, results, strict=True):
            self._note(value, array)
        is_a_layer = op.kind in Kind.CONTRACTION and node.graph is self._reference.model.graph
        if is_a_layer and is_float32(results[0]) and node not in self.first_results:
            self.first_results[node] = subsample(tensor_view(results[0]))
        if is_op(node, "MatMul", "Einsum") and op.is_float and not op.weights:
            self.ranges.note_product(op, _factors_with_summed_axes(node, operands))
        if is_op(node, "Softmax") and self._has_a_fully_masked_row(node, operands[0]):
            self.ranges.fully_masked.add(op)
        if node.op_type in ("Attention", "MultiHeadAttention"):
            scores[op] = max(scores.get(op, 0), _largest_score(node, operands))
        return results

    def _has_a_fully_masked_row(self, softmax: ir.Node, scores: np.ndarray) -> bool:
        if self.ranges.largest.get(self._view.op_at[operand(softmax)], 0) < FILL_SIZE:
            return False
        return bool((scores.max(-1) < -FILL_SIZE).any())

    def _note(self, value: ir.Value, array: Any) -> None:
        arrays = array if isinstance(array, list) else [array]
        self.ranges.note(self._view.op_at[value], [tensor_view(x) for x in arrays if is_float32(x)])
        if isinstance(array, np.ndarray):
            self._note_shape(value, array)

    def _note_shape(self, value: ir.Value, array: np.ndarray) -> None:
        if array.size >= math.prod(self.shapes.get(value, [0])):
            self.shapes[value] = array.shape


def _factors_with_summed_axes(
    node: ir.Node, operands: list[Any]
) -> list[tuple[torch.Tensor, list[int]]]:
    equation = node.attributes.get_string("equation") or "...ij,...jk->...ik"
    if is_op(node, "MatMul") and min(x.ndim for x in operands) < 2:
        return []
    axes = map(list, summed_letters(equation))
    return list(zip(map(tensor_view, operands), axes, strict=True))


def _largest_score(node: ir.Node, operands: list[Any]) -> float:
    """Takes ONNX's Attention or a contrib one. It leaves out a cache, and a packed operand."""
    if len(operands) < 2 or operands[1] is None or operands[1].ndim > 4:
        return 0.0
    (query, key), get = map(tensor_view, operands[:2]), node.attributes.get_int
    if node.domain and node.op_type == "Attention":  # It holds the projections too.
        bias = operands[2] if len(operands) > 2 else None
        projected = query @ key + (0 if bias is None else tensor_view(bias))
        sizes = node.attributes.get_ints("qkv_hidden_sizes") or [key.shape[-1] // 3] * 3
        query, key, _ = projected.split(list(sizes), -1)
    query, key = (
        x.unflatten(-1, (get("num_heads") or get(name), -1)).transpose(1, 2) if x.ndim == 3 else x
        for x, name in ((query, "q_num_heads"), (key, "kv_num_heads"))
    )
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = node.attributes.get_float("scale") or query.shape[-1] ** -0.5
    # In blocks of rows, since the kernel never holds all the scores either.
    return max(largest_of(rows @ key.mT) for rows in query.split(256, -2)) * abs(scale)
